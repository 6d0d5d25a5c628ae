"""Fits a value that a user gives to a key's GGUF type. llama.cpp refuses a key of another type."""

import json
import math
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from q8codec.errors import DataError
from q8codec.files.gguf.metadata import Stored, TypedFloat, TypedInt, TypedList, stored
from q8codec.files.gguf.schema import Schema, ValueType


class Spelled(str):
    """A value as text, from a command line or a file, to be read as its key's type asks."""


class KeyType(NamedTuple):
    item: ValueType
    is_array: bool = False

    @classmethod
    def of(cls, entry: Stored) -> "KeyType":
        item = entry.item_type
        return cls(entry.type) if item is None else cls(item, is_array=True)

    def __str__(self) -> str:
        return self.item.name + ("[]" if self.is_array else "")


_SCALARS = "|".join(kind.name for kind in ValueType if kind != ValueType.ARRAY)
_TYPED_KEY = re.compile(rf"(.+):({_SCALARS})(\[\])?", re.IGNORECASE | re.DOTALL)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)


def split_type(key: str) -> tuple[str, KeyType | None]:
    """Read `name:TYPE`, such as `size:U64` or `ids:I32[]`."""
    if match := _TYPED_KEY.fullmatch(key):
        return match[1], KeyType(ValueType[match[2].upper()], is_array=bool(match[3]))
    return key, None


def _read(text: str) -> object:
    """The truth value, number or JSON list that the text spells, or else the text."""
    word = text.strip()
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    with suppress(ValueError, RecursionError):
        if _NUMBER.fullmatch(word):
            return int(word) if word.lstrip("+-").isdigit() else float(word)
        if word.startswith("["):
            return json.loads(word)
    return str(text)


def _fits(value: object, kind: ValueType) -> bool:
    """`stored` judges the range of a number."""
    if kind == ValueType.STRING:
        return isinstance(value, str)
    if kind == ValueType.ARRAY:
        return isinstance(value, list | tuple)
    if kind == ValueType.BOOL or isinstance(value, bool):
        return kind == ValueType.BOOL and isinstance(value, bool)
    if isinstance(value, float) and kind in (ValueType.F32, ValueType.F64):
        vanishes = kind == ValueType.F32 and 0 < abs(value) <= 2.0**-150
        return math.isfinite(value) and not vanishes
    return isinstance(value, int)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _typed(value: Any, kind: KeyType) -> object:
    value = _plain(value)
    if kind.is_array:
        if not isinstance(value, list | tuple):
            raise DataError(f'{value!r:.60} does not fit {kind}: give a list, such as [1] or ["a"]')
        items = TypedList(map(_plain, value))
        items.type = kind.item
        for number, item in enumerate(items):
            if not _fits(item, kind.item):
                raise DataError(f"item {number}, {item!r:.60}, does not fit {kind}")
        return items
    if not _fits(value, kind.item):
        raise DataError(f"{value!r:.60} does not fit {kind}")
    if isinstance(value, str | bool):
        return value
    typed = TypedFloat(value) if isinstance(value, float) else TypedInt(value)
    typed.type = kind.item
    return typed


def _type_for_floats(value: object) -> KeyType | None:
    """Naming the type has the numbers judged, so that 1e-60 does not become 0."""
    items = value if isinstance(value, list) else [value]
    has_floats = any(isinstance(item, float) for item in items)
    return KeyType(ValueType.F32, is_array=isinstance(value, list)) if has_floats else None


def fitted(value: object, kind: KeyType | None, schema: Schema) -> Stored:
    """With no `kind`, the value gets the type that `write_gguf` would give it."""
    if isinstance(value, Spelled) and kind != KeyType(ValueType.STRING):
        value = _read(value)
        kind = kind or _type_for_floats(value)
    return stored(value if kind is None else _typed(value, kind), schema)
