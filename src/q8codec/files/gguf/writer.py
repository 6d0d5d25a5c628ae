"""Lays out GGUF files, and `write_gguf`."""

import functools
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from q8codec.codec.arrays import BYTE, Shape, as_array, as_bytes, decoded_shape
from q8codec.errors import DamagedFileError, DataError, naming
from q8codec.files import limits
from q8codec.files.gguf.metadata import Stored, alignment_of, build_string, entries_of, stored
from q8codec.files.gguf.schema import BIG, LITTLE, VERSION, Schema, aligned
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import HELD_BY, Q8_0, TensorType, type_of_dtype
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_DTYPE
from q8codec.models.streamer import Conversion, Layout, write_files
from q8codec.storage.atomic import output_path
from q8codec.storage.stores import ArrayStore, PathLike

_PACKED = {BYTE, BLOCK_DTYPE}


def gguf_type_for(tensor: StoredTensor) -> TensorType:
    """The tensor's own type or, if GGUF lacks that, one that holds its values exactly."""
    kind = HELD_BY.get(tensor.type, tensor.type)
    if kind.id is None:
        raise DataError(f"{tensor.place} is {kind}, and no GGUF type holds that exactly")
    return kind


def _name_bytes(name: object, what: str, schema: Schema) -> bytes:
    try:
        if isinstance(name, str):
            data = build_string(name, schema)
            if len(data) <= schema.length.length + limits.NAME_BYTES:
                return data
    except UnicodeError:
        pass
    raise DataError(f"{what} must be text of at most {limits.NAME_BYTES:,} bytes, not {name!r:.80}")


def gguf_layout(
    path: Path, conversions: Sequence[Conversion], metadata: Mapping[str, Any], big_endian: bool
) -> Layout:
    schema = BIG if big_endian else LITTLE
    counts = {"version": VERSION, "tensors": len(conversions), "keys": len(metadata)}
    limits.require_within(len(conversions), limits.TENSORS, "the number of tensors")
    limits.require_within(len(metadata), limits.KEYS, "the number of keys")
    header, entries = bytearray(schema.preamble.build(counts)), {}
    for key, value in metadata.items():
        with naming(f"key {key!r}"):
            entries[key] = entry = stored(value, schema)
        header += _name_bytes(key, "a key", schema) + schema.type_id.build(entry.type)
        header += entry.data
    alignment = alignment_of(entries)

    @functools.cache
    def layout_bytes(shape: Shape, kind: TensorType) -> bytes:
        return bytes(schema.layout.build({"dimensions": shape[::-1], "type": kind.id}))

    offsets, end = [], 0
    for conversion in conversions:
        header += _name_bytes(conversion.tensor.name, "a tensor's name", schema)
        header += layout_bytes(conversion.tensor.shape, conversion.type)
        header += struct.pack(schema.offset.fmtstr, end)
        offsets.append(end)
        end = aligned(end + conversion.nbytes, alignment)
    limits.require_within(len(header), limits.GGUF_HEADER_BYTES, "the header's size")
    start = aligned(len(header), alignment)
    placed = [
        (conversion, start + offset)
        for conversion, offset in zip(conversions, offsets, strict=True)
    ]
    return Layout(path, header, placed, start + end, schema.big_endian)


def _as_tensor(name: str, value: Any) -> StoredTensor:
    if isinstance(value, StoredTensor):
        fields = value.shape, value.type, value.nbytes, value.store, value.offset, value.big_endian
        return StoredTensor(name, *fields)
    if isinstance(value, bytes):
        raise DataError(f"tensor {name!r} is bytes, with no shape: pass a uint8 array of its rows")
    array = value if type(value) is np.ndarray else as_array(value, f"tensor {name!r}")
    limits.require_usable_shape(array.shape, name)
    if array.dtype in _PACKED:
        packed = as_bytes(array)
        if packed.shape[-1] % BLOCK_BYTES:
            raise DataError(
                f"tensor {name!r} is uint8, which stands for Q8_0 blocks, but its rows of"
                f" {packed.shape[-1]} bytes are not whole blocks; store other bytes as int8"
            )
        return StoredTensor(
            name, decoded_shape(packed.shape), Q8_0, packed.size, ArrayStore(packed), 0
        )
    kind, swapped = type_of_dtype(array.dtype), not array.dtype.isnative
    return StoredTensor(name, array.shape, kind, array.nbytes, ArrayStore(array), 0, swapped)


def _unique(items: Any, what: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for item in items.items() if isinstance(items, Mapping) else items:
        if not isinstance(item, StoredTensor) and not (
            isinstance(item, tuple | list) and len(item) == 2
        ):
            raise DataError(f"each {what} needs a name: pass a mapping, or (name, value) pairs")
        name, value = (item.name, item) if isinstance(item, StoredTensor) else item
        if name in found:
            raise DataError(f"{what} {name!r} appears more than once")
        found[name] = value
    return found


def write_gguf(
    path: PathLike,
    tensors: Mapping[str, Any] | Iterable[StoredTensor | tuple[str, Any]],
    metadata: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
) -> None:
    """Write a GGUF file, atomically and in constant memory. An existing file is replaced.

    A tensor is an array, Q8_0 bytes from `encode` or `blocks`, or a tensor of an open file.
    The file is little-endian, unless `metadata` is that of a big-endian file.
    """
    entries = entries_of(metadata) if isinstance(metadata, Mapping) else _unique(metadata, "key")
    big_endian = any(isinstance(v, Stored) and v.schema is BIG for v in entries.values())
    try:
        named = [_as_tensor(name, value) for name, value in _unique(tensors, "tensor").items()]
        conversions = [Conversion(tensor, gguf_type_for(tensor)) for tensor in named]
        layout = gguf_layout(output_path(path), conversions, entries, big_endian)
    except DamagedFileError as error:  # the reader's limits; here the arguments pass them
        raise DataError(str(error)) from None
    write_files([layout], [t.store.file for t in named if t.store.file], force=True)
