"""GGUF metadata: kept as stored bytes, and decoded only when asked for.

Decoded numbers and lists remember their GGUF type, so they are written back as they were.
"""

import struct
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from construct import ConstructError

from q8codec.errors import DataError
from q8codec.files import limits
from q8codec.files.gguf.schema import (
    ALIGNMENT_KEY,
    BIG,
    DEFAULT_ALIGNMENT,
    LITTLE,
    Schema,
    ValueType,
    bytes_of,
    text_of,
)
from q8codec.files.source import unknown_name


class TypedInt(int):
    type: ValueType


class TypedFloat(float):
    type: ValueType


class TypedList(list[Any]):
    type: ValueType  # of its items
    stored_length: int


class Stored(NamedTuple):
    """A value as a file holds it. The reader has checked its structure."""

    type: ValueType
    data: bytes | memoryview
    schema: Schema

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.type, bytes(self.data), self.schema.big_endian)

    @property
    def item_type(self) -> ValueType | None:
        """None unless this is an array."""
        return self.decode(most_items=0).type if self.type == ValueType.ARRAY else None

    def decode(self, most_items: int | None = None) -> Any:
        return self._value(self.type, 0, most_items)[0]

    def _value(self, kind: ValueType, start: int, most: int | None) -> tuple[Any, int]:
        schema, data = self.schema, self.data
        if kind == ValueType.STRING:
            strings, end = self._strings(start, 1)
            return strings[0], end
        if kind != ValueType.ARRAY:
            end = start + schema.numbers[kind].length
            number = schema.numbers[kind].parse(data[start:end])
            if kind != ValueType.BOOL:
                number = (TypedFloat if isinstance(number, float) else TypedInt)(number)
                number.type = kind
            return number, end
        end = start + schema.array_head.sizeof()
        head = schema.array_head.parse(data[start:end])
        items = TypedList()
        items.type, items.stored_length = ValueType(head.type), head["count"]
        count = items.stored_length if most is None else min(items.stored_length, most)
        if items.type == ValueType.STRING:
            items[:], end = self._strings(end, count)
        elif items.type == ValueType.ARRAY:
            for _ in range(count):
                item, end = self._value(items.type, end, None)
                items.append(item)
        else:
            field = schema.numbers[items.type]
            items[:] = struct.unpack_from(schema.run_of(field, count), data, end)
            end += count * field.length
        return items, end

    def _strings(self, end: int, count: int) -> tuple[list[str], int]:
        length, data, strings = struct.Struct(self.schema.length.fmtstr), self.data, []
        for _ in range(count):
            start = end + length.size
            end = start + length.unpack_from(data, end)[0]
            strings.append(text_of(data[start:end]))
        return strings, end


def _unpickled(kind: ValueType, data: bytes, big_endian: bool) -> Stored:
    return Stored(kind, data, BIG if big_endian else LITTLE)


class Metadata(Mapping[str, Any]):
    def __init__(self, stored: dict[str, Stored]) -> None:
        self.stored = stored
        self._decoded: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self.stored:
            raise unknown_name("metadata key", key, self.stored)
        if key not in self._decoded:
            self._decoded[key] = self.stored[key].decode()
        return self._decoded[key]

    def current(self) -> dict[str, Stored]:
        """The stored values, but for lists that were handed out and have since been changed."""
        entries = dict(self.stored)
        for key, value in self._decoded.items():
            if isinstance(value, list):
                schema = entries[key].schema
                now = stored(value, schema)
                if now.data != stored(entries[key].decode(), schema).data:
                    entries[key] = now
        return entries

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self.stored else default

    def __contains__(self, key: object) -> bool:
        return key in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def __repr__(self) -> str:
        return f"<GGUF metadata of {len(self)} keys>"


def alignment_of(entries: Mapping[str, Stored]) -> int:
    if ALIGNMENT_KEY not in entries:
        return DEFAULT_ALIGNMENT
    entry = entries[ALIGNMENT_KEY]
    value = entry.decode(most_items=1)
    if not isinstance(value, TypedInt) or not 0 < value <= limits.ALIGNMENT or value & value - 1:
        raise DataError(
            f"{ALIGNMENT_KEY} must be a power of two up to {limits.ALIGNMENT:,}, not {value!r:.40}"
        )
    return int(value)


