"""Reads the header of one GGUF file, trusting no length in it."""

import struct
from bisect import bisect_right
from typing import NamedTuple

from q8codec.codec.arrays import Shape
from q8codec.errors import DamagedFileError, DataError
from q8codec.files import limits
from q8codec.files.gguf.metadata import Stored, alignment_of
from q8codec.files.gguf.schema import (
    BIG,
    LITTLE,
    READABLE_VERSIONS,
    Schema,
    ValueType,
    aligned,
    text_of,
)
from q8codec.files.model import placement_faults
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import TensorType, type_with_id
from q8codec.storage.stores import InputFile

_READ_AHEAD = 1 << 19


class Header(NamedTuple):
    file: InputFile
    version: int
    schema: Schema
    entries: dict[str, Stored]
    tensors: list[StoredTensor]
    alignment: int
    data_start: int
    faults: list[str]


class _Walker:
    """A position in a header, whose bytes are read as they are needed."""

    def __init__(self, file: InputFile) -> None:
        self.file, self.data, self.position = file, bytearray(), 0
        self.schema = LITTLE
        self.place = "the preamble"
        self.strings = self.arrays = 0

    def require_room(self, end: int) -> None:
        if end > self.file.size:
            raise DamagedFileError(
                f"truncated: the file ends at byte {self.file.size:,}, in {self.place};"
                f" at least {end - self.file.size:,} bytes are missing"
            )
        if end > limits.GGUF_HEADER_BYTES:
            limits.require_within(
                end, limits.GGUF_HEADER_BYTES, f"the header's size at {self.place}"
            )

    def need(self, end: int) -> None:
        while (have := len(self.data)) < end:
            self.require_room(end)
            self.data += self.file.read(have, min(_READ_AHEAD, self.file.size - have)).data

    def skip(self, size: int) -> int:
        start = self.position
        self.position += size
        self.need(self.position)
        return start

    def number(self, field_format: str) -> int:
        start = self.skip(struct.calcsize(field_format))
        return int(struct.unpack_from(field_format, self.data, start)[0])

    def name(self) -> str:
        size = self.number(self.schema.length.fmtstr)
        if size > limits.NAME_BYTES:
            limits.require_within(size, limits.NAME_BYTES, f"the length of {self.place}")
        start = self.skip(size)
        return text_of(self.data[start : self.position])

    def value_type(self) -> ValueType:
        number = self.number(self.schema.type_id.fmtstr)
        if number >= len(ValueType):
            raise DamagedFileError(f"{self.place} has the unknown value type {number}")
        return ValueType(number)

    def skip_strings(self, count: int) -> None:
        length, size = (
            struct.Struct(self.schema.length.fmtstr).unpack_from,
            self.schema.length.length,
        )
        data, position, done = self.data, self.position, 0
        while done < count:
            try:
                for done in range(done, count):  # noqa: B007, B020
                    position += length(data, position)[0] + size
                break
            except (struct.error, OverflowError):
                self.need(position + size)
        self.skip(position - self.position)

    def skip_values(self, kind: ValueType, count: int, depth: int = 0) -> None:
        if kind in self.schema.numbers:
            self.skip(count * self.schema.numbers[kind].length)
            return
        self.require_room(self.position + count)  # each takes a byte at least
        if kind == ValueType.STRING:
            self.strings += count
            limits.require_within(self.strings, limits.STRINGS, "the number of strings")
            self.skip_strings(count)
            return
        self.arrays += count if depth else 0
        limits.require_within(self.arrays, limits.NESTED_ARRAYS, "the number of nested arrays")
        for _ in range(count):
            limits.require_within(depth + 1, limits.NESTING, f"the nesting of {self.place}")
            self.skip_values(self.value_type(), self.number(self.schema.length.fmtstr), depth + 1)

    def pairs(self, count: int) -> list[tuple[str, ValueType, slice]]:
        pairs = []
        for number in range(count):
            self.place = f"key number {number}"
            key = self.name()
            self.place = f"key {key!r}"
            kind, start = self.value_type(), self.position
            self.skip_values(kind, 1)
            pairs.append((key, kind, slice(start, self.position)))
        return pairs

    def _layout(self, name: str, rank: int, data: bytes) -> tuple[Shape, TensorType, int]:
        schema = self.schema
        shape = struct.unpack_from(schema.run_of(schema.dimension, rank), data)[::-1]
        kind = type_with_id(struct.unpack(schema.type_id.fmtstr, data[-schema.type_id.length :])[0])
        limits.require_usable_shape(shape, name)
        if (shape or (1,))[-1] % kind.block_values:
            raise DamagedFileError(
                f"tensor {name!r} of shape {shape} is {kind},"
                f" whose rows must be a multiple of {kind.block_values}"
            )
        return shape, kind, kind.bytes_for(shape)

    def records(self, count: int) -> list[StoredTensor]:
        """Offsets are as stored. This is the hot loop of a model with many tensors."""
        schema, file, tensors = self.schema, self.file, list[StoredTensor]()
        u32, u64 = (
            struct.Struct(field.fmtstr).unpack_from for field in (schema.rank, schema.offset)
        )
        wide, narrow, big_endian = schema.length.length, schema.rank.length, schema.big_endian
        # Models repeat a few layouts, so each is parsed once and then known by its bytes.
        layouts: dict[bytes, tuple[Shape, TensorType, int]] = {}
        layout_size, longest, add = 0, limits.NAME_BYTES, tensors.append
        self.place = "the list of tensors"
        while len(tensors) < count:
            data, start, needed = bytes(self.data[self.position :]), 0, 0
            try:
                for _ in range(count - len(tensors)):
                    needed = start + wide
                    (length,) = u64(data, start)
                    if length > longest:
                        limits.require_within(length, longest, "a tensor name's length")
                    name_end = needed + length
                    name = data[needed:name_end].decode("utf-8", "surrogateescape")
                    layout = layouts.get(data[name_end : name_end + layout_size])
                    if layout is None:  # a new one, or the rank is not the last tensor's
                        needed = name_end + narrow
                        (rank,) = u32(data, name_end)
                        if rank > limits.RANK:
                            limits.require_within(rank, limits.RANK, f"the rank of tensor {name!r}")
                        layout_size = narrow + rank * wide + narrow
                    needed = name_end + layout_size + wide
                    (offset,) = u64(data, needed - wide)
                    if layout is None:
                        stored = data[name_end : name_end + layout_size]
                        layout = layouts.get(stored) or self._layout(name, rank, stored[narrow:])
                        layouts[stored] = layout
                    shape, kind, size = layout
                    add(StoredTensor(name, shape, kind, size, file, offset, big_endian))
                    start = needed
            except struct.error:
                # Only a file's end makes `needed` final: more bytes may show another layout.
                have = len(self.data)
                self.need(have + 1 if have < file.size else self.position + needed)
            self.position += start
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


