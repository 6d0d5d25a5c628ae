"""Which differences between two models' keys matter. Any does, unless a rule here says otherwise.

A rule names some keys and a reading of them. The keys may differ if the readings agree.
"""

import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from q8codec.files.gguf.metadata import Metadata, Stored
from q8codec.files.gguf.schema import ARCHITECTURE_KEY, FILE_TYPE_KEY, ValueType
from q8codec.llama_cpp import readings
from q8codec.llama_cpp.key_types import KeyType, standard_type
from q8codec.llama_cpp.objections import content_objections
from q8codec.llama_cpp.readings import Reading, hyperparameter, setting
from q8codec.llama_cpp.vocabulary import KIND, PREFIX, SPLITTERS, TEMPLATE_KEY, TOKENS
from q8codec.phrases import some_of
from q8codec.recipes.stamp import ORIGINAL_SHAPE_PREFIX
from q8codec.verify.keys.differences import KeyChange, is_cut_at_nul
from q8codec.verify.structure.blueprint import families_of

# Keys that tell people about the file, and that llama.cpp at most prints as it loads.
_DESCRIPTIVE = re.compile(
    r"(split|quantize)\..*|general\.(?!(architecture|name|type|file_type)$|sampling\.|tensor_extra).*"
)
# Beside the architecture's own, where llama.cpp looks for keys. The last three came after b9222.
_NAMESPACES = (
    "general", "tokenizer", "adapter", "split", "clip", "xielu", "dflash", "lilicorr", "prism",
)  # fmt: skip
_LINE_END = re.compile(r"\r\n?")
_OTHER_TOKENS = "a text would become other tokens"
_OTHER_MODEL = "llama.cpp would compute something else, or not load the file"
_NOT_LOADED = "llama.cpp would not load the file"
_OTHER_PAIR = "a query and a document would be joined by other tokens"
_OTHER_SAMPLING = "replies would be sampled with other settings"
_DIGITS = {
    "as whole numbers": ("gpt-2",),
    "one by one": ("smollm", "qwen2", "qwen35", "tekken"),
    "in threes": ("llama-bpe", "dbrx", "gpt-4o", "inkling2"),
}


class Rule(NamedTuple):
    keys: list[str]
    reading: Reading
    # What follows if the readings differ, or how to say it from the expected and the actual keys.
    effect: str | Callable[[Metadata, Metadata], str] = ""


class Difference(NamedTuple):
    changes: list[KeyChange]
    effect: str


def _nothing(_: Metadata) -> None:
    """The reading of a key that llama.cpp does not use."""


def _ggml(names: str) -> list[str]:
    return [PREFIX + name for name in names.split()]


def _setting(name: str, effect: str, otherwise: object = None) -> Rule:
    return Rule(_ggml(name), partial(setting, name=name, otherwise=otherwise), effect)


def _sampling(name: str) -> Rule:
    key, default = f"general.sampling.{name}", readings.SAMPLING_DEFAULTS[name]
    as_stored = float(np.float32(default))
    return Rule([key], lambda keys: keys.get(key, as_stored), _OTHER_SAMPLING)


def _splitting_effect(expected: Metadata, actual: Metadata) -> str:
    names = readings.splitter(expected), readings.splitter(actual)
    if names[1] not in SPLITTERS:
        return f"{_NOT_LOADED}, as it knows no such rule for splitting text"
    ways = [way for name in names for way in _DIGITS if name in _DIGITS[way]]
    if len(set(ways)) == 2:
        return f"digits would split differently: {ways[1]}, and not {ways[0]}"
    return "a text would be split into other words, and so other tokens"


def _ending_effect(expected: Metadata, actual: Metadata) -> str:
    tokens = readings.items(expected, TOKENS)

    def spelled(ids: set[int]) -> str:
        return some_of([tokens[id] if 0 <= id < len(tokens) else id for id in sorted(ids)], 2)

    right, found = readings.ends(expected), readings.ends(actual)
    if right == found:
        return "another token would stand for the end of a text"
    effects = [f"not stop at {spelled(right - found)}"] if right - found else []
    effects += [f"stop early, at {spelled(found - right)}"] if found - right else []
    return f"a reply would {' and would '.join(effects)}"


