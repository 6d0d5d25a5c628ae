"""How a Sentence Transformers model makes one embedding of a text's tokens."""

from collections.abc import Mapping
from typing import Any

from q8codec.convert.config import OTHER_CONVERTER, Config, shown
from q8codec.convert.tokenizer.reading import read_large_json
from q8codec.errors import DataError
from q8codec.storage.folders import Folder
from q8codec.storage.json_files import read_json

_MODULES = "modules.json"
_TEXT_SETTINGS = "sentence_bert_config.json"
_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}  # llama_pooling_type
_OLD_MODE_NAMES = {"mean_tokens": "mean", "cls_token": "cls"}
_OLD_PREFIX = "pooling_mode_"
_DONE_BY_LLAMA_CPP = ("Transformer", "Pooling", "Normalize")


def _modes(pooling: Config) -> list[object]:
    """Sentence Transformers names the mode now, and used to have a flag for each."""
    if named := pooling.get("pooling_mode"):
        return named if isinstance(named, list) else [named]
    flags = [key for key in pooling.values if key.startswith(_OLD_PREFIX) and pooling.flag(key)]
    names = [key.removeprefix(_OLD_PREFIX) for key in flags]
    return [_OLD_MODE_NAMES.get(name, name) for name in names]


def pooling_type(folder: Folder) -> int | None:
    """llama.cpp's number for the model's pooling, if it has one."""
    if not folder.expects(_MODULES):
        return None
    found = None
    for entry in read_large_json(folder.open(_MODULES), list[dict[str, Any]]):
        module = Config(entry, place=_MODULES)
        kind, path = str(module.get("type")).rpartition(".")[2], module.get("path")
        if kind not in _DONE_BY_LLAMA_CPP:
            module.refuse("type", f"q8codec cannot put that step in a GGUF; try {OTHER_CONVERTER}")
        if kind != "Pooling":
            continue
        if path not in folder.listing.folders:
            module.refuse("path", "the model has no such folder")
        place = f"{path}/config.json"
        pooling = Config(read_json(folder.open(place)), place=place)
        modes = _modes(pooling)
        if modes == ["mean"]:  # llama.cpp cannot tell a prompt from the text after it
            pooling.require("include_prompt", True)
        if modes not in [[mode] for mode in _POOLING_TYPES]:
            raise DataError(
                f"{place} asks for the pooling {shown(modes)}, and llama.cpp has only one of"
                f" {', '.join(_POOLING_TYPES)}; use Sentence Transformers for this model"
            )
        found = _POOLING_TYPES[str(modes[0])]
    return found


def require_same_case(folder: Folder, tokenizer: Mapping[str, Any]) -> None:
    """Sentence Transformers can lower a text's case itself, before the tokenizer sees it."""
    if not folder.expects(_TEXT_SETTINGS):
        return
    settings = Config(read_json(folder.open(_TEXT_SETTINGS)), place=_TEXT_SETTINGS)
    is_wordpiece = tokenizer["tokenizer.ggml.model"] == "bert"
    lowers = tokenizer.get("tokenizer.ggml.normalizer.lowercase", is_wordpiece)
    if settings.flag("do_lower_case") and not lowers:
        settings.refuse(
            "do_lower_case", "the tokenizer keeps the case; make it false, and lower texts yourself"
        )
