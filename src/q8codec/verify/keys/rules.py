"""Which differences between two models' keys matter: any that llama.cpp's table does not excuse."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from q8codec.llama_cpp.keys import KEYS, OTHER_MODEL, is_descriptive, name_in_table
from q8codec.llama_cpp.loaded import Loaded
from q8codec.llama_cpp.objections import content_objections
from q8codec.llama_cpp.readings import NOT_LOADED
from q8codec.llama_cpp.vocabulary import KIND, TEMPLATE_KEY
from q8codec.recipes.stamp import ORIGINAL_SHAPE_PREFIX
from q8codec.verify.keys.differences import KeyChange, is_cut_at_nul

_LINE_END = re.compile(r"\r\n?")
_OTHER_PROGRAM = "a program may read the file in another way, or not load it"


class Difference(NamedTuple):
    changes: list[KeyChange]
    effect: str


def _is_unread(change: KeyChange, expected: Loaded, actual: Loaded) -> bool:
    """A source without a tokenizer may be for another program, which needs the keys that it has."""
    key = change.key
    if is_descriptive(key):
        return expected.row(key) is None
    if not expected.is_custom(key) or key.startswith(ORIGINAL_SHAPE_PREFIX):
        return False
    if key in actual.keys and any(content_objections([], {key: actual.keys.stored[key]})):
        return False
    return KIND in expected.keys or (change.change == "added" and bool(expected.architecture))


def _is_respelled(key: str, expected: Loaded, actual: Loaded) -> bool:
    if TEMPLATE_KEY.fullmatch(key):
        first, second = (_LINE_END.sub("\n", str(model.keys[key])) for model in (expected, actual))
        if first == second:  # as they are to Jinja
            return True
    return is_cut_at_nul(expected.keys.stored[key], actual.keys.stored[key])


def _mended(actual: Loaded, expected: Loaded, keys: Collection[str]) -> Loaded:
    kept = {key: entry for key, entry in actual.keys.stored.items() if key not in keys}
    right = {key: expected.keys.stored[key] for key in keys if key in expected.keys}
    return Loaded(kept | right, expected.tensors)


def _effect_of(key: str, expected: Loaded, actual: Loaded) -> str | None:
    row = expected.row(key)
    if row is None:
        return _OTHER_PROGRAM if expected.is_custom(key) else OTHER_MODEL
    if actual.refusal(key):
        return NOT_LOADED
    if not callable(row.effect):
        return row.effect if expected.reading(key) != actual.reading(key) else None
    return row.effect(expected, actual) if expected.is_used(key) else None


def _differences(
    changes: dict[str, KeyChange], expected: Loaded, actual: Loaded
) -> Iterator[Difference]:
    """In the table's order, and each is taken as mended before the next is judged.

    So a wrong key is not also blamed on those whose defaults follow from it, and mending them all
    leaves nothing more to find.
    """
    places = {name: place for place, name in enumerate(KEYS)}
    sharing = [expected.key(name) for name, row in KEYS.items() if row.shares_with]
    keys = dict.fromkeys([*changes, *filter(expected.row, sharing)])
    actual = _mended(actual, expected, [])  # with the tensors that it should have
    for key in sorted(keys, key=lambda k: places.get(name_in_table(k, expected.architecture), 0)):
        row = expected.row(key)
        related = [key, expected.key(row.shares_with)] if row and row.shares_with else [key]
        blamed = [each for each in related if each in changes]
        if blamed and (effect := _effect_of(key, expected, actual)):
            yield Difference([changes.pop(each) for each in blamed], effect)
            actual = _mended(actual, expected, blamed)


def sort_changes(
    changes: list[KeyChange], expected: Loaded, actual: Loaded
) -> tuple[list[Difference], list[KeyChange]]:
    """The differences that matter, and the changes that are harmless."""
    in_doubt = {
        change.key: change
        for change in changes
        if not _is_unread(change, expected, actual)
        and not (change.change == "changed" and _is_respelled(change.key, expected, actual))
    }
    differences = list(_differences(in_doubt, expected, actual))
    harmful = {change.key for difference in differences for change in difference.changes}
    return differences, [change for change in changes if change.key not in harmful]
