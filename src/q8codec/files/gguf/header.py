"""Reads the header of one GGUF file: its preamble, its keys and its list of tensors.

Values are only stepped over here. They are decoded when they are asked for, in metadata.py.
"""

import struct
from bisect import bisect_right
from typing import NamedTuple

from q8codec.codec.arrays import Shape
from q8codec.errors import DamagedFileError, DataError
from q8codec.files import limits
from q8codec.files.gguf.cursor import Cursor
from q8codec.files.gguf.metadata import Stored, alignment_of
from q8codec.files.gguf.schema import (
    ALIGNMENT_KEY,
    BIG,
    LITTLE,
    READABLE_VERSIONS,
    SPLIT_KEYS,
    Schema,
    ValueType,
    aligned,
    as_struct,
    text_of,
)
from q8codec.files.source import placement_faults
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import TensorType, type_with_id
from q8codec.storage.stores import InputFile

_VALUE_TYPES = tuple(ValueType)
# ggml ends a key at its first NUL, so it would place the data by these, and we would not.
_DISGUISED_KEYS = tuple(f"{key}\0" for key in (ALIGNMENT_KEY, *SPLIT_KEYS))


class Header(NamedTuple):
    file: InputFile
    version: int
    schema: Schema
    entries: dict[str, Stored]
    tensors: list[StoredTensor]
    alignment: int
    data_start: int
    faults: list[str]  # damage that still let the header be read

    @property
    def trailing_bytes(self) -> int:
        """How many follow the last tensor and its padding. No reader looks at them."""
        end = max((t.offset + t.nbytes for t in self.tensors), default=self.data_start)
        return max(self.file.size - aligned(end, self.alignment), 0)


class _Pair(NamedTuple):
    key: str
    type: ValueType
    value: slice  # of the header's bytes


class _PairReader:
    """Finds where each key's value is, and counts the strings and arrays against the limits."""

    def __init__(self, cursor: Cursor, schema: Schema) -> None:
        self._cursor, self._schema = cursor, schema
        self._length = as_struct(schema.length)
        self._type_id = as_struct(schema.type_id)
        self._array_head = as_struct(schema.array_head)
        self._strings = self._nested_arrays = 0

    def read(self, number: int) -> _Pair:
        cursor = self._cursor
        cursor.place = f"key number {number}"
        (length,) = cursor.unpack(self._length)
        if length > limits.NAME_BYTES:
            raise limits.exceeded(length, limits.NAME_BYTES, f"the length of {cursor.place}")
        key = text_of(cursor.take(length))
        cursor.place = f"key {key!r}"
        kind, start = self._value_type(*cursor.unpack(self._type_id)), cursor.position
        self._skip_values(kind, count=1, depth=0)
        return _Pair(key, kind, slice(start, cursor.position))

    def _value_type(self, type_id: int) -> ValueType:
        if type_id >= len(_VALUE_TYPES):
            raise DamagedFileError(f"{self._cursor.place} has the unknown value type {type_id}")
        return _VALUE_TYPES[type_id]

    def _skip_values(self, kind: ValueType, count: int, depth: int) -> None:
        """`depth` is the number of arrays that these values are inside."""
        cursor = self._cursor
        if number := self._schema.numbers.get(kind):
            cursor.skip(count * number.length)
            return
        cursor.require_room(cursor.position + count)  # each takes a byte at least
        if kind == ValueType.STRING:
            self._skip_strings(count)
        else:
            self._skip_arrays(count, depth)

    def _skip_arrays(self, count: int, depth: int) -> None:
        cursor = self._cursor
        self._nested_arrays += count if depth else 0
        limits.require_within(
            self._nested_arrays, limits.NESTED_ARRAYS, "the number of nested arrays"
        )
        if count and depth >= limits.NESTING:
            raise limits.exceeded(depth + 1, limits.NESTING, f"the nesting of {cursor.place}")
        for _ in range(count):
            type_id, items = cursor.unpack(self._array_head)
            self._skip_values(self._value_type(type_id), items, depth + 1)

    def _skip_strings(self, count: int) -> None:
        """The hot loop of a vocabulary. It checks nothing until it runs off the loaded bytes."""
        self._strings += count
        limits.require_within(self._strings, limits.STRINGS, "the number of strings")
        cursor, length_at, length_size = self._cursor, self._length.unpack_from, self._length.size
        data, position = cursor.data, cursor.position
        for _ in range(count):
            try:
                position += length_size + length_at(data, position)[0]
            except (struct.error, OverflowError):
                cursor.load(position + length_size)
                position += length_size + length_at(data, position)[0]
        cursor.skip(position - cursor.position)


def _parse_layout(name: str, fields: tuple[int, ...]) -> tuple[Shape, TensorType, int]:
    """A tensor's shape, type and size in bytes, from the fields of `Schema.layout`."""
    _rank, *dimensions, type_id = fields
    shape, kind = tuple(dimensions[::-1]), type_with_id(type_id)
    limits.require_usable_shape(shape, name)
    row_length = shape[-1] if shape else 1
    if row_length % kind.block_values:
        raise DamagedFileError(
            f"tensor {name!r} of shape {shape} is {kind},"
            f" whose rows must be a multiple of {kind.block_values}"
        )
    return shape, kind, kind.bytes_for(shape)


