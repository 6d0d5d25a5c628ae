"""The chain of modules that Sentence Transformers runs, as far as llama.cpp can follow it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from q8codec.convert.config import Config, shown
from q8codec.convert.embedders_rerankers import settings
from q8codec.convert.embedders_rerankers.settings import checked, require
from q8codec.convert.tokenizer import reading
from q8codec.errors import DataError, FileError
from q8codec.files.source import Source, Tensors
from q8codec.storage.folders import Folder
from q8codec.storage.json_files import read_optional_json
from q8codec.storage.locating import Location
from q8codec.transforms import derived
from q8codec.transforms.weights import open_weights

LIST, MODEL_SETTINGS = "modules.json", "config_sentence_transformers.json"
# Early versions named the Transformer module's file after the family.
_TEXT_SETTINGS = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_CHAINS = re.compile(r"Transformer( Pooling( Dense)*( Normalize)*| LogitScore)?")
_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}  # llama_pooling_type
# For each task, the output of transformers' model that is taken, and the name that it then gets.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "text-generation": ("logits", "causal_logits"),
    "sequence-classification": ("logits", "scores"),
}


class Module(NamedTuple):
    kind: str
    path: str
    settings: Config


class Modules(NamedTuple):
    """A model that Sentence Transformers did not save has no chain, and empty settings."""

    chain: Sequence[Module]
    text: Config  # the Transformer module's settings
    model: Config

    def of_kind(self, kind: str) -> list[Module]:
        return [module for module in self.chain if module.kind == kind]

    @property
    def takes_messages(self) -> bool:
        """Whether every text goes through the chat template."""
        return self.text.get("modality_config.message") is not None

    @property
    def prompts(self) -> dict[str, str]:
        """By name, without the empty ones."""
        place = f"{MODEL_SETTINGS}'s prompts"
        prompts = reading.checked(dict(self.model.section("prompts")), dict[str, str | None], place)
        return {name: text for name, text in prompts.items() if text}

    @property
    def default_prompt(self) -> str | None:
        return self.prompts.get(str(self.model.get("default_prompt_name")))


def _read_module(folder: Folder, entry: Config, text: Config) -> Module:
    package, _, kind = str(entry.get("type")).rpartition(".")
    path = entry.get("path")
    if package.partition(".")[0] != "sentence_transformers" or kind not in settings.MODULES:
        raise DataError(
            f"{LIST} has the module {entry.get('type')!r:.120}, and llama.cpp has nothing like it;"
            " use Sentence Transformers for this model"
        )
    if kind == "Transformer":
        if path not in ("", "."):
            entry.refuse("path", "the transformer must be the model in the folder itself")
        return Module(kind, "", text)
    # These two may have no settings, and git keeps no empty folder.
    is_optional = kind in ("Normalize", "Dropout")
    place = f"{path}/config.json"
    if path not in folder.listing.folders and not is_optional:
        folder.expects(place)  # which raises if only the cache lacks it
        entry.refuse("path", "the model has no such folder")
    values = read_optional_json(folder, place) if path in folder.listing.folders else {}
    if not (values or is_optional):
        raise FileError(f"{folder.place(place)} is missing or empty, and the model needs it")
    return Module(kind, path, checked(values, settings.MODULES[kind], place))


def read_modules(folder: Folder) -> Modules:
    """Refuses an unknown module, an unknown setting, and an order that llama.cpp does not have."""
    name = next(filter(folder.expects, _TEXT_SETTINGS), _TEXT_SETTINGS[0])
    text = checked(read_optional_json(folder, name), settings.MODULES["Transformer"], name)
    model = checked(read_optional_json(folder, MODEL_SETTINGS), settings.MODEL, MODEL_SETTINGS)
    if not folder.expects(LIST):
        return Modules([], text, model)
    entries = reading.read_large_json(folder.open(LIST), list[dict[str, Any]])
    chain = [_read_module(folder, checked(e, settings.MODULE_ENTRY, LIST), text) for e in entries]
    chain = [module for module in chain if module.kind != "Dropout"]  # it acts only in training
    kinds = [module.kind for module in chain]
    if not _CHAINS.fullmatch(" ".join(kinds)):
        raise DataError(
            f"{LIST} has the modules {shown(kinds)}, and llama.cpp has no such order of steps;"
            " use Sentence Transformers for this model"
        )
    return Modules(chain, text, model)


def require_task(modules: Modules, task: str) -> None:
    """The Transformer module can take any output of any method of the model."""
    output, name = _OUTPUTS[task]
    require(modules.text, "transformer_task", task)
    require(modules.text, "module_output_name", name)
    for modality in ("text", "message"):
        call = f"modality_config.{modality}"
        if modules.text.get(call) is not None:
            if modules.text.get(f"{call}.method_output_name") not in (output, [output]):
                modules.text.refuse(
                    f"{call}.method_output_name",
                    f"llama.cpp gives only {output}; use Sentence Transformers for this model",
                )
            require(modules.text, f"{call}.format", "flat", "structured", "auto")


def pooling_type(modules: Modules) -> int | None:
    """llama.cpp's number for the model's pooling, if it has one."""
    if not (found := modules.of_kind("Pooling")):
        return None
    _, path, pooling = found[0]
    flagged = [mode for key, mode in settings.POOLING_FLAGS.items() if pooling.flag(key)]
    named = pooling.get("pooling_mode") or flagged or "mean"
    modes = named if isinstance(named, list) else [named]
    if modes not in [[mode] for mode in _POOLING_TYPES]:
        raise DataError(
            f"{path}/config.json asks for the pooling {shown(modes)}, and llama.cpp has only one of"
            f" {', '.join(_POOLING_TYPES)}; use Sentence Transformers for this model"
        )
    includes_prompt = "include_prompt" not in pooling.values or pooling.flag("include_prompt")
    if not includes_prompt and modes != ["lasttoken"]:  # the last token is never the prompt's
        pooling.refuse(
            "include_prompt",
            "llama.cpp cannot tell a prompt from the text after it; use Sentence Transformers for"
            " this model, or make it true if you give the model no prompts",
        )
    return _POOLING_TYPES[str(modes[0])]


def dense_size(modules: Modules, hidden_size: int, *, is_possible: bool) -> int | None:
    """The width between the two dense layers, if the model has them."""
    if not (layers := [module.settings for module in modules.of_kind("Dense")]):
        return None
    if not is_possible or len(layers) != 2:
        raise DataError(
            f"{LIST} has a Dense module, and q8codec converts only the two that EmbeddingGemma"
            f" has; use Sentence Transformers, or take it out of {LIST} and apply it yourself"
        )
    size = layers[0].count("out_features")
    for layer, sizes in zip(layers, [(hidden_size, size), (size, hidden_size)], strict=True):
        # Where these two are not stated, the layer has a bias and a tanh.
        if layer.get("bias") is not False:
            layer.refuse("bias", "llama.cpp has none there; use Sentence Transformers")
        if layer.get("activation_function") not in settings.IDENTITY:
            layer.refuse("activation_function", "llama.cpp has none; use Sentence Transformers")
        require(layer, "in_features", sizes[0])
        require(layer, "out_features", sizes[1])
    return size


def with_dense_layers(checkpoint: Source, modules: Modules, folder: Folder) -> Source:
    """Their tensors get names such as "2_Dense/linear.weight", whatever their folders' names."""
    tensors, files = Tensors(checkpoint.tensors), list(checkpoint.files)
    for number, module in enumerate(modules.of_kind("Dense"), start=2):
        layer = open_weights(Location(folder.child(module.path), None, folder.place(module.path)))
        files += layer.files
        for tensor in layer.tensors.values():
            name = f"{number}_Dense/{tensor.name}"
            tensors[name] = derived.named(tensor, name)
    return checkpoint.changed(tensors=tensors, files=files)


def require_same_case(modules: Modules, tokenizer: Mapping[str, Any]) -> None:
    """Sentence Transformers can lower a text's case itself, before the tokenizer sees it."""
    is_wordpiece = tokenizer["tokenizer.ggml.model"] == "bert"
    lowers = tokenizer.get("tokenizer.ggml.normalizer.lowercase", is_wordpiece)
    if modules.text.flag("do_lower_case") and not lowers:
        modules.text.refuse(
            "do_lower_case", "the tokenizer keeps the case; make it false, and lower texts yourself"
        )
