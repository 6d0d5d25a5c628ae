"""`write_gguf`: arrays, packed blocks and the tensors of open files, as one GGUF file."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, overload

import numpy as np

from q8codec.codec.array_types import Values
from q8codec.codec.arrays import BYTE, Array, as_array, plain_bytes
from q8codec.codec.labels import BIG_ENDIAN, UNLABELLED, label_of
from q8codec.errors import DamagedFileError, DataError
from q8codec.files import limits
from q8codec.files.gguf.metadata import Stored, entries_of
from q8codec.files.gguf.schema import SPLIT_COUNT
from q8codec.files.gguf.writer import gguf_layout, gguf_type_for
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import type_named, type_of_dtype
from q8codec.formats.q8_0.layout import BLOCK_DTYPE
from q8codec.models.opened import Tensor
from q8codec.storage.shards import series_of
from q8codec.storage.stores import ArrayStore, PathLike
from q8codec.writing.destination import Destination
from q8codec.writing.plan import PlannedFile, PlannedTensor
from q8codec.writing.streamer import write_files

_Listed: TypeAlias = Iterable[Tensor | tuple[str, Values]]
_Pairs: TypeAlias = Mapping[str, object] | Iterable[tuple[str, object]]


def _from_bytes(name: str, array: Array) -> StoredTensor:
    label = label_of(array.dtype) or UNLABELLED
    kind, big_endian = type_named(label.removeprefix(BIG_ENDIAN)), label.startswith(BIG_ENDIAN)
    packed = plain_bytes(array)
    if not kind.block_bytes:
        raise DataError(
            f"tensor {name!r} is bytes of {kind}, with no shape: pass the Tensor itself"
        )
    blocks, extra = divmod(packed.shape[-1], kind.block_bytes)
    if extra:
        raise DataError(
            f"tensor {name!r} is taken for {kind}, but its rows of {packed.shape[-1]} bytes are"
            " not whole blocks. To store plain bytes, pass .view(np.int8)"
        )
    shape = (*packed.shape[:-1], blocks * kind.block_values)
    return StoredTensor(name, shape, kind, packed.size, ArrayStore(packed), 0, big_endian)


def _as_tensor(name: str, value: Any) -> StoredTensor:
    if isinstance(value, Tensor):
        return value._stored
    if isinstance(value, bytes):
        raise DataError(f"tensor {name!r} is bytes, with no shape: pass a uint8 array of its rows")
    array = value if type(value) is np.ndarray else as_array(value, f"tensor {name!r}")
    limits.require_usable_shape(array.shape, name)
    if array.dtype in (BYTE, BLOCK_DTYPE) or label_of(array.dtype):
        return _from_bytes(name, array)
    kind, swapped = type_of_dtype(array.dtype), not array.dtype.isnative
    return StoredTensor(name, array.shape, kind, array.nbytes, ArrayStore(array), 0, swapped)


def _unique(items: Any, what: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for item in items.items() if isinstance(items, Mapping) else items:
        if not isinstance(item, Tensor) and not (isinstance(item, tuple | list) and len(item) == 2):
            raise DataError(f"each {what} needs a name: pass a mapping, or (name, value) pairs")
        name, value = (item.name, item) if isinstance(item, Tensor) else item
        if name in found:
            raise DataError(f"{what} {name!r} appears more than once")
        found[name] = value
    return found


def _require_findable(path: Path, count: object) -> None:
    """Keys copied from one shard would make a whole model claim to be a part."""
    count = count.decode(most_items=0) if isinstance(count, Stored) else count
    series = series_of(path.name)
    if (
        isinstance(count, int | np.integer)
        and count > 1
        and not (series and series.length == count)
    ):
        raise DataError(
            f"{SPLIT_COUNT} says that {path.name} is one of {count} shards, but its name does not."
            " Leave out the keys that start with 'split.'"
        )


@overload
def write_gguf(path: PathLike, tensors: Mapping[str, Values], metadata: _Pairs = ()) -> None: ...
@overload
def write_gguf(path: PathLike, tensors: _Listed, metadata: _Pairs = ()) -> None: ...
def write_gguf(
    path: PathLike,
    tensors: Mapping[str, Values] | _Listed,
    metadata: _Pairs = (),
) -> None:
    """Write a GGUF file, atomically and in constant memory. An existing file is replaced.

    Args:
        path: The file to write.
        tensors: Names and tensors. A tensor is an array of values, a `Tensor`, or bytes from
            `encode`, `blocks` or `raw`, which keep their type. Plain uint8 is Q8_0.
        metadata: Keys and values. A value from an open model keeps its GGUF type, and a NumPy
            value has that of its dtype. The file is little-endian, unless this is the metadata
            of a big-endian file.

    Raises:
        DataError: GGUF cannot hold a name, a value or a tensor, or `open_gguf` could not read the
            result.
        FileError: The file cannot be written, or is one that a tensor comes from.

    Example:
        >>> weight = q8codec.encode(np.ones((4, 32)))
        >>> q8codec.write_gguf("one.gguf", {"fc.weight": weight}, {"general.name": "one"})
        >>> with q8codec.open_gguf("one.gguf") as model:
        ...     model.tensors["fc.weight"]
        Tensor('fc.weight', shape=(4, 32), type=Q8_0)
    """
    entries = entries_of(metadata) if isinstance(metadata, Mapping) else _unique(metadata, "key")
    big_endian = any(isinstance(v, Stored) and v.schema.big_endian for v in entries.values())
    try:
        named = {name: _as_tensor(name, x) for name, x in _unique(tensors, "tensor").items()}
    except DamagedFileError as error:  # the reader's limits; here the arguments pass them
        raise DataError(str(error)) from None
    planned = [PlannedTensor(name, gguf_type_for(tensor), tensor) for name, tensor in named.items()]
    destination = Destination(path, force=True)
    file = PlannedFile(destination.path, planned, gguf_layout(planned, entries, big_endian))
    _require_findable(file.path, entries.get(SPLIT_COUNT))
    write_files([[file]], {t.store.file for t in named.values() if t.store.file}, destination)
