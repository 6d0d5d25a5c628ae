"""Lays out a GGUF file, and refuses one that would not be read back as it was meant."""

import functools
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from q8codec.codec.arrays import Shape
from q8codec.errors import DataError, naming
from q8codec.files.gguf.header import read_header
from q8codec.files.gguf.metadata import Stored, alignment_of, build_string, stored
from q8codec.files.gguf.schema import BIG, LITTLE, VERSION, Schema, aligned, bytes_of, text_of
from q8codec.files.layout import Layout, Listed, require_readable
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import HELD_BY, TensorType


def gguf_type_for(tensor: StoredTensor) -> TensorType:
    """The tensor's own type or, if GGUF lacks that, one that holds its values exactly."""
    kind = HELD_BY.get(tensor.type, tensor.type)
    if kind.id is None:
        raise DataError(f"{tensor.place} is {kind}, and no GGUF type holds that exactly")
    return kind


def _name_bytes(name: object, what: str, schema: Schema) -> bytes:
    try:
        # Lone surrogates stand for bytes that are not UTF-8. Others would be read as another name.
        if isinstance(name, str) and (name.isascii() or text_of(bytes_of(name)) == name):
            return build_string(name, schema)
    except UnicodeError:
        pass
    raise DataError(f"{what} must be text that UTF-8 can hold, not {name!r:.80}")


@functools.lru_cache
def _layout_bytes(shape: Shape, type_id: int | None, schema: Schema) -> bytes:
    return bytes(schema.layout.build({"dimensions": shape[::-1], "type": type_id}))


def tensor_record(tensor: Listed, offset: int, schema: Schema) -> bytes:
    return (
        _name_bytes(tensor.name, "a tensor's name", schema)
        + _layout_bytes(tensor.shape, tensor.type.id, schema)
        + struct.pack(schema.offset.fmtstr, offset)
    )


def stored_entries(metadata: Mapping[str, Any], big_endian: bool) -> dict[str, Stored]:
    entries = {}
    for key, value in metadata.items():
        with naming(f"key {key!r}"):
            entries[key] = stored(value, BIG if big_endian else LITTLE)
    return entries


def gguf_layout(tensors: Sequence[Listed], metadata: Mapping[str, Any], big_endian: bool) -> Layout:
    schema, entries = BIG if big_endian else LITTLE, stored_entries(metadata, big_endian)
    counts = {"version": VERSION, "tensors": len(tensors), "keys": len(entries)}
    header, alignment = bytearray(schema.preamble.build(counts)), alignment_of(entries)
    for key, entry in entries.items():
        header += _name_bytes(key, "a key", schema) + schema.type_id.build(entry.type)
        header += entry.data
    offsets, end = [], 0
    for tensor in tensors:
        header += tensor_record(tensor, end, schema)
        offsets.append(end)
        end = aligned(end + tensor.nbytes, alignment)
    start = aligned(len(header), alignment)
    layout = Layout(header, [start + offset for offset in offsets], start + end, big_endian)
    require_readable(layout, read_header)
    return layout
