"""A stored tensor's values in memory: all of them, or those of some rows."""

import math
from typing import Any

import numpy as np

from q8codec.codec.arrays import BYTE, Array, output_form, public_dtype
from q8codec.errors import DataError, Q8Error, RowError, placed
from q8codec.files.tensor import PIECE_VALUES, Piece, StoredTensor, runs_of
from q8codec.files.walk import Job, Scratch, walk
from q8codec.formats.floats import FLOAT32, Float
from q8codec.storage.read_ahead import reading_ahead


def _keeps_dtype(tensor: StoredTensor) -> bool:
    dtype = tensor.type.dtype
    return dtype is not None and (not tensor.type.form or dtype.itemsize > FLOAT32.size)


def decoded_dtype(tensor: StoredTensor, form: Float = FLOAT32) -> np.dtype[Any]:
    if not tensor.type.format:
        tensor.items(np.empty(0, BYTE))  # refuses other types before their shape is trusted
    return np.dtype(tensor.type.dtype) if _keeps_dtype(tensor) else public_dtype(form)


def _fill(tensor: StoredTensor, out: Array, data: Array, form: Float, first: int) -> None:
    if _keeps_dtype(tensor):
        out[...] = tensor.items(data).reshape(out.shape)
    else:
        tensor.to_floats(data, out, form, first)


class _Decoding(Job[None]):
    cost = 2

    def __init__(self, tensor: StoredTensor, out: Array, form: Float) -> None:
        super().__init__(tensor)
        self._out, self._form = out.reshape(-1), form

    def work(self, piece: Piece, scratch: Scratch) -> None:
        out, data = self._out[piece.first :][: piece.size], self.tensor.read(piece, scratch.take)
        _fill(self.tensor, out, data, self._form, piece.first)


def values_of(tensor: StoredTensor, dtype: Any = np.float32, threads: int | None = None) -> Array:
    """Quantized, F32, F16 or BF16 values as `dtype`. Integers and F64 keep their own."""
    form = output_form(dtype)
    try:
        values = np.empty(tensor.shape, decoded_dtype(tensor, form))
        if threads is None and 0 < values.size <= PIECE_VALUES:
            _fill(tensor, values.reshape(-1), tensor.read(Piece(0, values.size)), form, 0)
        else:
            walk([_Decoding(tensor, values, form)], threads)
    except Q8Error as error:
        raise placed(error, tensor.place) from None
    # A file that was overwritten holds something else at the offsets of the old header.
    if file := tensor.store.file:
        file.require_unchanged()
    return values


def _would_reorder_axes(key: tuple[Any, ...]) -> bool:
    """NumPy moves a list's axis to the front if a slice parts it from an index that follows."""
    is_slice = [isinstance(part, slice) for part in key]
    return is_slice[0] and is_slice[-2] and not is_slice[-1] and any(map(np.ndim, key))


def _without_ellipsis(key: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    """The same index, with whole slices in place of its first `...`."""
    for place, part in enumerate(key):
        if part is Ellipsis:
            after = key[place + 1 :]
            whole = (slice(None),) * (rank - len(key) + 1) if after else ()
            return (*key[:place], *whole, *after)
    return key


def _stored_rows(tensor: StoredTensor, key: tuple[Any, ...]) -> Array:
    """The bytes of the rows at an index of the leading axes. Only these are fetched."""
    if not tensor.store.is_remote:
        return tensor.rows[(*key, slice(None))]
    *leading, length = tensor.shape
    numbers = np.arange(math.prod(leading)).reshape(*leading, 1)[(*key, slice(None))][..., 0]
    needed, done = np.unique(numbers), 0
    stored = np.empty((len(needed), tensor.type.bytes_in(length)), BYTE)
    runs = [Piece(row * length, count * length) for row, count in runs_of(needed)]
    for run in reading_ahead(runs, tensor.extents):
        rows = stored[done : done + run.size // max(length, 1)]
        tensor.store.read_into(rows.reshape(-1), tensor.offset + tensor.type.bytes_in(run.first))
        done += len(rows)
    return np.asarray(stored[needed.searchsorted(numbers)])


def _picked(tensor: StoredTensor, rows: Any) -> Array:
    rank = len(tensor.shape)
    key = _without_ellipsis(rows if isinstance(rows, tuple) else (rows,), rank)
    if any(part is Ellipsis or part is None for part in key):
        raise IndexError("None and a second `...` are not supported")
    if len(key) < rank:
        return _decoded_rows(tensor, _stored_rows(tensor, key))
    if len(key) > rank or np.ndim(key[-1]):
        raise IndexError("columns can be chosen only by one index or one slice")
    if _would_reorder_axes(key):
        raise IndexError("choose the rows first and the column afterwards")
    return _picked(tensor, key[:-1])[..., key[-1]]


def _decoded_rows(tensor: StoredTensor, data: Array) -> Array:
    try:
        values = np.empty((*data.shape[:-1], tensor.shape[-1]), decoded_dtype(tensor))
        _fill(tensor, values, np.ascontiguousarray(data), FLOAT32, 0)
    except DataError as error:
        raise placed(error, f"{tensor.place}, in the rows chosen") from None
    return values


def values_at(tensor: StoredTensor, rows: Any) -> Array:
    """Decode only these rows: an index, slice, list or array, or a tuple for leading axes."""
    try:
        if len(tensor.shape) < 2 or not tensor.type.block_bytes:
            return values_of(tensor)[rows]  # type: ignore[no-any-return]
        if type(rows) is int and not tensor.store.is_remote:  # a look-up, which must be quick
            return _decoded_rows(tensor, tensor.rows[rows])
        return _picked(tensor, rows)
    except Q8Error:
        raise
    except (IndexError, TypeError, ValueError, OverflowError) as error:
        raise RowError(
            f"{tensor.place} of shape {tensor.shape} has no such rows: {error}"
        ) from None
