"""For each pattern of codes, the rows of a codebook that may stand in for it."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from q8codec.formats.codebooks import codebook

# A row is held as one int32: its codes in the lowest 16 bits, its index above them, and the sign
# bit set if it stands in for a pattern that the codebook lacks.
INDEX_SHIFT = 16
INDEX_MASK = 0x7FF
COUNT_BITS = 10
OVERRUN = 8  # so many rows may be read past the end of a list
_STANDS_IN = -(2**31)


class Neighbours(NamedTuple):
    """A pattern's number has its codes as digits, with the first code lowest."""

    rows: NDArray[np.int32]  # the patterns' lists, one after another
    # For each pattern: where its list starts, and below that in COUNT_BITS its length. A list of
    # one row leaves nothing to choose, and has the length 0.
    lists: NDArray[np.int32]


class Book(NamedTuple):
    """A codebook as the searches see it: the codes number its levels from the lowest."""

    name: str
    width: int  # of a row
    base: int  # how many levels there are
    shells: int  # a pattern's neighbours are the rows at this many of the least distances

    @property
    def code_bits(self) -> int:
        return INDEX_SHIFT // self.width

    def codes(self) -> NDArray[np.intp]:
        levels = codebook(self.name)
        return np.searchsorted(np.flatnonzero(np.bincount(levels.ravel() + 1)), levels + 1)


def _squared_distances(codes: NDArray[np.intp], base: int) -> NDArray[np.uint8]:
    """From each pattern of as many codes as a row has, to each row."""
    total = np.zeros((1, len(codes)), np.uint8)
    for column in codes.T:
        squares = ((np.arange(base)[:, None] - column) ** 2).astype(np.uint8)
        total = (squares[:, None] + total).reshape(-1, len(codes))
    return total


def _within_shells(distances: NDArray[np.uint8], shells: int) -> NDArray[np.bool_]:
    """A pattern that is itself a row has no other neighbour."""
    least = reach = distances.min(axis=1, keepdims=True)
    for _ in range(shells - 1):
        beyond = reach + 1
        reach = beyond + (distances - beyond).min(axis=1, keepdims=True)  # the nearer ones wrap
    return distances <= reach * (least > 0)


@functools.cache
def neighbours_in(book: Book) -> Neighbours:
    """Each list runs from the nearest row, and at one distance from the lowest index."""
    codes, half = book.codes(), book.width // 2
    low, high = (_squared_distances(part, book.base) for part in (codes[:, :half], codes[:, half:]))
    places = (codes << np.arange(book.width) * book.code_bits).sum(axis=1)
    rows = (places | np.arange(len(codes)) << INDEX_SHIFT).astype(np.int32)
    found, counts = [], []
    for upper in high:  # a slice at a time, which stays in the cache
        distances = low + upper
        near = np.flatnonzero(_within_shells(distances, book.shells))
        pattern, distance = near // len(codes), distances.ravel()[near]
        order = np.argsort((pattern << 8 | distance).astype(np.uint16), kind="stable")
        row = rows[near - pattern * len(codes)]
        found.append(np.where(distance > 0, row | _STANDS_IN, row)[order])
        counts.append(np.bincount(pattern))
    count = np.concatenate(counts)
    lists = (count.cumsum() - count) << COUNT_BITS | count * (count > 1)
    return Neighbours(np.concatenate([*found, rows[:OVERRUN]]), lists.astype(np.int32))
