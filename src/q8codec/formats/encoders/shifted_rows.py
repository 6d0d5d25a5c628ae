"""The search of the IQ1 types: a group's scale, and rows of -1, 0 and 1 shifted by an eighth.

The values are sorted, and every way to split them into those three levels is tried.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

from q8codec.formats.encoders.centred import Sums
from q8codec.formats.encoders.nearest_rows import (
    GREATEST_FLOAT,
    Wanted,
    level_of,
    list_number,
    nearest_row,
    stands_in,
    unrounded_code,
)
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
    """The best split so far: where codes 1 and 2 start, and which rows are shifted down."""

    def __init__(self, x: Strands) -> None:
        self.scale, self._merit = x.variable(), x.variable(-GREATEST_FLOAT)
        self.choice = x.program.variable(x.program.constant(I32, _NONE, x.lanes))

    def consider(self, sums: Sums, middle: Vec, upper: Vec, downward: int) -> None:
        """`downward` has a bit for each row."""
        cross, square = sums
        better = (square > 0) & (cross * cross > self._merit.value * square)
        scale, split = cross / square, self.choice.value.like((middle | upper << 8).to(I32))
        self.scale.value = better.where(scale, self.scale.value)
        self._merit.value = better.where(scale * cross, self._merit.value)
        self.choice.value = better.where(split | downward << 16, self.choice.value)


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

    def terms(level: float, cross: Vec, square: Vec) -> Sums:
        return Sums(cross * level, square * level * level)

    # The terms of the lowest level and of the highest depend on one boundary each.
    def table(sums_at: Callable[[Vec], Sums]) -> Callable[[Vec], Sums]:
        cross, square = (x.another(length=size + 1) for _ in range(2))
        with cross.loop() as i:
            cross[i], square[i] = sums_at(i)
        return lambda i: Sums(cross[i], square[i])

    def below(level: float, i: Vec) -> Sums:
        return terms(level, crosses[i], squares[i])

    def above(level: float, i: Vec) -> Sums:
        return terms(level, crosses[size] - crosses[i], squares[size] - squares[i])

    ways = [
        (table(partial(below, levels[0])), table(partial(above, levels[2])), downward)
        for levels, downward in ((_UP, 0), (_DOWN, 0b1111))
    ]
    with program.loop(size + 1) as middle:
        lows = [low_at(middle) for low_at, _, _ in ways]
        with program.loop(size + 1 - middle) as count:
            upper = middle + count
            mid = terms(_SHIFT, crosses[upper] - crosses[middle], squares[upper] - squares[middle])
            for low, (_, high_at, downward) in zip(lows, ways, strict=True):
                cross = low.cross - mid.cross if downward else low.cross + mid.cross
                high = high_at(upper)
                sums = Sums(cross + high.cross, low.square + mid.square + high.square)
                best.consider(sums, middle, upper, downward)


def splits_with_two_shifts(group: Sorted, best: BestSplit) -> None:
    """IQ1_M's: each row has its own shift, and every split adds up its terms in order."""
    (x, weights, places), program, size = group, group.x.program, group.x.length
    ways = [0b00, 0b10, 0b01, 0b11]

    def table() -> Callable[[Vec | int, Vec], Strands]:
        """For each of the two sums and each position, an item for each way."""
        items = x.another(length=2 * (size + 1) * len(ways))
        return lambda which, i: items.part(i * 2 + which, len(ways))

    terms, below, sums = [table() for _ in _UP], table(), table()
    with x.loop() as i:
        in_first = places[i] < BOOK.width
        for of_level, *shifted in zip(terms, _UP, _DOWN, strict=True):
            own = [(weights[i] * level * x[i], weights[i] * level * level) for level in shifted]
            for (k, way), term in itertools.product(enumerate(ways), range(2)):
                of_level(term, i)[k] = in_first.where(own[way & 1][term], own[way >> 1][term])

    def add(totals: list[Variable], more: Strands) -> None:
        for k, total in enumerate(totals):
            total.value += more[k]

    def store(totals: list[Variable], target: Strands) -> None:
        for k, total in enumerate(totals):
            target[k] = total.value

    # Position `size` has no terms, but nothing reads a total after they are added.
    with program.loop(2) as which:
        totals = [x.variable() for _ in ways]
        with program.loop(size + 1) as middle:
            store(totals, below(which, middle))
            add(totals, terms[0](which, middle))
    with program.loop(size + 1) as middle:
        with program.loop(2) as which:
            between = [program.variable(below(which, middle)[k]) for k in range(len(ways))]
            with program.loop(size + 1 - middle) as count:
                upper, whole = middle + count, [program.variable(v.value) for v in between]
                add(between, terms[1](which, upper))
                with program.loop(size - upper) as i:
                    add(whole, terms[2](which, upper + i))
                store(whole, sums(which, upper))
        with program.loop(size + 1 - middle) as count:
            upper = middle + count
            for k, way in enumerate(ways):
                best.consider(Sums(sums(0, upper)[k], sums(1, upper)[k]), middle, upper, way)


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
        to = ranks.address(i, lane).load(I32).zero_extend(I64)
        for source, target in ((x, group.x), (weights, group.weights)):
            target.address(to, lane).store(source.address(i, lane).load(I32))
        places.address(to, lane).store(i.to(I32))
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
        level = level_of(BOOK, row, i, lowest, step=1)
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

    multiplier = 1 / scale
    sums, any_row = [rows.variable(), rows.variable()], program.variable(choice.like(0))
    with rows.loop() as k:
        part, own_ranks = wanted.part(k, BOOK.width), ranks.part(k, BOOK.width)
        downward[k] = zero_where(skipped, shifts >> k.to(I32) & 1)
        lowest = lowest_level(downward[k])

        def code_and_position(i: int) -> tuple[Vec, Vec]:
            below = (own_ranks[i] < middle).to(I32) + (own_ranks[i] < upper).to(I32)
            code = is_mirrored.where(0 - below, below + 2).to(F32)
            return code, unrounded_code(part.x[i] * multiplier - lowest, BOOK)

        number = list_number(BOOK, map(code_and_position, range(BOOK.width)))
        row = nearest_row(BOOK, part, number, scale, lowest, step=1)
        rows[k] = zero_where(skipped, row)
        any_row.value |= row
        add_row(sums, part, row, downward[k], None)
    cross, square = (total.value for total in sums)
    is_refitted = stands_in(any_row.value) & (cross > 0) & (square > 0)
    return zero_where(skipped, is_refitted.where(cross / square, scale))
