"""What a user must know to run a converted model as its authors meant.

Advice is apart from a source's notes, which tell how the weights were read, and which verify and
diff repeat. It changes no byte of the file, so nothing here may stop a conversion.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from q8codec.convert.config import Config
from q8codec.convert.description import Description
from q8codec.convert.embedders_rerankers.usage import usage_advice
from q8codec.convert.families.bert import is_classifier
from q8codec.convert.families.common import is_headless
from q8codec.convert.family import Family
from q8codec.convert.metadata import shortened_context
from q8codec.convert.rope import longest_short_text
from q8codec.errors import Q8Error


def _on_network(family: Family, config: Config, keys: Mapping[str, Any]) -> Iterator[str]:
    prefix = family.architecture
    if window := shortened_context(family, config):
        whole = config.count("max_position_embeddings")
        yield (
            f"the context length is {window:,}, not {whole:,}, because llama.cpp ignores this"
            " family's sliding window. To allow longer texts all the same, give"
            f" `q8 convert` or `q8 edit` --set {prefix}.context_length={whole}"
        )
    if longest := longest_short_text(family, config):
        yield (
            f"for texts of up to {longest:,} tokens, run llama.cpp with --ctx-size {longest}:"
            " with a larger context it uses the rope that the model keeps for longer texts"
        )
    drafts = keys.get(f"{prefix}.nextn_predict_layers", 0)
    if fault := family.in_older_builds(config.changed({"draft_layers": drafts})):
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


def advice_on(described: Description, keys: Mapping[str, Any]) -> Iterator[str]:
    """`keys` are those of the converted model."""
    yield from _on_network(described.family, described.config, keys)
    yield from described.tokenizer.notes
    for part in usage_advice(described, keys):
        try:
            yield from part
        except Q8Error as error:
            yield f"some advice on using this model is missing here, because {error}"
    yield from described.card.notes
