"""A tensor in a file: a name, a shape and a type over a range of bytes."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from q8codec.codec.arrays import BYTE, Array, Shape, output_form, public_dtype
from q8codec.codec.labels import byte_dtype
from q8codec.codec.runs import decode_run, recast_run, require_finite_blocks, require_finite_values
from q8codec.codec.threads import run_tasks, thread_count
from q8codec.errors import DataError, Q8Error, RowError, naming, placed
from q8codec.files.types import TensorType
from q8codec.formats.floats import FLOAT32, Float
from q8codec.formats.format import BlockFormat
from q8codec.storage.stores import Store

# Values read at a time: few enough to stay in the cache from the read to the write.
PIECE_VALUES = 1 << 19
_DECODE_COST = 2  # for thread_count


class Piece(NamedTuple):
    """Part of a tensor, small enough for a buffer: values, or bytes if the type is unknown."""

    first: int
    size: int


def swap_bytes(data: Array, kind: TensorType) -> None:
    """Change the byte order of whole blocks, in place."""
    if kind.format:
        kind.format.swap_bytes(data)
    elif kind.dtype is not None:
        data.view(kind.dtype if kind.dtype.kind == "c" else f"u{kind.block_bytes}").byteswap(True)
    else:
        raise DataError(f"cannot change the byte order of {kind}")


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


class StoredTensor:
    """The library's own view of a tensor. Callers get it wrapped in a `Tensor`."""

    __slots__ = ("big_endian", "name", "nbytes", "offset", "shape", "store", "type")

    def __init__(
        self,
        name: str,
        shape: Shape,
        type: TensorType,
        nbytes: int,
        store: Store,
        offset: int,
        big_endian: bool = False,
    ) -> None:
        self.name, self.shape, self.type = name, shape, type
        self.nbytes, self.store, self.offset, self.big_endian = nbytes, store, offset, big_endian

    @property
    def place(self) -> str:
        return f"tensor {self.name!r}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def form(self) -> Float | None:
        form = self.type.form
        return form._replace(swapped=True) if form and self.big_endian else form

    @property
    def _rows(self) -> Array:
        """The stored bytes, read-only and not copied: uint8 of shape (..., bytes in a row)."""
        data = self.store.view(self.offset, self.nbytes)
        if not self.type.block_bytes:
            return data
        return data.reshape(*self.shape[:-1], self.type.bytes_for(self.shape[-1:]))

    @property
    def raw(self) -> Array:
        """The stored bytes for a caller, with a dtype that says what they are."""
        return self._rows.view(byte_dtype(self.type, self.big_endian))

    def pieces(self) -> Iterator[Piece]:
        total = self.size if self.type.block_bytes else self.nbytes
        for first in range(0, total, PIECE_VALUES):
            yield Piece(first, min(PIECE_VALUES, total - first))

    def read(self, piece: Piece, buffer: Array | None = None) -> Array:
        """The piece's bytes as stored, in the start of `buffer` if there is one."""
        size = self.type.bytes_in(piece.size)
        data = np.empty(size, BYTE) if buffer is None else buffer[:size]
        self.store.read_into(data, self.offset + self.type.bytes_in(piece.first))
        return data

    def items(self, data: Array) -> Array:
        """Stored bytes as a run for the kernels: plain values, or blocks in their byte order."""
        if self.type.dtype is not None:
            return data.view(
                self.type.dtype.newbyteorder(">") if self.big_endian else self.type.dtype
            )
        format = self._format
        if self.big_endian:
            data = data.copy()
            format.swap_bytes(data)
        return data

    @property
    def _format(self) -> BlockFormat:
        if not self.type.format:
            raise DataError(f"cannot decode {self.type}; its bytes can only be copied")
        return self.type.format

    def encodable(self, data: Array, first: int = 0) -> tuple[Array, Float]:
        """Stored values in a format that the kernels load. Blocks are decoded to float32."""
        if format := self.type.format:
            values = np.empty(data.size // format.block_bytes * format.block_values, np.float32)
            self.to_floats(data, values, FLOAT32, first)
            return values, FLOAT32
        run, form = self.items(data), self.form
        return (run, form) if form else (run.astype(np.float32), FLOAT32)

    def require_finite(self, data: Array, first: int) -> None:
        """Refuse NaN and infinity, in floats and in every type of block that is decoded."""
        if self.form:
            require_finite_values(self.items(data), self.form, first, self.shape)
        elif format := self.type.format:
            require_finite_blocks(format, self.items(data), first // format.block_values)

    def to_floats(self, data: Array, out: Array, form: Float, first: int) -> None:
        if self.form:
            recast_run(self.items(data), self.form, out, form, first, self.shape)
        else:
            decode_run(self._format, self.items(data), out, form, first)

    def _fill(self, out: Array, data: Array, form: Float, first: int) -> None:
        if self._keeps_dtype:
            out[...] = self.items(data).reshape(out.shape)
        else:
            self.to_floats(data, out, form, first)

    @property
    def _keeps_dtype(self) -> bool:
        dtype = self.type.dtype
        return dtype is not None and (not self.type.form or dtype.itemsize > FLOAT32.size)

    def decoded_dtype(self, form: Float = FLOAT32) -> np.dtype[Any]:
        self.items(np.empty(0, BYTE))  # refuses other types before their shape is trusted
        return np.dtype(self.type.dtype) if self._keeps_dtype else public_dtype(form)

    def decode(self, dtype: Any = np.float32, *, threads: int | None = None) -> Array:
        """Quantized, F32, F16 or BF16 values as `dtype`. Integers and F64 keep their own."""
        form, workers = output_form(dtype), thread_count(threads, self.size * _DECODE_COST)
        with naming(self.place):
            values = np.empty(self.shape, self.decoded_dtype(form))
            flat = values.reshape(-1)

            def fill(piece: Piece) -> None:
                self._fill(flat[piece.first :][: piece.size], self.read(piece), form, piece.first)

            run_tasks(fill, self.pieces(), 1 if self.store.sequential else workers)
        return values

    def __getitem__(self, rows: Any) -> Array:
        """Decode only these rows: an index, slice, list or array, or a tuple for leading axes."""
        key = rows if isinstance(rows, tuple) else (rows,)
        try:
            if len(self.shape) < 2 or not self.type.block_bytes:
                return self.decode()[rows]  # type: ignore[no-any-return]
            key = _without_ellipsis(key, len(self.shape))
            if any(part is Ellipsis or part is None for part in key):
                raise IndexError("None and a second `...` are not supported")
            if len(key) >= len(self.shape):
                if len(key) > len(self.shape) or np.ndim(key[-1]):
                    raise IndexError("within rows, only one index or slice can choose")
                if _would_reorder_axes(key):
                    raise IndexError("choose the rows first and the column afterwards")
                return self[key[:-1]][..., key[-1]]
            data = np.ascontiguousarray(self._rows[(*key, slice(None))])
        except Q8Error:
            raise
        except (IndexError, TypeError, ValueError, OverflowError) as error:
            raise RowError(
                f"{self.place} of shape {self.shape} has no such rows: {error}"
            ) from None
        try:
            values = np.empty((*data.shape[:-1], self.shape[-1]), self.decoded_dtype())
            self._fill(values, data, FLOAT32, 0)
        except DataError as error:
            raise placed(error, f"{self.place}, in the rows chosen") from None
        return values
