"""Evens out a model's channels, as spec/balancing.md states, without changing what it computes.

A large channel is divided where it is made, and its column is multiplied in each matrix that reads
it. Factors are worked out when their tensors are read, so memory stays flat.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.scaling import scale_run
from q8codec.files.imatrix import Entry
from q8codec.files.source import Source, Tensors
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.types import F32
from q8codec.llama_cpp.channels import Place
from q8codec.transforms import derived

# No factor is under 1, so no activation grows, and what fitted an F16 cache still does. None is
# over this, since a row that shrinks much more leaves too few bits in its blocks' fp16 scales.
LARGEST_FACTOR = 8
EXPONENTS = [sixteenths / 16 for sixteenths in range(9)]  # whole powers of four square roots
_CACHED_FACTORS = 32  # the threads work on neighbouring pieces

_OfMatrix: TypeAlias = Callable[[int], tuple[Array, Array]]  # factors of its rows and its columns


def factors_for(importances: Array, exponent: float) -> Array:
    """(importance / median) ** exponent, within the limits.

    It is made of square roots and products, which every CPU rounds alike, as it does not `pow`.
    """
    measured = importances[importances > 0]
    middle = measured.size // 2
    median = np.partition(measured, middle)[middle] if measured.size else 1
    root = np.sqrt(np.sqrt(np.sqrt(np.sqrt(np.maximum(importances / median, 1)))))
    power = math.prod([root] * EXPONENTS.index(exponent), start=np.ones_like(root))
    return np.asarray(np.minimum(power, LARGEST_FACTOR), np.float32)


class BalancedTensor(StoredTensor):
    """`plain` in float32, with its rows and columns scaled. A vector counts as one row."""

    __slots__ = ("_height", "factors_of", "plain")

    def __init__(self, plain: StoredTensor, factors_of: _OfMatrix) -> None:
        self.plain, self.factors_of = plain, factors_of
        self._height, width = (1, *plain.shape)[-2:]

        def fill(rows: Array, first: int) -> None:
            piece = Piece(first * width, len(rows) * width)
            self.fill(rows, plain.read(piece), piece.first)

        made = derived.by_rows(plain, (plain.size // width, width), F32, fill)
        super().__init__(plain.name, plain.shape, F32, made.nbytes, made.store, 0)

    def fill(self, data: Array, stored: Array, first: int) -> None:
        """Make the bytes of whole rows, from those that `plain` has from position `first` on."""
        width, (run, form) = self.shape[-1], self.plain.encodable(stored, first)
        values, out = run.reshape(-1, width), data.view(np.float32).reshape(-1, width)
        done = 0
        while done < len(out):  # each matrix of a stack has its own factors
            matrix, top = divmod(first // width + done, self._height)
            count = min(len(out) - done, self._height - top)
            of_rows, of_columns = self.factors_of(matrix)
            rows = slice(done, done + count)
            scale_run(values[rows], form, of_rows[top:][:count], of_columns, out[rows])
            done += count


def plain_of(tensor: StoredTensor) -> StoredTensor:
    return tensor.plain if isinstance(tensor, BalancedTensor) else tensor


class Balance:
    """The factors of some places, each of which has a reader among the `entries`."""

    def __init__(self, places: Sequence[Place], entries: Mapping[str, Entry], exponent: float):
        self._entries, self._exponent = entries, exponent
        self._made = {name: place for place in places for name in place.makers}
        self._read = {name: place for place in places for name in place.readers}
        self._of_channels = functools.lru_cache(_CACHED_FACTORS)(self._channel_factors)
        self._of_matrix = functools.lru_cache(_CACHED_FACTORS)(self._matrix_factors)

    def _channel_factors(self, place: Place, expert: int) -> Array:
        """Of shape (groups, size). All readers have one input, so any one's entry will do."""
        sums = next(self._entries[name] for name in place.readers if name in self._entries).sums
        count = sums.size // place.experts
        rows = sums.items(sums.read(Piece(expert * count, count))).astype(np.float64)
        # Python's `sum` adds in order, where NumPy's is free to choose one that suits the CPU.
        heads = np.asarray(sum(rows.reshape(-1, place.groups, place.repeats, place.size)))
        return factors_for(np.asarray(sum(heads.swapaxes(0, 1))), self._exponent)

    def _of_columns(self, name: str, matrix: int) -> Array:
        place = self._read[name]
        factors = self._of_channels(place, matrix % place.experts)
        return factors.repeat(place.repeats, axis=0).reshape(-1)

    def _matrix_factors(
        self, name: str, shape: tuple[int, ...], matrix: int
    ) -> tuple[Array, Array]:
        of_rows, of_columns = (np.ones(size, np.float32) for size in (1, *shape)[-2:])
        if name in self._read:
            of_columns = self._of_columns(name, matrix)
        if name in self._made:
            factors = self._of_channels(self._made[name], matrix).reshape(-1)
            # A norm or a bias has a value for each channel, where a matrix has a row.
            (of_rows if len(shape) > 1 else of_columns)[-factors.size :] /= factors
        return of_rows, of_columns

    def applied_to(self, source: Source) -> Source:
        """The tensors of these places are scaled as they are read."""
        tensors = Tensors(source.tensors)
        for name in self._made | self._read:
            factors_of = functools.partial(self._of_matrix, name, tensors[name].shape)
            tensors[name] = BalancedTensor(tensors[name], factors_of)
        return source.changed(tensors=tensors)

    def importances(self, name: str, matrix: int, plain: Array) -> Array:
        """Of one of a tensor's matrices, as llama-imatrix would measure them after balancing."""
        return plain / np.square(self._of_columns(name, matrix)) if name in self._read else plain
