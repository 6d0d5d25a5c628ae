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
LANES = 8  # of the searches in a list, which may read so many rows past its end
_STANDS_IN = -(2**31)


class Neighbours(NamedTuple):
    """A full list's number has its pattern's codes as digits, with the first code lowest.

    Any short lists follow the full ones, in the same order.
    """

    rows: NDArray[np.int32]  # the patterns' lists, one after another
    # For each list: where it starts, and in the lowest COUNT_BITS how many rows it has. A list of
    # one row leaves nothing to choose, and has the count 0.
    spans: NDArray[np.int32]


class Book(NamedTuple):
    """A codebook as the searches see it: the codes number its levels from the lowest."""

    name: str
    width: int  # of a row
    base: int  # how many levels there are
    shells: int  # a pattern's neighbours are the rows at this many of the least distances

    @property
    def has_short_lists(self) -> bool:
        """Only a row of a nearer shell can be in another's way."""
        return self.shells > 1

    @property
    def patterns(self) -> int:
        return int(self.base**self.width)

    @property
    def code_bits(self) -> int:
        return INDEX_SHIFT // self.width

    @property
    def code_mask(self) -> int:
        return (1 << self.code_bits) - 1

    def codes(self) -> NDArray[np.intp]:
        levels = codebook(self.name)
        return np.unique(levels, return_inverse=True)[1].reshape(levels.shape)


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
    return np.asarray(distances <= reach * (least > 0))


def _full_lists(book: Book) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Pairs of a pattern and a row's index: the nearest row first, and then the lowest index."""
    codes, half = book.codes(), book.width // 2
    low, high = (_squared_distances(part, book.base) for part in (codes[:, :half], codes[:, half:]))
    found = []
    for number, upper in enumerate(high):  # a slice at a time, which stays in the cache
        distances = low + upper
        near = np.flatnonzero(_within_shells(distances, book.shells))
        keys = (near // len(codes) << 8 | distances.ravel()[near]).astype(np.uint16)
        found.append(near[np.argsort(keys, kind="stable")] + number * distances.size)
    return np.divmod(np.concatenate(found), len(codes))


def _steps(book: Book, codes: NDArray[np.intp]) -> NDArray[np.int32]:
    """For each code, a bit for each step up from 0. Two such differ in the steps between them."""
    bits = ((1 << codes) - 1) << np.arange(book.width) * (book.base - 1)
    return np.asarray(bits.sum(axis=1), np.int32)


def _unblocked(book: Book, pattern: NDArray[np.intp], index: NDArray[np.intp]) -> NDArray[np.intp]:
    """The pairs in which no other row lies on the way from the pattern to the row.

    If each of the pattern's codes is the nearest to its value, such another row has no greater
    error. It also comes earlier in the list, so the row behind it is never chosen.
    """
    digits = np.arange(book.patterns)[:, None] // book.base ** np.arange(book.width) % book.base
    way = _steps(book, digits)[pattern] ^ _steps(book, book.codes())[index]
    left, kept = np.arange(len(way)), np.zeros(len(way), bool)
    while left.size:  # keep the first that is left of each list, and drop it and all behind it
        firsts = np.flatnonzero(np.diff(pattern[left], prepend=-1))
        kept[left[firsts]] = True
        blocker = way[left[firsts]].repeat(np.diff(firsts, append=left.size))
        left = left[blocker & ~way[left] != 0]
    return np.flatnonzero(kept)


@functools.cache
def neighbours_in(book: Book) -> Neighbours:
    codes, (pattern, index) = book.codes(), _full_lists(book)
    places = np.arange(book.width)
    rows = codes @ (1 << places * book.code_bits) | np.arange(len(codes)) << INDEX_SHIFT
    is_own = (codes @ book.base**places)[index] == pattern
    listed, count = np.where(is_own, rows[index], rows[index] | _STANDS_IN), np.bincount(pattern)
    if book.has_short_lists:
        short = _unblocked(book, pattern, index)
        listed, count = (
            np.append(listed, listed[short]),
            np.append(count, np.bincount(pattern[short])),
        )
    spans = (count.cumsum() - count) << COUNT_BITS | count * (count > 1)
    return Neighbours(np.append(listed, rows[:LANES]).astype(np.int32), spans.astype(np.int32))
