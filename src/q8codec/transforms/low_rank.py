"""Tensors with an adapter's changes, which are made as they are read, a piece at a time."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from q8codec.codec.arrays import Array, Shape
from q8codec.codec.low_rank import add_low_rank, as_panels, squared_norms
from q8codec.errors import naming
from q8codec.files.tensor import PIECE_VALUES, StoredTensor
from q8codec.files.types import F32
from q8codec.files.walk import pieces_ahead
from q8codec.formats.floats import FLOAT32
from q8codec.transforms import derived

_ARRAYS_HELD = 6  # threads share a tensor's pieces, so they are at two or three tensors at a time


class Update(NamedTuple):
    """(left @ right) * scale. For a stack of experts, both factors are stacks too."""

    left: StoredTensor
    right: StoredTensor
    scale: float

    @property
    def shape(self) -> Shape:
        return (*self.left.shape[:-1], self.right.shape[-1])

    @property
    def rank(self) -> int:
        return self.left.shape[-1]

    def of_expert(self, number: int) -> "Update":
        return Update(derived.item(self.left, number), derived.item(self.right, number), self.scale)


def finite_rows(tensor: StoredTensor, first: int = 0, count: int | None = None) -> Array:
    """Rows of a small tensor as float32; by default, all. A NaN is blamed on this tensor."""
    count = tensor.shape[0] if count is None else count
    stored = derived.read_rows(tensor, first, count).reshape(-1)
    values = np.empty((count, *tensor.shape[1:]), np.float32)
    position = first * (values.size // count)
    with naming(tensor.place):
        tensor.require_finite(stored, position)
        tensor.to_floats(stored, values.reshape(-1), FLOAT32, position)
    return values


class Factors:
    """Holds the few factors that are in use, since every piece of a matrix needs a whole one."""

    def __init__(self) -> None:
        self._held: Callable[[Callable[[], Array]], Array]
        self._held = functools.lru_cache(_ARRAYS_HELD)(operator.call)

    def rearranged(
        self, tensor: StoredTensor, shape: Shape, rearrange: Callable[[Array], Array]
    ) -> StoredTensor:
        def make() -> Array:
            return np.ascontiguousarray(rearrange(finite_rows(tensor))).reshape(-1, shape[-1])

        def fill(rows: Array, first: int) -> None:
            rows.view(np.float32)[...] = self._held(make)[first : first + len(rows)]

        return derived.by_rows(tensor, shape, F32, fill, tensor)

    def transposed(self, update: Update) -> Update:
        def turned(factor: StoredTensor) -> StoredTensor:
            *stack, rows, columns = factor.shape
            flat = derived.reshaped(factor, (factor.size // columns, columns))
            shape = (*stack, columns, rows)
            return self.rearranged(flat, shape, lambda x: x.reshape(factor.shape).swapaxes(-1, -2))

        return Update(turned(update.right), turned(update.left), update.scale)

    def added(self, base: StoredTensor, update: Update) -> StoredTensor:
        """base + update, which have the same shape."""
        if len(base.shape) > 2:
            experts = range(base.shape[0])
            parts = [self.added(derived.item(base, n), update.of_expert(n)) for n in experts]
            return derived.joined(parts, base.shape)

        def panels() -> Array:
            return as_panels(finite_rows(update.right))

        def fill(rows: Array, first: int) -> None:
            old = base.encodable(derived.read_rows(base, first, len(rows)).reshape(-1))
            left = finite_rows(update.left, first, len(rows))
            add_low_rank(old, left, self._held(panels), update.scale, rows.view(np.float32))

        return derived.by_rows(base, base.shape, F32, fill, update.left, update.right)


def _factors_for(norms: Array, squares: Array) -> Array:
    with np.errstate(all="ignore"):  # whoever reads an infinity reports it, with its place
        return np.asarray(norms / np.sqrt(squares).astype(np.float32))


def with_row_norms(matrix: StoredTensor, norms: StoredTensor) -> StoredTensor:
    """A float32 matrix, with each row scaled to the norm that is given for it."""

    def fill(rows: Array, first: int) -> None:
        matrix.store.read_into(rows.reshape(-1), matrix.offset + first * rows.shape[1])
        values, wanted = rows.view(np.float32), finite_rows(norms, first, len(rows))
        with np.errstate(all="ignore"):
            values *= _factors_for(wanted, squared_norms(values))[:, None]

    return derived.by_rows(matrix, matrix.shape, F32, fill, norms)


def with_column_norms(matrix: StoredTensor, norms: StoredTensor) -> StoredTensor:
    """The same for each column, which takes a pass over the matrix before its first row."""
    height, width = matrix.shape
    step = max(PIECE_VALUES // width, 1)

    @functools.cache
    def factors() -> Array:
        squares = np.zeros(width)
        for first in range(0, height, step):
            rows = derived.read_rows(matrix, first, min(step, height - first))
            squares += squared_norms(rows.view(np.float32).T)
        return _factors_for(finite_rows(norms), squares)

    return derived.computed(matrix, lambda values: values * factors())


def plus_vector(vector: StoredTensor, other: StoredTensor, scale: float) -> StoredTensor:
    def fill(rows: Array, first: int) -> None:
        old, more = (finite_rows(tensor, first, len(rows)) for tensor in (vector, other))
        with np.errstate(all="ignore"):
            rows.view(np.float32)[:, 0] = old + more * np.float32(scale)

    return derived.by_rows(vector, vector.shape, F32, fill, other)


def with_rows(matrix: StoredTensor, numbers: list[int], rows: StoredTensor) -> StoredTensor:
    """Row `numbers[i]` is row i of `rows`. Those past the matrix's end must leave no gap."""
    height, width = matrix.shape
    origins = np.arange(max(height, max(numbers) + 1))
    origins[numbers] = height + np.arange(len(numbers))
    both = derived.joined([matrix, rows], (height + len(numbers), width))
    return derived.picked_rows(both, origins.__getitem__, (len(origins), width))


def have_same_values(first: StoredTensor, second: StoredTensor) -> bool:
    """Whatever their types. It stops at the first piece that differs."""
    a, b = (derived.computed(tensor, lambda values: values) for tensor in (first, second))
    pieces = pieces_ahead(a, b)
    return a.shape == b.shape and all(np.array_equal(a.read(p), b.read(p)) for p in pieces)
