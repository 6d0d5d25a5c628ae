"""The search of the IQ2 and IQ3 types: a group's signs, its scale, and rows of magnitudes."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from q8codec.formats.encoders.centred import BestScale, Sums
from q8codec.formats.encoders.factors import search_factors
from q8codec.formats.encoders.nearest_rows import (
    Wanted,
    code_of,
    index_of,
    nearest_row,
    nearest_rows,
    stands_in,
)
from q8codec.formats.encoders.neighbours import Book
from q8codec.formats.encoders.rounding import nearest_odd, zero_where
from q8codec.jit.strands import ITEM_BYTES, Strands
from q8codec.jit.vector import F32, I32, Vec

SIGNS_SHIFT = 16  # a row's word has its index, and from this bit up the signs of its values
_SIGNED_TOGETHER = 8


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


def _pattern(book: Book, x: Strands, multiplier: Vec) -> Vec:
    """The number of the pattern of the levels that lie nearest."""
    last, *others = (nearest_odd(multiplier * x[i], book.base - 1) for i in range(book.width)[::-1])
    for code in others:
        last = last * book.base + code
    return last


def _add_row(book: Book, sums: Sums, weights: Strands, weighted: Strands, row: Vec) -> Sums:
    cross, square = sums
    for i in range(book.width):
        code = code_of(book, row, i)
        level = (code + code + 1).to(F32)
        cross, square = cross + weighted[i] * level, square + weights[i] * level * level
    return Sums(cross, square)


def _sums(book: Book, weights: Strands, weighted: Strands, row_of: Callable[[Vec], Vec]) -> Sums:
    cross, square = weights.variable(), weights.variable()
    with weights.program.loop(weights.length // book.width) as k:
        parts = weights.part(k, book.width), weighted.part(k, book.width)
        cross.value, square.value = _add_row(
            book, Sums(cross.value, square.value), *parts, row_of(k)
        )
    return Sums(cross.value, square.value)


def _try_scales(
    search: Search, wanted: Wanted, top: Vec, rows: Strands
) -> Callable[[Vec], Strands]:
    """For a row's number within the group, the codebook's row in each trial."""
    program, book, trials = rows.program, search.book, search.trials
    padded = trials + -trials % program.target.float_lanes
    multipliers, scales = (wanted.x.another(length=padded) for _ in range(2))
    with scales.loop() as trial:
        place = (trial - trials // 2).to(F32) * search.trial_step + (2 * book.base - 1)
        multipliers[trial] = top.like(place) / top
        scales[trial] = 1 / multipliers[trial]
    scales_by_lane = program.scratch(2 * padded * rows.lanes * ITEM_BYTES)
    scales.scatter(scales_by_lane)

    found, patterns = rows.another(I32, rows.length * padded), rows.another(I32, trials)
    with rows.loop() as k:
        part = wanted.part(k, book.width)
        patterns.fill(lambda trial: _pattern(book, part.x, multipliers[trial]))
        nearest_rows(book, part, patterns, scales_by_lane, found.part(k, padded))
    return lambda k: found.part(k, padded)


def search_signed_rows(
    search: Search, values: Strands, weights: Strands, words: Strands
) -> tuple[Vec, Vec]:
    """Fills a word for each row. Gives the group's scale, and where the group was skipped."""
    program, book = values.program, search.book
    x, signs = _magnitudes(search, values, weights)
    wanted = Wanted(x, weights.map(Vec.sqrt))
    weighted = x.another().fill(lambda i: weights[i] * x[i])
    greatest = x.variable()
    with x.loop() as i:
        greatest.value = x[i].at_least(greatest.value)
    top, skipped, best = greatest.value, greatest.value < search.negligible, BestScale(x)
    if search.fits_first:
        best.scale.value = search_factors(x, weights, book.base + 1, x.another(I32))
        top = best.scale.value * book.base
        skipped |= top <= 0
    else:
        best.scale.value = top / (2 * book.base - 1)

    # Until a trial is kept, the rows are the first of the codebook, whose codes are all 0.
    rows = words.another(I32).fill(lambda k: signs.like(0))
    tried = _try_scales(search, wanted, top, rows)
    is_kept = program.variable(signs.like(0))
    with program.loop(search.trials) as trial:
        better = best.consider(_sums(book, weights, weighted, lambda k: tried(k)[trial]))
        rows.fill(lambda k: better.where(tried(k)[trial], rows[k]))
        is_kept.value |= better.to(I32)

    any_row = program.variable(signs.like(0))
    with rows.loop() as k:
        any_row.value |= rows[k]
    again, scale = best.scale.value > 0, best.scale.value
    if search.again == "stand-ins":
        again &= stands_in(any_row.value)
    elif search.again == "all if any":
        again &= stands_in(any_row.value) | is_kept.value.equals(0)
    multiplier = 1 / scale
    with rows.loop() as k:
        part = wanted.part(k, book.width)
        is_open = again & stands_in(rows[k]) if search.again == "stand-ins" else again
        pattern = is_open.where(_pattern(book, part.x, multiplier), 0)
        found = nearest_row(book, part, pattern, scale, scale.like(1), step=2)
        rows[k] = is_open.where(found, rows[k])
    sums = _sums(book, weights, weighted, lambda k: rows[k])
    scale = (again & (sums.square > 0)).where(sums.scale(), scale)

    signs ^= (scale < 0).to(I32)
    with rows.loop() as k:
        own_signs = signs >> (k * book.width).to(I32) & (1 << book.width) - 1
        words[k] = zero_where(skipped, index_of(rows[k]) | own_signs << SIGNS_SHIFT)
    return zero_where(skipped, abs(scale)), skipped