# A reading may depend on the keys of the rules above it, which by then count as mended.
_RULES = [
    Rule([FILE_TYPE_KEY, "tokenizer.chat_templates"], _nothing),
    Rule(_ggml("padding_token_id cls_token_id"), _nothing),
    Rule(
        ["general.type"],
        lambda keys: keys.get("general.type", "model"),
        "the file would be taken for another kind of thing",
    ),
    Rule(_ggml("pre"), readings.splitter, _splitting_effect),
    Rule(_ggml("tokens"), readings.tokens, "tokens would stand for other text"),
    Rule(
        _ggml("token_type"),
        readings.token_types,
        "other tokens would be found whole in a prompt, or hidden in a reply",
    ),
    Rule(_ggml("scores"), readings.scores, _OTHER_TOKENS),
    _setting("merges", _OTHER_TOKENS),
    _setting("precompiled_charsmap", _OTHER_TOKENS),
    _setting(
        "add_space_prefix", "spaces would differ before a text and after special tokens", False
    ),
    _setting("metaspace.prepend_scheme", _OTHER_TOKENS, "never"),
    _setting("remove_extra_whitespaces", _OTHER_TOKENS, False),
    _setting("normalizer.nfc", _OTHER_TOKENS, False),
    _setting("normalizer.lowercase", "capitals would become other tokens"),
    Rule(
        _ggml("normalizer.strip_accents"),
        readings.strips_accents,
        "letters with accents would become other tokens",
    ),
    Rule(
        ["general.name"],
        readings.stripping_by_name,
        "the white space beside special tokens would differ: llama.cpp strips it if the name holds"
        " phi-3, phi3 or modern-bert",
    ),
    _setting("unknown_token_id", "an unknown word would become another token"),
    _setting("bos_token_id", "another token would stand for the start of a text"),
    Rule(_ggml("add_bos_token pre"), readings.adds_bos, "a text would start with another token"),
    Rule(_ggml("add_eos_token"), readings.adds_eos, "a text would end with another token"),
    Rule(_ggml("add_sep_token pre"), readings.adds_separator, _OTHER_PAIR),
    Rule(_ggml("seperator_token_id"), readings.separator, "another token would close a text"),
    Rule(_ggml("eos_token_id"), readings.eos, _ending_effect),
    Rule(_ggml("eot_token_id eom_token_id"), readings.ends, _ending_effect),
    _setting("suppress_tokens", "other tokens would be kept out of replies", []),
    *map(_sampling, readings.SAMPLING_DEFAULTS),
]
# What a key changes, where no rule says. The first match counts.
_EFFECTS = {
    TEMPLATE_KEY.pattern: "a conversation would become another prompt",
    r"tokenizer\.ggml\.model": "llama.cpp would use another kind of tokenizer",
    r"tokenizer\.ggml\.clean_spaces": "spaces before punctuation would differ in decoded text",
    r"tokenizer\..*": "llama.cpp may read or print a text in another way",
    r"general\.sampling\..*": _OTHER_SAMPLING,
    r".*\.context_length": "llama.cpp would allow texts of another length",
    r".*\.pooling_type": "an embedding would be pooled in another way",
    r".*\.rope\..*": "the positions of tokens would be encoded in another way",
}


def _is_custom(key: str, expected: Metadata) -> bool:
    """Whether the key is outside every namespace that llama.cpp reads."""
    namespaces = (*_NAMESPACES, readings.text(expected, ARCHITECTURE_KEY))
    return not key.startswith(tuple(f"{name}." for name in namespaces))


def _effect_of(key: str, expected: Metadata) -> str:
    if _is_custom(key, expected):
        return "a program may read the file in another way, or not load it"
    return next((_EFFECTS[keys] for keys in _EFFECTS if re.fullmatch(keys, key)), _OTHER_MODEL)