def _read_loaded_tensors(cursor: Cursor, schema: Schema, most: int) -> list[StoredTensor]:
    """The hot loop of a model with many tensors. It stops where the loaded bytes do."""
    length, offset = as_struct(schema.length), as_struct(schema.offset)
    length_at, length_size = length.unpack_from, length.size
    offset_at, offset_size = offset.unpack_from, offset.size
    rank_at = as_struct(schema.rank).unpack_from
    layout_sizes = [as_struct(schema.layout, rank).size for rank in range(limits.RANK + 1)]
    # Models repeat a few layouts, so each is parsed once and then known by its bytes.
    layouts: dict[bytes, tuple[Shape, TensorType, int]] = {}
    data, start = bytes(cursor.data[cursor.position :]), 0
    file, big_endian, tensors = cursor.file, schema.big_endian, []
    try:
        for _ in range(most):
            (name_size,) = length_at(data, start)
            if name_size > limits.NAME_BYTES:
                raise limits.exceeded(name_size, limits.NAME_BYTES, "a tensor name's length")
            name_start = start + length_size
            name_end = name_start + name_size
            name = data[name_start:name_end].decode("utf-8", "surrogateescape")
            (rank,) = rank_at(data, name_end)
            if rank > limits.RANK:
                raise limits.exceeded(rank, limits.RANK, f"the rank of tensor {name!r}")
            layout_end = name_end + layout_sizes[rank]
            (data_offset,) = offset_at(data, layout_end)
            stored = data[name_end:layout_end]
            if (layout := layouts.get(stored)) is None:
                fields = as_struct(schema.layout, rank).unpack(stored)
                layout = layouts[stored] = _parse_layout(name, fields)
            shape, kind, size = layout
            tensors.append(StoredTensor(name, shape, kind, size, file, data_offset, big_endian))
            start = layout_end + offset_size
    except struct.error:
        pass
    cursor.position += start
    return tensors


def _read_tensors(cursor: Cursor, schema: Schema, count: int) -> list[StoredTensor]:
    """Offsets are as stored: from the start of the data, which is known only afterwards."""
    cursor.place = "the list of tensors"
    tensors = _read_loaded_tensors(cursor, schema, count)
    while len(tensors) < count:
        cursor.load(len(cursor.data) + 1)
        tensors += _read_loaded_tensors(cursor, schema, count - len(tensors))
    return tensors


def _size_unknown_types(tensors: list[StoredTensor], file_size: int) -> None:
    """Such a tensor is taken to reach the next one, padding included."""
    unknown = [tensor for tensor in tensors if not tensor.type.block_bytes and tensor.size]
    if unknown:
        starts = sorted(tensor.offset for tensor in tensors)
        for tensor in unknown:
            following = bisect_right(starts, tensor.offset)
            end = starts[following] if following < len(starts) else file_size
            tensor.nbytes = max(end - tensor.offset, 1)


def _entries(
    pairs: list[_Pair], data: bytearray, schema: Schema
) -> tuple[dict[str, Stored], list[str]]:
    """The values by their keys, and the faults among the keys."""
    view, entries, faults = memoryview(data).toreadonly(), dict[str, Stored](), []
    for key, kind, value in pairs:
        if key in entries:
            faults.append(f"key {key!r} appears more than once")
        if key.startswith(_DISGUISED_KEYS):
            faults.append(f"key {key!r} changes the layout for ggml, which stops at NUL")
        entries[key] = Stored(kind, view[value], schema)
    return entries, faults


def read_header(file: InputFile) -> Header:
    """Of `file`, only `size` and `read` are used, so a header can be read before it is written."""
    cursor = Cursor(file)
    start = cursor.take(LITTLE.preamble.sizeof())
    # Versions are small, so read in the wrong order their low half is zero.
    schema = LITTLE if LITTLE.preamble.parse(start).version & 0xFFFF else BIG
    preamble = schema.preamble.parse(start)
    if preamble.version not in READABLE_VERSIONS:
        raise DamagedFileError(f"GGUF version {preamble.version} is not supported, only 2 and 3")
    limits.require_within(preamble["keys"], limits.KEYS, "the number of keys")
    limits.require_within(preamble.tensors, limits.TENSORS, "the number of tensors")
    pairs = list(map(_PairReader(cursor, schema).read, range(preamble["keys"])))
    tensors = _read_tensors(cursor, schema, preamble.tensors)

    # Only now, since bytes that are viewed can no longer grow.
    entries, faults = _entries(pairs, cursor.data, schema)
    try:
        alignment = alignment_of(entries)
    except DataError as error:
        raise DamagedFileError(str(error)) from None
    data_start = aligned(cursor.position, alignment)
    for tensor in tensors:
        tensor.offset += data_start
    _size_unknown_types(tensors, file.size)
    faults += placement_faults(tensors, file.size)
    return Header(file, preamble.version, schema, entries, tensors, alignment, data_start, faults)
