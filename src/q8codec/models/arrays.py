"""`write_gguf`: arrays, packed blocks and the tensors of open files, as one GGUF file."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from q8codec.codec.arrays import BYTE, as_array, as_bytes, decoded_shape
from q8codec.errors import DamagedFileError, DataError
from q8codec.files import limits
from q8codec.files.gguf.metadata import Stored, entries_of
from q8codec.files.gguf.writer import gguf_layout, gguf_type_for
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import Q8_0, type_of_dtype
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_DTYPE
from q8codec.models.plan import PlannedFile, PlannedTensor
from q8codec.models.streamer import write_files
from q8codec.storage.atomic import output_path
from q8codec.storage.stores import ArrayStore, PathLike

_PACKED = {BYTE, BLOCK_DTYPE}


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
    big_endian = any(isinstance(v, Stored) and v.schema.big_endian for v in entries.values())
    try:
        named = [_as_tensor(name, value) for name, value in _unique(tensors, "tensor").items()]
    except DamagedFileError as error:  # the reader's limits; here the arguments pass them
        raise DataError(str(error)) from None
    planned = [PlannedTensor(tensor.name, gguf_type_for(tensor), tensor) for tensor in named]
    file = PlannedFile(output_path(path), planned, gguf_layout(planned, entries, big_endian))
    write_files([file], list({t.store.file for t in named if t.store.file}), force=True)
