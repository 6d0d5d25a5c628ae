"""The search of the IQ1 types: a group's scale, and rows of -1, 0 and 1 shifted by an eighth.

The values are sorted, and every way to split them into those three levels is tried.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from q8codec.formats.encoders.centred import Sums
from q8codec.formats.encoders.nearest_rows import Wanted, code_of, nearest_row, stands_in
from q8codec.formats.encoders.neighbours import Book
from q8codec.formats.encoders.rounding import peak, zero_where
from q8codec.jit.program import Variable
from q8codec.jit.strands import Strands
from q8codec.jit.vector import F32, I32, I64, Vec

BOOK = Book("iq1_s", width=8, base=3, shells=3)
_SHIFT = 0.125
_UP, _DOWN = ([level + shift for level in (-1, 0, 1)] for shift in (_SHIFT, -_SHIFT))
_NONE = -1


class Sorted(NamedTuple):
    """A group from its least value up, with equal values in the order that they had."""

    x: Strands
    weights: Strands
    places: Strands  # where each value was


class BestSplit:
    """The best split so far: where the levels 0 and 1 start, and which rows are shifted down."""

    def __init__(self, x: Strands) -> None:
        self.scale, self._merit = x.variable(), x.variable(-float(np.finfo(np.float32).max))
        self.choice = x.program.variable(x.program.constant(I32, _NONE, x.lanes))

    def consider(self, sums: Sums, middle: Vec, upper: Vec, downward: int) -> None:
        """`downward` has a bit for each row."""
        cross, square = sums
        better = (square > 0) & (cross * cross > self._merit.value * square)
        scale, choice = cross / square, (middle | upper << 8 | downward << 16).to(I32)
        self.scale.value = better.where(scale, self.scale.value)
        self._merit.value = better.where(scale * cross, self._merit.value)
        self.choice.value = better.where(self.choice.value.like(choice), self.choice.value)


TrySplits: TypeAlias = Callable[[Sorted, BestSplit], None]


def _running_totals(x: Strands, term: Callable[[Vec], Vec]) -> Strands:
    """Item i is the sum of the first i terms."""
    totals = x.another(length=x.length + 1)
    totals[0] = x[0].like(0)
    with x.loop() as i:
        totals[i + 1] = totals[i] + term(i)
    return totals


def splits_with_one_shift(group: Sorted, best: BestSplit) -> None:
    """IQ1_S's: all rows are shifted alike, and the sums come from running totals."""
    (x, weights, _), program, size = group, group.x.program, group.x.length
    crosses = _running_totals(x, lambda i: weights[i] * x[i])
    squares = _running_totals(x, lambda i: weights[i])
    with program.loop(size + 1) as middle, program.loop(size + 1 - middle) as count:
        upper = middle + count
        (c0, c1, c2), (s0, s1, s2) = (
            (totals[middle], totals[upper] - totals[middle], totals[size] - totals[upper])
            for totals in (crosses, squares)
        )
        for (l0, l1, l2), downward in ((_UP, 0), (_DOWN, 0b1111)):
            sums = Sums(c0 * l0 + c1 * l1 + c2 * l2, s0 * l0 * l0 + s1 * l1 * l1 + s2 * l2 * l2)
            best.consider(sums, middle, upper, downward)


def splits_with_two_shifts(group: Sorted, best: BestSplit) -> None:
    """IQ1_M's: each row has its own shift, and every split adds up its terms in order."""
    (x, weights, places), program, size = group, group.x.program, group.x.length
    ways = [0b00, 0b10, 0b01, 0b11]
    count = 2 * len(ways)
    terms = [x.another(length=(size + 1) * count) for _ in _UP]  # for each level, value and sum
    with x.loop() as i:
        in_first = places[i] < BOOK.width
        for of_level, *shifted in zip(terms, _UP, _DOWN, strict=True):
            own = [(weights[i] * level * x[i], weights[i] * level * level) for level in shifted]
            for k, way in enumerate(ways):
                for kind, (first, second) in enumerate(
                    zip(own[way & 1], own[way >> 1], strict=True)
                ):
                    of_level[i * count + 2 * k + kind] = in_first.where(first, second)

    def copy(sums: list[Variable]) -> list[Variable]:
        return [program.variable(total.value) for total in sums]

    def add(sums: list[Variable], level: int, i: Vec) -> None:
        """Item `size` has no terms, but nothing reads the sums after it."""
        for k, total in enumerate(sums):
            total.value += terms[level].part(i, count)[k]

    below = [x.variable() for _ in range(count)]
    with program.loop(size + 1) as middle:
        between = copy(below)
        with program.loop(size + 1 - middle) as step:
            upper, whole = middle + step, copy(between)
            with program.loop(size - upper) as i:
                add(whole, 2, upper + i)
            for k, way in enumerate(ways):
                best.consider(Sums(whole[2 * k].value, whole[2 * k + 1].value), middle, upper, way)
            add(between, 1, upper)
        add(below, 0, middle)


