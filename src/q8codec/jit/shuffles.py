"""Shuffles that move lanes between several vectors."""

from collections.abc import Callable, Sequence

from q8codec.jit.vector import Vec


def concatenated(*vectors: Vec) -> Vec:
    if len(vectors) == 1:
        return vectors[0]
    middle = len(vectors) // 2
    a, b = concatenated(*vectors[:middle]), concatenated(*vectors[middle:])
    size = max(a.lanes, b.lanes)  # a shuffle needs two vectors of one size
    wide_a, wide_b = (v.shuffle(lane % v.lanes for lane in range(size)) for v in (a, b))
    return wide_a.shuffle([*range(a.lanes), *range(size, size + b.lanes)], wide_b)


def interleaved(a: Vec, b: Vec, span: int) -> Vec:
    """`span` lanes of a, then `span` lanes of b, and so on."""
    starts = (first + side for first in range(0, a.lanes, span) for side in (0, a.lanes))
    return a.shuffle((start + lane for start in starts for lane in range(span)), b)


def _exchange(a: Vec, b: Vec, width: int) -> tuple[Vec, Vec]:
    """One step of a transposition: swap a's odd runs of `width` lanes with b's even ones."""
    lanes = range(a.lanes)
    first = [lane - width + a.lanes if lane & width else lane for lane in lanes]
    second = [lane + a.lanes if lane & width else lane + width for lane in lanes]
    return a.shuffle(first, b), a.shuffle(second, b)


def maximum_of_each(
    row: Callable[[int], Vec],
    count: int,
    first: int = 0,
    step: int = 1,
    pick: Callable[[Vec, Vec], Vec] = Vec.maximum,
) -> Vec:
    """Lane i is the maximum of `row(i)`, for `count` rows of `count` lanes.

    One tree of shuffles serves all the rows. It is walked depth first, to spare registers.
    `pick` gives the greater of two, in whatever order is meant.
    """
    if step == count:
        return row(first)
    a, b = (maximum_of_each(row, count, start, 2 * step, pick) for start in (first, first + step))
    return pick(*_exchange(a, b, step))


def transposed(square: Sequence[Vec]) -> list[Vec]:
    rows = list(square)
    width = len(rows) // 2
    while width:
        for i in range(len(rows)):
            if not i & width:
                rows[i], rows[i + width] = _exchange(rows[i], rows[i + width], width)
        width //= 2
    return rows
