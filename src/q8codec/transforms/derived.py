"""Tensors that are made from other tensors as they are read, a piece at a time.

Each function gives a `StoredTensor` whose store does the work, so that streaming, verifying and
indexing treat it as they treat a tensor in a file. All take little-endian tensors of plain values.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from q8codec.codec.arrays import BYTE, Array, Shape
from q8codec.files.fortran import FortranStore
from q8codec.files.tensor import Piece, StoredTensor, runs_of
from q8codec.files.types import F32, TensorType
from q8codec.formats.floats import FLOAT32
from q8codec.storage.stores import ArrayStore, Extent, Store

Fill: TypeAlias = Callable[[Array, int], None]  # fills rows of bytes, given the first one's number
# The stored rows that some rows are made from, as runs: each a first row's number and a count.
_Origins: TypeAlias = Callable[[int, int], Iterable[tuple[int, int]]]


class _RowStore(Store):
    """Bytes that can only be made in whole rows."""

    def __init__(
        self,
        source: StoredTensor,
        row_length: int,
        row_bytes: int,
        fill: Fill,
        others: Sequence[StoredTensor],
        origins: _Origins | None,
    ) -> None:
        self.file, self.sequential = source.store.file, source.store.sequential
        self.is_remote = any(tensor.store.is_remote for tensor in (source, *others))
        self._row_length, self._row_bytes, self._fill = row_length, row_bytes, fill
        self._source, self._others, self._origins = source, others, origins

    def extents(self, offset: int, size: int) -> Iterator[Extent]:
        first, length = offset // self._row_bytes, self._row_length
        count = -(-(offset + size) // self._row_bytes) - first
        for row, rows in self._origins(first, count) if self._origins else [(first, count)]:
            yield from self._source.extents(Piece(row * length, rows * length))
        for tensor in self._others:
            yield from tensor.extents()

    def read_into(self, buffer: Array, offset: int) -> None:
        while buffer.size:
            row, skipped = divmod(offset, self._row_bytes)
            if skipped or buffer.size < self._row_bytes:
                whole = np.empty((1, self._row_bytes), BYTE)
                self._fill(whole, row)
                size = min(buffer.size, self._row_bytes - skipped)
                buffer[:size] = whole[0, skipped:][:size]
            else:
                size = buffer.size - buffer.size % self._row_bytes
                self._fill(buffer[:size].reshape(-1, self._row_bytes), row)
            buffer, offset = buffer[size:], offset + size


class _JoinedStore(Store):
    """The bytes of several tensors, end to end."""

    def __init__(self, parts: Sequence[StoredTensor]) -> None:
        self.file = parts[0].store.file
        self.sequential = any(part.store.sequential for part in parts)
        self.is_remote = any(part.store.is_remote for part in parts)
        self._parts, self._ends = parts, np.cumsum([part.nbytes for part in parts])

    def _stretches(self, offset: int, size: int) -> Iterator[tuple[Store, int, int]]:
        """Where these bytes are: in each part that has some, its store, an offset and a size."""
        while size > 0:
            number = int(self._ends.searchsorted(offset, side="right"))
            part, left = self._parts[number], int(self._ends[number]) - offset
            yield part.store, part.offset + part.nbytes - left, min(left, size)
            offset, size = offset + left, size - left

    def extents(self, offset: int, size: int) -> Iterator[Extent]:
        for store, start, length in self._stretches(offset, size):
            yield from store.extents(start, length)

    def read_into(self, buffer: Array, offset: int) -> None:
        for store, start, length in self._stretches(offset, buffer.size):
            store.read_into(buffer[:length], start)
            buffer = buffer[length:]


def _over(store: Store, name: str, shape: Shape, kind: TensorType) -> StoredTensor:
    return StoredTensor(name, shape, kind, kind.bytes_for(shape), store, 0)


def _row_length(shape: Shape) -> int:
    """A vector counts as a column, so that a bias is reordered as its matrix is."""
    return shape[-1] if len(shape) > 1 else 1


def by_rows(
    source: StoredTensor,
    shape: Shape,
    kind: TensorType,
    fill: Fill,
    *others: StoredTensor,
    origins: _Origins | None = None,
) -> StoredTensor:
    """A tensor whose rows `fill` makes from the same rows of `source`, or from their `origins`.

    `others` are any small tensors that it reads too, so that remote ones can be fetched early.
    """
    length = _row_length(shape)
    store = _RowStore(source, length, kind.bytes_in(length), fill, others, origins)
    return _over(store, source.name, shape, kind)


def read_rows(tensor: StoredTensor, first: int, count: int) -> Array:
    """The stored bytes of these rows, counted through all the leading axes."""
    length = _row_length(tensor.shape)
    return tensor.read(Piece(first * length, count * length)).reshape(count, -1)


def constant(name: str, values: Array) -> StoredTensor:
    return _over(ArrayStore(values.astype(np.float32)), name, values.shape, F32)


def reshaped(tensor: StoredTensor, shape: Shape) -> StoredTensor:
    return StoredTensor(tensor.name, shape, tensor.type, tensor.nbytes, tensor.store, tensor.offset)


def named(tensor: StoredTensor, name: str) -> StoredTensor:
    return StoredTensor(name, tensor.shape, tensor.type, tensor.nbytes, tensor.store, tensor.offset)


def row_range(matrix: StoredTensor, first: int, count: int) -> StoredTensor:
    shape, kind = (count, matrix.shape[-1]), matrix.type
    offset = matrix.offset + kind.bytes_in(first * shape[1])
    return StoredTensor(matrix.name, shape, kind, kind.bytes_for(shape), matrix.store, offset)


def item(stack: StoredTensor, number: int) -> StoredTensor:
    """One matrix of a stack."""
    return row_range(stack, number * stack.shape[1], stack.shape[1])


def transposed(matrix: StoredTensor) -> StoredTensor:
    shape = matrix.shape[::-1]
    store = FortranStore(matrix.store, matrix.offset, shape, matrix.type.block_bytes)
    return _over(store, matrix.name, shape, matrix.type)


def joined(parts: Sequence[StoredTensor], shape: Shape) -> StoredTensor:
    """The values of each part in turn. Parts of different types are all widened to F32."""
    if len({part.type for part in parts}) > 1:
        parts = [computed(part, lambda values: values) for part in parts]
    return _over(_JoinedStore(parts), parts[0].name, shape, parts[0].type)


def computed(tensor: StoredTensor, function: Callable[[Array], Array]) -> StoredTensor:
    """`function` of each value, in float32."""

    def fill(rows: Array, first: int) -> None:
        values = rows.view(np.float32)
        stored = read_rows(tensor, first, len(rows)).reshape(-1)
        tensor.to_floats(stored, values.reshape(-1), FLOAT32, first * values.shape[1])
        with np.errstate(all="ignore"):  # whoever reads an infinity reports it, with its place
            values[...] = function(values)

    return by_rows(tensor, tensor.shape, F32, fill)


def picked_rows(
    tensor: StoredTensor, origin: Callable[[Array], Array], shape: Shape | None = None
) -> StoredTensor:
    """Row i is row `origin(i)` of `tensor`. `origin` takes an array, and repeats no row."""

    def fill(rows: Array, first: int) -> None:
        wanted = origin(np.arange(first, first + len(rows)))
        in_order, stored, done = np.sort(wanted), np.empty_like(rows), 0
        # Neighbouring rows are read together, in whatever order they are wanted.
        for row, count in runs_of(in_order):
            start = tensor.offset + row * rows.shape[1]
            tensor.store.read_into(stored[done : done + count].reshape(-1), start)
            done += count
        # In its default mode, `take` would copy everything twice.
        stored.take(in_order.searchsorted(wanted), axis=0, out=rows, mode="clip")

    def origins(first: int, count: int) -> list[tuple[int, int]]:
        return runs_of(np.sort(origin(np.arange(first, first + count))))

    return by_rows(tensor, shape or tensor.shape, tensor.type, fill, origins=origins)


def picked_columns(matrix: StoredTensor, order: Array) -> StoredTensor:
    """The columns, cut into `len(order)` equal groups, with the groups in that order."""

    def fill(rows: Array, first: int) -> None:
        groups = len(rows), len(order), -1
        stored = read_rows(matrix, first, len(rows)).reshape(groups)
        stored.take(order, axis=1, out=rows.reshape(groups), mode="clip")

    return by_rows(matrix, matrix.shape, matrix.type, fill)
