"""One group's values in order, on which any number of grids can be measured quickly and exactly.

A larger value never gets a smaller code. So if a stretch of sorted values starts and ends on one
code, all of it has that code, and its mean and spread give its error with no look at each value.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.lab.grid import Grid, Q8Grid
from q8codec.lab.norms import norm
from q8codec.lab.quantizer import Collision, largest_first

_STRETCH_VALUES = 256
_STRETCHES_AT_ONCE = 512  # few enough to stay in the cache as float64


class GroupFigures(NamedTuple):
    rmse: float
    clamped: int
    collisions: list[Collision]  # one for each code in use


class SortedGroup:
    def __init__(self, values_in_order: Array) -> None:
        self.values = values_in_order
        self._in_stretches = self.values.size // _STRETCH_VALUES * _STRETCH_VALUES
        self._stretches = self.values[: self._in_stretches].reshape(-1, _STRETCH_VALUES)
        self._unit = float(abs(self.values[[0, -1]]).max()) or 1.0  # so that no square underflows
        count = len(self._stretches)
        self._means, self._squares, self._distinct = np.empty((3, count))
        for start in range(0, count, _STRETCHES_AT_ONCE):
            some = slice(start, start + _STRETCHES_AT_ONCE)
            x = self._stretches[some].astype(float)
            # Rounding must not carry a mean out of its stretch, and so to another code.
            self._means[some] = x.mean(axis=1).clip(x[:, 0], x[:, -1])
            x -= self._means[some, None]
            x /= self._unit
            self._squares[some] = np.einsum("ij,ij->i", x, x)
            is_new = self._is_new(start * _STRETCH_VALUES, x.size)
            self._distinct[some] = is_new.reshape(x.shape).sum(axis=1, dtype=np.uint16)

    def _is_new(self, start: int, size: int) -> Array:
        """Whether each of these values differs from the one before it."""
        flags = np.empty(size, bool)
        x = self.values[start : start + size]
        flags[0], flags[1:] = start == 0 or x[0] != self.values[start - 1], x[1:] != x[:-1]
        return flags

    def sample(self, size: int) -> Array:
        """Values evenly spaced in rank, from the least to the greatest."""
        ranks = np.linspace(0, self.values.size - 1, min(size, self.values.size))
        return np.asarray(self.values[ranks.round().astype(int)], float)

    def _single_values(self, is_mixed: Array) -> Iterator[Array]:
        """The positions of the values in mixed stretches, and of those after the last stretch."""
        starts = np.flatnonzero(is_mixed) * _STRETCH_VALUES
        for first in range(0, starts.size, _STRETCHES_AT_ONCE):
            some = starts[first : first + _STRETCHES_AT_ONCE]
            yield np.add.outer(some, np.arange(_STRETCH_VALUES)).ravel()
        yield np.arange(self._in_stretches, self.values.size)

    def measure(self, grid: Grid | Q8Grid) -> GroupFigures:
        least, greatest = grid.code_range
        counts, distinct = np.zeros((2, greatest - least + 1))
        norms, clamped = [], 0

        def add(x: Array, copies: int, new_values: Array) -> None:
            nonlocal clamped
            rounded = grid.quantize(x)
            slots = rounded.codes.astype(int) - least
            counts[:] += np.bincount(slots, minlength=counts.size) * copies
            distinct[:] += np.bincount(slots, new_values, counts.size)
            norms.append(norm(rounded.back - x) * math.sqrt(copies))
            clamped += int(np.count_nonzero(rounded.clamped)) * copies

        first, last = (grid.quantize(self._stretches[:, end].astype(float)) for end in (0, -1))
        is_mixed = (first.codes != last.codes) | (first.clamped != last.clamped)
        add(self._means[~is_mixed], _STRETCH_VALUES, self._distinct[~is_mixed])
        norms.append(self._unit * math.sqrt(self._squares[~is_mixed].sum()))
        for positions in self._single_values(is_mixed):
            x = self.values[positions]
            add(x.astype(float), 1, (x != self.values[positions - 1]) | (positions == 0))

        used = np.flatnonzero(counts)
        stops = counts[used].cumsum().astype(int)
        lows, highs = self.values[np.append(0, stops[:-1])], self.values[stops - 1]
        collisions = largest_first(used + least, distinct[used].astype(int), lows, highs)
        return GroupFigures(math.hypot(*norms) / math.sqrt(self.values.size), clamped, collisions)
