"""The search of the IQ2 and IQ3 types: a group's signs, its scale, and rows of magnitudes."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from q8codec.formats.encoders.centred import BestScale, Sums
from q8codec.formats.encoders.factors import search_factors
from q8codec.formats.encoders.nearest_rows import (
    Wanted,
    index_of,
    level_of,
    list_number,
    nearest_row,
    stands_in,
    unrounded_code,
)
from q8codec.formats.encoders.neighbours import Book
from q8codec.formats.encoders.rounding import (
    ROUNDING_REACH,
    least_and_greatest,
    nearest_odd,
    peak,
    quick_level,
    zero_where,
)
from q8codec.formats.encoders.trial_rows import by_lane, find_trial_rows
from q8codec.formats.floats import float_bits, magnitude_bits
from q8codec.jit.strands import Strands
from q8codec.jit.vector import F32, I32, Vec

SIGNS_SHIFT = 16  # a row's word has its index, and from this bit up the signs of its values
_SIGNED_TOGETHER = 8

# Given the number of a row within the group, the codebook's row for it in each trial.
RowsOf: TypeAlias = Callable[[Vec], Strands]
# Given the codebook's row for each row of the group, the sums of their levels.
SumsOf: TypeAlias = Callable[[Callable[[Vec], Vec]], Sums]


class Search(NamedTuple):
    """What differs between the types. spec/codebook_encoders.md has the table."""

    book: Book
    group: int
    negligible: float  # a group whose magnitudes are all under this is skipped
    even_signs: bool  # only seven signs of eight are stored
    trials: int
    trial_step: float
    # Which rows are found again for the best scale: all, those that stand in, or all if any does.
    again: Literal["all", "stand-ins", "all if any"]
    fits_first: bool = False  # the trials lie about a fitted scale, not the greatest magnitude's


def _magnitudes(search: Search, x: Strands, weights: Strands) -> tuple[Strands, Vec]:
    """The values without their signs, and a bit for each minus sign.

    Where the count of those must be even, the value that matters least may get the wrong sign.
    """
    program, magnitudes = x.program, x.another()
    signs = program.variable(program.constant(I32, 0, x.lanes))
    with program.loop(x.length, _SIGNED_TOGETHER) as first:
        is_odd, cheapest = (program.variable(signs.value.like(0)) for _ in range(2))
        least = x.variable()
        with program.loop(_SIGNED_TOGETHER) as i:
            value, bit = x[first + i], program.constant(I32, 1) << (first + i).to(I32)
            is_minus = (value < 0).to(I32)
            signs.value |= is_minus & bit
            if search.even_signs:
                is_odd.value ^= is_minus
                cost = weights[first + i] * value * value
                is_less = (cost < least.value) | i.equals(0)
                least.value = is_less.where(cost, least.value)
                cheapest.value = is_less.where(is_minus.like(bit), cheapest.value)
        signs.value ^= is_odd.value & cheapest.value
    with x.loop() as i:
        sign = signs.value >> i.to(I32) << 31
        magnitudes[i] = (x[i].view(I32) ^ sign).view(F32)
    return magnitudes, signs.value


def _list_for(book: Book, x: Strands, multiplier: Vec, largest: Vec) -> Vec:
    """The list for the pattern of the nearest levels. `largest` bounds the magnitudes."""
    program, top = x.program, book.base - 1

    def rounded(i: int) -> tuple[Vec, Vec]:
        half = multiplier.like(0.5)
        position = (multiplier * x[i]).exact_product_plus(half, -half)
        return quick_level(program, position, 0, top), unrounded_code(position, book)

    number = program.variable(list_number(book, map(rounded, range(book.width))))
    with program.when((magnitude_bits(multiplier * largest) > float_bits(ROUNDING_REACH)).any()):
        number.value = number.value.like(0)  # there ggml's rounding may wrap
        with x.loop() as i:
            code = nearest_odd(multiplier * x[book.width - 1 - i], top)
            number.value = number.value * book.base + code
    return number.value


def _sums(book: Book, weights: Strands, weighted: Strands, row_of: Callable[[Vec], Vec]) -> Sums:
    cross, square = weights.variable(), weights.variable()
    with weights.program.loop(weights.length // book.width) as k:
        row, first = row_of(k), k * book.width
        for i in range(book.width):
            level = level_of(book, row, i, cross.value.like(1), step=2)
            cross.value += weighted[first + i] * level
            square.value += weights[first + i] * level * level
    return Sums(cross.value, square.value)


def _try_scales(search: Search, wanted: Wanted, top: Vec, largest: Vec) -> RowsOf:
    """Each trial puts `top` at a level near the highest."""
    program, book, trials = wanted.x.program, search.book, search.trials
    padded = trials + -trials % program.target.float_lanes  # to whole squares, for transposing
    multipliers, scales = (wanted.x.another(length=padded) for _ in range(2))
    with scales.loop() as trial:
        level = (trial - trials // 2).to(F32) * search.trial_step + (2 * book.base - 1)
        multipliers[trial] = top.like(level) / top
        scales[trial] = 1 / multipliers[trial]
    scales_by_lane, rows = by_lane(scales), search.group // book.width
    found, numbers = scales.another(I32, rows * padded), scales.another(I32, trials)
    with program.loop(rows) as k:
        part = wanted.part(k, book.width)
        numbers.fill(lambda trial: _list_for(book, part.x, multipliers[trial], largest))
        find_trial_rows(book, part, numbers, scales_by_lane, found.part(k, padded))
    return lambda k: found.part(k, padded)


def _keep_best(
    search: Search, tried: RowsOf, sums_of: SumsOf, best: BestScale, rows: Strands
) -> Vec:
    """Fills `rows` from the best trial. Gives where none was kept: those rows' codes are all 0."""
    program, zero = rows.program, rows.program.constant(I32, 0, rows.lanes)
    kept = program.variable(zero - 1)
    with program.loop(search.trials) as trial:
        better = best.consider(sums_of(lambda k: tried(k)[trial]))
        kept.value = better.where(zero.like(trial.to(I32)), kept.value)
    with rows.loop() as k:
        row = program.variable(zero)
        with program.loop(search.trials) as trial:
            row.value = kept.value.equals(trial.to(I32)).where(tried(k)[trial], row.value)
        rows[k] = row.value
    return kept.value < 0


