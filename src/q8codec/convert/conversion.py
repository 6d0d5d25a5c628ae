"""A Hugging Face checkpoint as llama.cpp would run it: with its names, keys and tokenizer."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from q8codec.convert.adapters.merging import open_merged
from q8codec.convert.card import read_card
from q8codec.convert.config import Config
from q8codec.convert.description import Description, read_description, refuse_adapter
from q8codec.convert.embedders_rerankers.modules import with_dense_layers
from q8codec.convert.embedders_rerankers.usage import usage_notes
from q8codec.convert.families.bert import is_classifier
from q8codec.convert.families.common import is_headless
from q8codec.convert.family import Family
from q8codec.convert.metadata import hyperparameters, sampling_defaults, shortened_context
from q8codec.convert.rope import longest_short_text
from q8codec.convert.size import size_label
from q8codec.convert.tensors import blaming_mlx, has_draft_layer, renamed
from q8codec.errors import DataError
from q8codec.files.gguf.schema import ARCHITECTURE_KEY
from q8codec.files.opening import closing_on_error
from q8codec.files.source import Source
from q8codec.storage.identify import Format
from q8codec.storage.locating import Location


def _notes(family: Family, config: Config, keys: Mapping[str, Any]) -> Iterator[str]:
    prefix = family.architecture
    if window := shortened_context(family, config):
        whole = config.count("max_position_embeddings")
        yield (
            f"the context length is {window:,}, not {whole:,}: past that the model slides a window,"
            " and llama.cpp does not for this family. To allow longer texts all the same, give"
            f" `q8 convert` or `q8 edit` --set {prefix}.context_length={whole}"
        )
    if longest := longest_short_text(family, config):
        yield (
            f"for texts of up to {longest:,} tokens, run llama.cpp with --ctx-size {longest}:"
            " with a larger context it uses the rope that the model keeps for longer texts"
        )
    if fault := family.in_older_builds(config):
        yield f"use llama.cpp b9222 or later: b8224 {fault}"
    if config.get("auto_map"):
        yield (
            "config.json names code of the model's own (auto_map), which was not read: the file"
            f" computes what transformers' built-in {config.get('model_type')} model does"
        )
    is_encoder = keys.get(f"{prefix}.attention.causal") is False and not is_classifier(config)
    if (is_encoder or is_headless(config)) and f"{prefix}.pooling_type" not in keys:
        yield (
            "this is a model for embeddings, not for generating text, and it names no pooling:"
            " give llama.cpp one, such as --pooling mean"
        )


def _network(checkpoint: Source, described: Description, *, draft: bool) -> Source:
    """With llama.cpp's tensors and hyperparameters, and none of the checkpoint's own keys."""
    location, family, config, head = described
    if checkpoint.format != Format.SAFETENSORS:
        raise DataError(
            f"{checkpoint.place} is {checkpoint.format}, not safetensors; use `q8 quantize`"
        )
    if any(".lora_A." in name for name in checkpoint.tensors):  # some trainers add a config.json
        refuse_adapter(checkpoint.place)
    checkpoint = with_dense_layers(checkpoint, head.modules, location.folder)
    config = config.changed({"draft_layers": int(draft and has_draft_layer(family, checkpoint))})
    keys = hyperparameters(family, config)
    with blaming_mlx(family, checkpoint):
        model = renamed(family, config, checkpoint)
    return model.changed(metadata=keys, notes=_notes(family, config, keys), is_converted=True)


def converted(
    described: Description,
    open_checkpoint: Callable[[], Source],
    *,
    draft: bool = True,
    with_tokenizer: bool = True,
) -> Source:
    """What `convert` writes, and so what `verify` expects.

    Whatever the small files can refuse is refused before the weights are downloaded.
    """
    settings = hyperparameters(described.family, described.config)
    general = {ARCHITECTURE_KEY: described.family.architecture, "general.type": "model"}
    folder = described.location.folder
    general |= sampling_defaults(folder)
    tokenizer, notes = described.tokenizer_keys() if with_tokenizer else ({}, [])
    usage = list(usage_notes(described, {**settings, **tokenizer})) if with_tokenizer else []
    model = _network(open_checkpoint(), described, draft=draft)
    card = read_card(folder)
    general["general.size_label"] = size_label(folder.title, model.tensors)
    keys = {**general, **card.keys, **model.metadata, **tokenizer}
    return model.changed(metadata=keys, notes=[*notes, *usage, *card.notes])


def open_converted(location: Location, *, draft: bool = True) -> Source:
    with closing_on_error(location):
        return converted(read_description(location), lambda: open_merged(location), draft=draft)
