"""A tensor in a file: a name, a shape and a type over a range of bytes."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from q8codec.codec.arrays import BYTE, Array, Shape
from q8codec.codec.comparing import FloatRun
from q8codec.codec.labels import byte_dtype
from q8codec.codec.runs import decode_run, recast_run, require_finite_blocks, require_finite_values
from q8codec.errors import DataError
from q8codec.files.types import TensorType
from q8codec.formats.floats import FLOAT32, Float
from q8codec.formats.format import BlockFormat
from q8codec.storage.stores import Extent, Store

# Values read at a time: few enough to stay in the cache from the read to the write.
PIECE_VALUES = 1 << 19

Take: TypeAlias = Callable[[int], Array]  # gives this many bytes to fill


def new_bytes(size: int) -> Array:
    return np.empty(size, BYTE)


class Piece(NamedTuple):
    """Part of a tensor, small enough for a buffer: values, or bytes if the type is unknown."""

    first: int
    size: int


def runs_of(numbers: Array) -> list[tuple[int, int]]:
    """Rising numbers as runs of neighbours: the first of each, and how many it has."""
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    return [(int(run[0]), len(run)) for run in runs if len(run)]


def swap_bytes(data: Array, kind: TensorType) -> None:
    """Change the byte order of whole blocks, in place."""
    if kind.format:
        kind.format.swap_bytes(data)
    elif kind.dtype is not None:
        data.view(kind.dtype if kind.dtype.kind == "c" else f"u{kind.block_bytes}").byteswap(True)
    else:
        raise DataError(f"cannot change the byte order of {kind}")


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
    def rows(self) -> Array:
        """The stored bytes, read-only and not copied: uint8 of shape (..., bytes in a row)."""
        data = self.store.view(self.offset, self.nbytes)
        if not self.type.block_bytes:
            return data
        return data.reshape(*self.shape[:-1], self.type.bytes_for(self.shape[-1:]))

    @property
    def raw(self) -> Array:
        """The stored bytes for a caller, with a dtype that says what they are."""
        return self.rows.view(byte_dtype(self.type, self.big_endian))

    @property
    def items_in_all(self) -> int:
        """Its values or, in a type of unknown size, its bytes."""
        return math.prod(self.shape) if self.type.block_bytes else self.nbytes

    def pieces(self, unit: int = 1) -> Iterable[Piece]:
        """Each is a multiple of `unit`, and of any type's block."""
        total, step = self.items_in_all, PIECE_VALUES // unit * unit or unit
        if 0 < total <= step:  # a model may have 100,000 such tensors
            return (Piece(0, total),)
        return (Piece(first, min(step, total - first)) for first in range(0, total, step))

    def read(self, piece: Piece, take: Take = new_bytes) -> Array:
        """The piece's bytes as stored."""
        data = take(self.type.bytes_in(piece.size))
        self.store.read_into(data, self.offset + self.type.bytes_in(piece.first))
        return data

    def extents(self, piece: Piece | None = None) -> Iterable[Extent]:
        """What reading the piece would fetch; by default, reading the whole tensor."""
        first = self.type.bytes_in(piece.first) if piece else 0
        size = min(self.type.bytes_in(piece.size), self.nbytes - first) if piece else self.nbytes
        return self.store.extents(self.offset + first, size) if size > 0 else ()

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

    def encodable(self, data: Array, first: int = 0, take: Take = new_bytes) -> FloatRun:
        """Stored values in a format that the kernels load. Blocks are decoded to float32."""
        if format := self.type.format:
            size = data.size // format.block_bytes * format.block_values
            values = take(size * FLOAT32.size).view(np.float32)
            self.to_floats(data, values, FLOAT32, first)
            return FloatRun(values, FLOAT32)
        run, form = self.items(data), self.form
        return FloatRun(run, form) if form else FloatRun(run.astype(np.float32), FLOAT32)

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