def _type_of_dtype(dtype: np.dtype[Any]) -> ValueType | None:
    name = "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{dtype.itemsize * 8}"
    return ValueType.__members__.get(name) if dtype.kind in "biuf" else None


def _type_of(value: Any) -> ValueType:
    if isinstance(value, TypedInt | TypedFloat):
        return value.type
    if isinstance(value, str | bytes):
        return ValueType.STRING
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return ValueType.ARRAY
    if isinstance(value, np.generic | np.ndarray):
        if (kind := _type_of_dtype(value.dtype)) is not None:
            return kind
    elif isinstance(value, bool):
        return ValueType.BOOL
    elif isinstance(value, float):
        return ValueType.F32  # the only width that llama.cpp reads for its float keys
    elif isinstance(value, int):
        if value < 0:
            return ValueType.I32 if value >= -(2**31) else ValueType.I64
        return ValueType.U32 if value < 2**32 else ValueType.U64
    raise DataError(f"GGUF has no type for a {type(value).__name__}")


def _item_type(items: Any) -> ValueType:
    if isinstance(items, TypedList):
        return items.type
    if isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype.kind in "biuf":
        return _type_of(np.zeros((), items.dtype))
    classes = set(map(type, items))
    if classes <= {int} or classes == {int, TypedInt}:
        fits = min(items, default=0) >= -(2**31) and max(items, default=0) < 2**31
        return ValueType.I32 if fits else ValueType.I64 if max(items) < 2**63 else ValueType.U64
    kinds = {ValueType.F32} if classes == {int, float} else set(map(_type_of, items))
    if len(kinds) > 1:
        raise DataError(f"an array mixes {' and '.join(sorted(kind.name for kind in kinds))}")
    return kinds.pop()


def build_string(text: str | bytes, schema: Schema) -> bytes:
    data = bytes_of(text) if isinstance(text, str) else text
    return struct.pack(schema.length.fmtstr, len(data)) + data


def stored_strings(strings: Iterable[str]) -> Stored:
    """A long array of valid Unicode, built in batches so that it need not all be in memory."""
    # The room for each length is filled with a byte that UTF-8 never uses, then overwritten.
    width, unused = LITTLE.length.length, 0xFF
    room, remaining = text_of(bytes([unused]) * width), iter(strings)
    built, count = [], 0
    while batch := list(islice(remaining, 4096)):
        data = np.frombuffer(bytearray(bytes_of(room + room.join(batch))), np.uint8)
        places = np.flatnonzero(data == unused)
        lengths = np.diff(places[::width], append=data.size) - width
        data[places] = lengths.astype("<u8").view(np.uint8)
        built.append(data.data)
        count += len(batch)
    head = LITTLE.array_head.build({"type": ValueType.STRING, "count": count})
    return Stored(ValueType.ARRAY, b"".join([head, *built]), LITTLE)


def _build(value: Any, kind: ValueType, schema: Schema, depth: int = 1) -> bytes:
    if kind == ValueType.STRING:
        return build_string(value, schema)
    if kind != ValueType.ARRAY:
        return bytes(schema.numbers[kind].build(value.item() if hasattr(value, "item") else value))
    if depth > limits.NESTING:
        raise DataError(f"arrays nest more than {limits.NESTING} deep")
    inner = _item_type(value)
    head = bytes(schema.array_head.build({"type": inner, "count": len(value)}))
    if inner in schema.numbers:
        items = value.tolist() if isinstance(value, np.ndarray) else value
        return head + struct.pack(schema.run_of(schema.numbers[inner], len(items)), *items)
    return head + b"".join([_build(item, inner, schema, depth + 1) for item in value])


def stored(value: Any, schema: Schema) -> Stored:
    if isinstance(value, Stored):
        if value.schema is schema:
            return value
        value = value.decode()
    kind = _type_of(value)
    try:
        return Stored(kind, _build(value, kind, schema), schema)
    except (ConstructError, struct.error, OverflowError, TypeError, UnicodeError):
        raise DataError(f"{value!r:.60} does not fit GGUF's {kind.name}") from None


def entries_of(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Values for the writer, left as stored bytes where they came from a file."""
    return metadata.current() if isinstance(metadata, Metadata) else dict(metadata)