def _sort(x: Strands, weights: Strands) -> tuple[Sorted, Strands]:
    """Also gives each value's rank."""
    program, ranks, places = x.program, x.another(I32), x.another(I32)
    ranks.fill(lambda i: x.program.constant(I32, 0, x.lanes) + i.to(I32))
    with x.loop() as i:
        value, rank = x[i], program.variable(ranks[i])
        with program.loop(i) as earlier:
            is_swapped = (x[earlier] > value).to(I32)
            ranks[earlier] -= is_swapped
            rank.value += is_swapped
        ranks[i] = rank.value
    group = Sorted(x.another(), x.another(), places)
    with x.loop() as i, program.loop(x.lanes) as lane:
        # Only a NaN, which is refused, can give two values one rank.
        rank = ranks.address(i, lane).load(I32).zero_extend(I64)
        for source, target in ((x, group.x), (weights, group.weights)):
            target.address(rank, lane).store(source.address(i, lane).load(I32))
        places.address(rank, lane).store(i.to(I32))
    return group, ranks


def lowest_level(downward: Vec) -> Vec:
    """`downward` is 1 or 0."""
    return downward.to(F32) * (_DOWN[0] - _UP[0]) + _UP[0]


def add_row(
    sums: list[Variable], wanted: Wanted, row: Vec, downward: Vec, times: Vec | None
) -> None:
    """Add a row's terms to the two sums, with its levels multiplied by `times`."""
    (x, weights), (cross, square), lowest = wanted, sums, lowest_level(downward)
    for i in range(BOOK.width):
        level = code_of(BOOK, row, i).to(F32) + lowest
        level = level if times is None else level * times
        weighted = weights[i] * level
        cross.value += weighted * x[i]
        square.value += weighted * level


def search_shifted_rows(
    wanted: Wanted, try_splits: TrySplits, negligible: float, rows: Strands, downward: Strands
) -> Vec:
    """Gives the scale. Fills `rows`, and `downward` with 1 for each row that is shifted down."""
    program, best = rows.program, BestSplit(wanted.x)
    group, ranks = _sort(*wanted)
    try_splits(group, best)
    choice, scale = best.choice.value, best.scale.value
    skipped = (abs(peak(wanted.x)) < negligible) | choice.equals(_NONE)
    middle, upper, is_mirrored = choice & 255, choice >> 8 & 255, scale < 0
    shifts, scale = choice >> 16 ^ is_mirrored.to(I32), abs(scale)

    sums, any_row = [rows.variable(), rows.variable()], program.variable(choice.like(0))
    with rows.loop() as k:
        part, number = wanted.part(k, BOOK.width), program.variable(choice.like(0))
        with program.loop(BOOK.width) as i:
            rank = ranks[(k + 1) * BOOK.width - 1 - i]
            code = (rank < middle).to(I32) + (rank < upper).to(I32) + 2
            number.value = number.value * BOOK.base + code
        pattern = is_mirrored.where(BOOK.base**BOOK.width - 1 - number.value, number.value)
        downward[k] = zero_where(skipped, shifts >> k.to(I32) & 1)
        row = nearest_row(BOOK, part, pattern, scale, lowest_level(downward[k]), step=1)
        rows[k] = zero_where(skipped, row)
        any_row.value |= row
        add_row(sums, part, row, downward[k], None)
    cross, square = (total.value for total in sums)
    is_refitted = stands_in(any_row.value) & (cross > 0) & (square > 0)
    return zero_where(skipped, is_refitted.where(cross / square, scale))
