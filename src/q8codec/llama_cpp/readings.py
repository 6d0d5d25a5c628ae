"""What the table of keys works out, where a default, a reading or an effect takes a few lines."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from q8codec.llama_cpp import vocabulary
from q8codec.llama_cpp.vocabulary import PREFIX, SCORES, SPLITTER, TOKENS, TYPES, TokenType
from q8codec.phrases import some_of

if TYPE_CHECKING:
    from q8codec.llama_cpp.loaded import Loaded

NOT_LOADED = "llama.cpp would not load the file"
_PADDING = re.compile(r"▁?\[PAD\d+\]")
_RANK = 4  # the pooling of a reranker
_EOS = f"{PREFIX}eos_token_id"
_DIGITS = {
    "as whole numbers": ("gpt-2",),
    "one by one": ("smollm", "qwen2", "qwen35", "tekken"),
    "in threes": ("llama-bpe", "dbrx", "gpt-4o", "inkling2"),
}


def sampling(model: Loaded, key: str, default: float) -> object:
    """llama.cpp prints such a key, with six decimals, and takes any number that it reads back."""
    with suppress(ValueError, OverflowError):
        return type(default)(round(float(str(model[key])), 6))
    return str(model[key])


def head_size(model: Loaded) -> int | None:
    heads = model.count(".attention.head_count")
    return model.count(".embedding_length") // heads if heads else None


def recurrent_layers(model: Loaded) -> list[bool]:
    """All but each nth layer, and any draft layer at the end."""
    layers = min(model.count(".block_count"), 1 << 16)
    trunk = layers - model.count(".nextn_predict_layers")
    period = max(model.count(".full_attention_interval"), 1)
    return [n < trunk and (n + 1) % period != 0 for n in range(layers)]


def rope_scaling(model: Loaded) -> object:
    """No scaling is linear scaling by 1."""
    kind = model[".rope.scaling.type"]
    return "linear" if kind == "none" else kind


def rope_factor(model: Loaded) -> object:
    return 1 if model[".rope.scaling.type"] == "none" else model[".rope.scaling.factor"] or 1


def extends_context(model: Loaded) -> bool:
    return rope_scaling(model) != "linear" or "rope_factors_long.weight" in model.tensors


def is_reranker(model: Loaded) -> bool:
    """llama-server --reranking ranks with any file that has a classifier, whatever its pooling."""
    has_classifier = "cls.weight" in model.tensors or "cls.output.weight" in model.tensors
    return has_classifier or model.keys.get(model.key(".pooling_type")) == _RANK


def _splitter(model: Loaded) -> str | None:
    name = model.text(SPLITTER) or "default"
    return vocabulary.SPLITTERS.get(name, name) if model.is_used(SPLITTER) else None


def other_splitting(expected: Loaded, actual: Loaded) -> str | None:
    right, found = _splitter(expected), _splitter(actual)
    if found not in (right, *vocabulary.SPLITTERS):
        return f"{NOT_LOADED}, as it knows no such rule for splitting text"
    if actual.text(SPLITTER) in vocabulary.SPLITTERS_AFTER_B9222:
        return (
            "llama.cpp b9222 would not load the file, as it knows no such rule for splitting text"
        )
    ways = [way for name in (right, found) for way in _DIGITS if name in _DIGITS[way]]
    if len(set(ways)) == 2:
        return f"digits would split differently: {ways[1]}, and not {ways[0]}"
    return None if right == found else "a text would be split into other words, and so other tokens"


def other_cleaning(expected: Loaded, actual: Loaded) -> str | None:
    """llama.cpp's converter leaves this key out. It bears on `llama_detokenize`, not on replies."""
    right, found = (model[f"{PREFIX}clean_spaces"] for model in (expected, actual))
    is_other = found is not None and found != bool(right)
    return "spaces before punctuation would differ in decoded text" if is_other else None


def tokens(model: Loaded) -> list[object]:
    """Converters name the rows that pad an embedding in their own ways."""
    return [None if _PADDING.fullmatch(str(token)) else token for token in model.items(TOKENS)]