def _find_again(
    search: Search, wanted: Wanted, scale: Vec, largest: Vec, none_kept: Vec, rows: Strands
) -> Vec:
    """Replaces rows by the nearest for the best scale. Gives where that was done."""
    book, any_row = search.book, rows.program.variable(rows[0])
    with rows.loop() as k:
        any_row.value |= rows[k]
    again, multiplier = scale > 0, 1 / scale
    if search.again == "stand-ins":
        again &= stands_in(any_row.value)
    elif search.again == "all if any":
        again &= stands_in(any_row.value) | none_kept
    with rows.loop() as k:
        part = wanted.part(k, book.width)
        is_open = again & stands_in(rows[k]) if search.again == "stand-ins" else again
        # The first list has one row, and costs nothing.
        number = is_open.where(_list_for(book, part.x, multiplier, largest), 0)
        found = nearest_row(book, part, number, scale, scale.like(1), step=2)
        rows[k] = is_open.where(found, rows[k])
    return again


def search_signed_rows(search: Search, values: Strands, weights: Strands, words: Strands) -> Vec:
    """Fills a word for each row, and gives the group's scale."""
    book, (x, signs) = search.book, _magnitudes(search, values, weights)
    wanted, rows, best = Wanted(x, weights.map(Vec.sqrt)), words.another(I32), BestScale(x)
    sums_of = partial(_sums, book, weights, x.another().fill(lambda i: weights[i] * x[i]))
    top, largest = least_and_greatest(x)[1], peak(x)
    skipped = top < search.negligible
    if search.fits_first:
        best.scale.value = search_factors(x, weights, book.base + 1, x.another(I32))
        top = best.scale.value * book.base
        skipped |= top <= 0
    else:
        best.scale.value = top / (2 * book.base - 1)

    tried = _try_scales(search, wanted, top, largest)
    none_kept = _keep_best(search, tried, sums_of, best, rows)
    again = _find_again(search, wanted, best.scale.value, largest, none_kept, rows)
    sums = sums_of(lambda k: rows[k])
    scale = (again & (sums.square > 0)).where(sums.scale(), best.scale.value)

    signs ^= (scale < 0).to(I32)
    with rows.loop() as k:
        own_signs = signs >> (k * book.width).to(I32) & (1 << book.width) - 1
        words[k] = zero_where(skipped, index_of(rows[k]) | own_signs << SIGNS_SHIFT)
    return zero_where(skipped, abs(scale))