def read_header(file: InputFile) -> Header:
    walker = _Walker(file)
    walker.skip(LITTLE.preamble.sizeof())
    # Versions are small, so read in the wrong order their low half is zero.
    if not LITTLE.preamble.parse(walker.data[: walker.position]).version & 0xFFFF:
        walker.schema = BIG
    schema = walker.schema
    preamble = schema.preamble.parse(walker.data[: walker.position])
    if preamble.version not in READABLE_VERSIONS:
        raise DamagedFileError(f"GGUF version {preamble.version} is not supported, only 2 and 3")
    limits.require_within(preamble["keys"], limits.KEYS, "the number of keys")
    limits.require_within(preamble.tensors, limits.TENSORS, "the number of tensors")
    pairs = walker.pairs(preamble["keys"])
    tensors = walker.records(preamble.tensors)

    data, entries, faults = memoryview(walker.data).toreadonly(), dict[str, Stored](), []
    for key, kind, where in pairs:
        if key in entries:
            faults.append(f"key {key!r} appears more than once")
        entries[key] = Stored(kind, data[where], schema)
    try:
        alignment = alignment_of(entries)
    except DataError as error:
        raise DamagedFileError(str(error)) from None
    data_start = aligned(walker.position, alignment)
    for tensor in tensors:
        tensor.offset += data_start
    _size_unknown_types(tensors, file.size)
    faults += placement_faults(tensors, file.size)
    return Header(file, preamble.version, schema, entries, tensors, alignment, data_start, faults)
