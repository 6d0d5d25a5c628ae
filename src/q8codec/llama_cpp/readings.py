"""What llama.cpp makes of a model's keys: with its defaults, and without what it does not use.

Two files with the same reading of a key behave alike, however each spells it. A file can hold any
type under any key, so nothing here relies on a value's type without checking it.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from q8codec.files.gguf.metadata import Metadata
from q8codec.files.gguf.schema import ARCHITECTURE_KEY
from q8codec.llama_cpp import vocabulary
from q8codec.llama_cpp.vocabulary import (
    KIND,
    PREFIX,
    SCORES,
    SPLITTER,
    TOKENS,
    TYPES,
    TokenType,
)

Reading: TypeAlias = Callable[[Metadata], object]

_PADDING = re.compile(r"▁?\[PAD\d+\]")
_RANK = 4  # the pooling of a reranker
PER_LAYER = ("feed_forward_length", "attention.head_count", "attention.head_count_kv")

# For each kind of tokenizer, the value of a key that is absent.
_TOKENIZER_DEFAULTS: Mapping[str, Mapping[str, object]] = {
    "llama": {
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_bos_token": True,
        "add_space_prefix": True,
    },
    "gpt2": {"bos_token_id": 11, "eos_token_id": 11},
    "bert": {
        "bos_token_id": 101,
        "unknown_token_id": 100,
        "seperator_token_id": 102,
        "add_bos_token": True,
        "add_sep_token": True,
        "normalizer.lowercase": True,
    },
    "t5": {"eos_token_id": 1, "unknown_token_id": 2, "add_eos_token": True},
}
# The keys that only some of the usual kinds use.
_USUAL_KINDS = ("llama", "gpt2", "gemma4", "bert", "t5")
_USED_BY = {
    "pre": ("gpt2",),
    "merges": ("gpt2", "gemma4"),
    "scores": ("llama", "t5"),
    "unknown_token_id": ("bert", "t5"),
    "normalizer.lowercase": ("bert",),
    "normalizer.strip_accents": ("bert",),
    "normalizer.nfc": ("t5",),
    "remove_extra_whitespaces": ("t5",),
    "precompiled_charsmap": ("t5",),
    "metaspace.prepend_scheme": ("gpt2", "gemma4"),
}
SAMPLING_DEFAULTS = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temp": 0.8, "penalty_repeat": 1.0}


def text(keys: Metadata, key: str) -> str:
    value = keys.get(key)
    return value if isinstance(value, str) else ""


def items(keys: Metadata, key: str) -> list[Any]:
    value = keys.get(key)
    return value if isinstance(value, list) else []


def length(keys: Metadata, key: str) -> int | None:
    """Of a list, which is not decoded for this."""
    entry = keys.stored.get(key)
    if entry is None or entry.item_type is None:
        return None
    return int(entry.decode(most_items=0).stored_length)


def is_used(keys: Metadata, name: str) -> bool:
    """Whether the model's kind of tokenizer uses a key under `tokenizer.ggml.`."""
    kind = text(keys, KIND)
    return kind not in _USUAL_KINDS or kind in _USED_BY.get(name, _USUAL_KINDS)


def setting(keys: Metadata, name: str, otherwise: object = None) -> Any:
    """A key under `tokenizer.ggml.`, or None if the model's kind of tokenizer does not use it."""
    default = _TOKENIZER_DEFAULTS.get(text(keys, KIND), {}).get(name, otherwise)
    return keys.get(PREFIX + name, default) if is_used(keys, name) else None


def splitter(keys: Metadata) -> str | None:
    name = text(keys, SPLITTER) or "default"
    return vocabulary.SPLITTERS.get(name, name) if is_used(keys, "pre") else None


def tokens(keys: Metadata) -> list[object]:
    """Converters name the rows that pad an embedding in their own ways."""
    return [None if _PADDING.fullmatch(str(token)) else token for token in items(keys, TOKENS)]


def _stored_types(keys: Metadata) -> list[Any]:
    return items(keys, TYPES) or [TokenType.NORMAL] * len(items(keys, TOKENS))


def token_types(keys: Metadata) -> list[object]:
    """The unknown token is treated as a control token, and so is an added one that ends a reply."""
    types = [
        TokenType.CONTROL if kind == TokenType.UNKNOWN else kind for kind in _stored_types(keys)
    ]
    for id in _named_ends(keys):
        if types[id : id + 1] == [TokenType.USER_DEFINED]:
            types[id] = TokenType.CONTROL
    return types


def scores(keys: Metadata) -> list[object] | None:
    """Those of ordinary tokens. Unigram adds them up, and "llama" only merges in their order."""
    if not is_used(keys, "scores"):
        return None
    rows = zip(items(keys, TOKENS), _stored_types(keys), items(keys, SCORES), strict=False)
    ordinary = [(token, score) for token, kind, score in rows if kind == TokenType.NORMAL]
    if text(keys, KIND) != "llama":
        return [score for _, score in ordinary]
    merged = [s for token, s in ordinary if len(str(token)) > 1 and isinstance(s, int | float)]
    ranks = {score: rank for rank, score in enumerate(sorted(set(merged)))}
    return [ranks[score] for score in merged]


def _named_ends(keys: Metadata) -> set[int]:
    listed = enumerate(items(keys, TOKENS))
    return {id for id, token in listed if isinstance(token, str) and token in vocabulary.END_TEXTS}