def _stored_types(model: Loaded) -> list[Any]:
    return model.items(TYPES) or [TokenType.NORMAL] * len(model.items(TOKENS))


def token_types(model: Loaded) -> list[object]:
    """The unknown token is treated as a control token, and so is an added one that ends a reply."""
    types = [TokenType.CONTROL if t == TokenType.UNKNOWN else t for t in _stored_types(model)]
    for id in _ids_of(model, vocabulary.END_TEXTS):
        if types[id : id + 1] == [TokenType.USER_DEFINED]:
            types[id] = TokenType.CONTROL
    return types


def scores(model: Loaded) -> list[object]:
    """Those of ordinary tokens. Unigram adds them up, and "llama" only merges in their order."""
    rows = zip(model.items(TOKENS), _stored_types(model), model.items(SCORES), strict=False)
    ordinary = [(token, score) for token, kind, score in rows if kind == TokenType.NORMAL]
    if model.kind != "llama":
        return [score for _, score in ordinary]
    merged = [s for token, s in ordinary if len(str(token)) > 1 and isinstance(s, int | float)]
    ranks = {score: rank for rank, score in enumerate(sorted(set(merged)))}
    return [ranks[score] for score in merged]


def adds_bos_unless_told(model: Loaded) -> bool:
    return model.kind in ("llama", "bert") or _splitter(model) in vocabulary.SPLITTERS_THAT_ADD_BOS


def adds_bos(model: Loaded) -> object:
    """Gemma 4's tokenizer does, whatever the file says."""
    return "gemma4" in (model.kind, _splitter(model)) or model[f"{PREFIX}add_bos_token"]


def adds_separator_unless_told(model: Loaded) -> bool:
    by_name = model.is_used(SPLITTER) and model.text(SPLITTER) in vocabulary.SPLITTERS_THAT_ADD_SEP
    return by_name or model.kind == "bert"


def eos_unless_told(model: Loaded) -> object:
    """Where BERT has none, its separator stands in."""
    separator = model[f"{PREFIX}seperator_token_id"]
    return {"llama": 2, "gpt2": 11, "t5": 1, "bert": separator}.get(model.kind)


def _ids_of(model: Loaded, texts: frozenset[str]) -> set[int]:
    return {id for id, token in enumerate(model.items(TOKENS)) if str(token) in texts}


def _ends(model: Loaded) -> set[int]:
    """The tokens at which a reply stops in b9222."""
    ids = [model[key] for key in (_EOS, f"{PREFIX}eot_token_id", f"{PREFIX}eom_token_id")]
    return _ids_of(model, vocabulary.END_TEXTS) | {id for id in ids if isinstance(id, int)}


def other_ends(expected: Loaded, actual: Loaded) -> str | None:
    texts = dict(enumerate(expected.items(TOKENS)))
    right, found = _ends(expected), _ends(actual)
    effects = [
        f"{what} {some_of([texts.get(id, id) for id in sorted(ids)], 2)}"
        for what, ids in [("not stop at", right - found), ("stop early, at", found - right)]
        if ids
    ]
    is_only_in_b9222 = right ^ found <= _ids_of(expected, vocabulary.END_TEXTS_AFTER_B9222)
    where = " in llama.cpp b9222" if is_only_in_b9222 else ""
    return f"a reply would {' and would '.join(effects)}{where}" if effects else None


def other_eos(expected: Loaded, actual: Loaded) -> str | None:
    if expected[_EOS] == actual[_EOS]:
        return None
    return other_ends(expected, actual) or "another token would stand for the end of a text"


def stripping_by_name(model: Loaded) -> str | None:
    """Which special tokens take the white space beside them depends on the model's name."""
    name = model.text("general.name")
    if vocabulary.PHI3_NAME.search(name):
        return "after most of them"
    if vocabulary.MODERN_BERT_NAME.search(name) and "[MASK]" in model.items(TOKENS):
        return "before [MASK]"
    return None