def _rules_of_family(expected: Metadata) -> Iterator[Rule]:
    """Another architecture may use any key, and may need one that these can do without."""
    architecture = readings.text(expected, ARCHITECTURE_KEY)
    if not families_of(architecture):
        return
    for name in dict.fromkeys([*readings.PER_LAYER[:2], *readings.HYPERPARAMETER_DEFAULTS]):
        key = f"{architecture}.{name}"
        yield Rule([key], partial(hyperparameter, name=name), _effect_of(key, expected))
    yarn = ("beta_fast", "beta_slow", "attn_factor", "ext_factor", "log_multiplier")
    yield Rule([f"{architecture}.rope.scaling.yarn_{name}" for name in yarn], _nothing)
    yield Rule(_ggml("mask_token_id"), _nothing)
    if not readings.is_reranker(expected):  # llama.cpp's converter copies the labels of any config
        yield Rule([f"{architecture}.classifier.output_labels"], _nothing)


def _is_loadable(key: str, expected: Stored | None, actual: Stored) -> bool:
    """llama.cpp refuses a key of the wrong type, even one whose value it does not use."""
    found = KeyType.of(actual)
    if key.endswith(readings.PER_LAYER):
        return found in (
            KeyType(ValueType.U32),
            KeyType(ValueType.U32, True),
            KeyType(ValueType.I32, True),
        )
    if expected:
        return found == KeyType.of(expected)
    if wanted := standard_type(key):
        return found == wanted
    return found.is_array or found.item == ValueType.U32


def _is_unread(change: KeyChange, expected: Metadata, actual: Metadata) -> bool:
    """A source without a tokenizer may be for another program, which needs the keys that it has."""
    key = change.key
    if not _is_custom(key, expected) or key.startswith(ORIGINAL_SHAPE_PREFIX):
        return False
    if key in actual and any(content_objections([], {key: actual.stored[key]})):
        return False
    return KIND in expected or (change.change == "added" and ARCHITECTURE_KEY in expected)


def _is_excused(change: KeyChange, expected: Metadata, actual: Metadata) -> bool:
    """Whether a change is harmless whatever the other keys are."""
    key = change.key
    if _DESCRIPTIVE.fullmatch(key) or _is_unread(change, expected, actual):
        return True
    if key == f"{PREFIX}clean_spaces":  # llama.cpp's converter leaves it out; replies ignore it
        return change.change == "removed" or (change.change == "added" and actual[key] is False)
    if change.change != "changed":
        return False
    if TEMPLATE_KEY.fullmatch(key) and isinstance(actual[key], str):
        first, second = (_LINE_END.sub("\n", keys[key]) for keys in (expected, actual))
        if first == second:  # as they are to Jinja
            return True
    return is_cut_at_nul(expected.stored[key], actual.stored[key])


def _mended(actual: Metadata, expected: Metadata, keys: Collection[str]) -> Metadata:
    kept = {key: entry for key, entry in actual.stored.items() if key not in keys}
    return Metadata(kept | {key: expected.stored[key] for key in keys if key in expected})


def _differences(
    changes: dict[str, KeyChange], expected: Metadata, actual: Metadata
) -> Iterator[Difference]:
    """Each is taken as mended before the next rule is tried.

    So a wrong key is not also blamed on those whose defaults follow from it, and mending them all
    leaves nothing more to find.
    """
    rules = [*_rules_of_family(expected), *_RULES]
    named = {key for rule in rules for key in rule.keys}
    effects = {key: _effect_of(key, expected) for key in changes if key not in named}
    for key in sorted(named & changes.keys()):
        if key in actual and not _is_loadable(key, expected.stored.get(key), actual.stored[key]):
            effects[key] = _NOT_LOADED
    yield from (Difference([changes.pop(key)], effect) for key, effect in effects.items())
    actual = _mended(actual, expected, effects)
    for keys, reading, effect in rules:
        changed = [key for key in keys if key in changes]
        if changed and reading(expected) != reading(actual):
            said = effect if isinstance(effect, str) else effect(expected, actual)
            yield Difference([changes.pop(key) for key in changed], said)
            actual = _mended(actual, expected, changed)


def sort_changes(
    changes: list[KeyChange], expected: Metadata, actual: Metadata
) -> tuple[list[Difference], list[KeyChange]]:
    """The differences that matter, and the changes that are harmless."""
    in_doubt = {each.key: each for each in changes if not _is_excused(each, expected, actual)}
    differences = list(_differences(in_doubt, expected, actual))
    harmful = {change.key for difference in differences for change in difference.changes}
    return differences, [change for change in changes if change.key not in harmful]