def ends(keys: Metadata) -> set[int]:
    """The tokens at which a reply stops."""
    ids = [eos(keys), setting(keys, "eot_token_id"), setting(keys, "eom_token_id")]
    return _named_ends(keys) | {id for id in ids if isinstance(id, int)}


def eos(keys: Metadata) -> object:
    """Where BERT has none, its separator stands in."""
    is_bert = text(keys, KIND) == "bert"
    return setting(keys, "eos_token_id", setting(keys, "seperator_token_id") if is_bert else None)


def adds_bos(keys: Metadata) -> object:
    if "gemma4" in (text(keys, KIND), splitter(keys)):  # whatever the file says
        return True
    return setting(keys, "add_bos_token", splitter(keys) in vocabulary.SPLITTERS_THAT_ADD_BOS)


def is_reranker(keys: Metadata) -> bool:
    """A classifier's file may name no pooling, which llama-server --reranking then gives it."""
    pooling = count(keys, "pooling_type")
    return pooling == _RANK if pooling else bool(hyperparameter(keys, "classifier.output_labels"))


def adds_eos(keys: Metadata) -> object:
    """BERT's tokenizer always ends a text with its separator. Only a pair of texts heeds this."""
    is_ignored = text(keys, KIND) == "bert" and not is_reranker(keys)
    return None if is_ignored else setting(keys, "add_eos_token", False)


def adds_separator(keys: Metadata) -> object:
    by_default = text(keys, SPLITTER) in vocabulary.SPLITTERS_THAT_ADD_SEP
    return setting(keys, "add_sep_token", by_default) if is_reranker(keys) else None


def separator(keys: Metadata) -> object:
    is_written = text(keys, KIND) == "bert" or adds_separator(keys)
    return setting(keys, "seperator_token_id") if is_written else None


def strips_accents(keys: Metadata) -> object:
    return setting(keys, "normalizer.strip_accents", setting(keys, "normalizer.lowercase"))


def stripping_by_name(keys: Metadata) -> str | None:
    """Which special tokens take the white space beside them depends on the model's name."""
    name = text(keys, "general.name")
    if vocabulary.PHI3_NAME.search(name):
        return "after most of them"
    if vocabulary.MODERN_BERT_NAME.search(name) and "[MASK]" in items(keys, TOKENS):
        return "before [MASK]"
    return None


def count(keys: Metadata, name: str) -> int:
    """A hyperparameter that should be a whole number, or 0."""
    value = hyperparameter(keys, name)
    return value if isinstance(value, int) else 0


def _head_size(keys: Metadata) -> int | None:
    heads = count(keys, "attention.head_count")
    return count(keys, "embedding_length") // heads if heads else None


def _is_not_nth(keys: Metadata, period: int) -> list[bool]:
    """For each layer. A draft layer at the end counts as one of the nth."""
    layers = min(count(keys, "block_count"), 1 << 16)
    trunk = layers - count(keys, "nextn_predict_layers")
    return [n < trunk and (n + 1) % max(period, 1) != 0 for n in range(layers)]


def _only_in(architectures: str, value: object) -> Reading:
    return lambda keys: value if text(keys, ARCHITECTURE_KEY) in architectures.split() else None


# What an absent hyperparameter is taken to be, in the families that q8codec converts. A default
# depends only on those above it, and on keys that have none.
HYPERPARAMETER_DEFAULTS: Mapping[str, Reading] = {
    "vocab_size": lambda keys: length(keys, TOKENS),
    "pooling_type": lambda _: 0,
    "expert_count": lambda _: 0,
    "expert_used_count": lambda _: 0,
    "nextn_predict_layers": lambda _: 0,
    "full_attention_interval": lambda _: 4,
    "attention.causal": lambda keys: text(keys, ARCHITECTURE_KEY) != "gemma-embedding",
    "attention.head_count_kv": lambda keys: hyperparameter(keys, "attention.head_count"),
    "attention.key_length": _head_size,
    "attention.value_length": _head_size,
    "attention.sliding_window_pattern": _only_in("gemma3 gemma-embedding", 6),
    "attention.rope_pattern": lambda keys: _is_not_nth(keys, 4),
    "attention.recurrent_layers": lambda keys: _is_not_nth(
        keys, count(keys, "full_attention_interval")
    ),
    "rope.dimension_count": lambda keys: hyperparameter(keys, "attention.key_length"),
    "rope.freq_base": lambda _: 10_000,
    "rope.freq_base_swa": _only_in("gemma3 gemma4 gemma-embedding", 10_000),
    "rope.scaling.type": lambda _: "linear",
    "rope.scaling.factor": lambda _: 1,
    "rope.scaling.attn_factor": lambda _: 1,
    "rope.scaling.original_context_length": lambda keys: hyperparameter(keys, "context_length"),
}


def hyperparameter(keys: Metadata, name: str) -> Any:
    """A key under the architecture's name. One number can stand for the same in every layer."""
    key = f"{text(keys, ARCHITECTURE_KEY)}.{name}"
    if key not in keys:
        return HYPERPARAMETER_DEFAULTS[name](keys) if name in HYPERPARAMETER_DEFAULTS else None
    value = keys[key]
    if name in PER_LAYER and value and length(keys, key) == count(keys, "block_count"):
        return value[0] if value.count(value[0]) == len(value) else value
    return value
