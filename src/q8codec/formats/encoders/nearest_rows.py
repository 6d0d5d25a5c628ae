"""From patterns of codes to the rows of a codebook that serve best in their place.

Every block has lists of its own length to go through, so here the lanes do not hold blocks. They
hold a list's rows if there is one scale, and the scales if there are many.
"""

from typing import NamedTuple

import numpy as np

from q8codec.formats.encoders.neighbours import (
    COUNT_BITS,
    INDEX_MASK,
    INDEX_SHIFT,
    OVERRUN,
    Book,
    neighbours_in,
)
from q8codec.jit.lookup import look_up_floats, shared_table
from q8codec.jit.program import Address, Program, Table
from q8codec.jit.strands import ITEM_BYTES, Strands
from q8codec.jit.vector import F32, I32, I64, Vec, constants, lane_numbers

_LANES = OVERRUN
_FAR = float(np.finfo(np.float32).max)


class Wanted(NamedTuple):
    """The values that one row of a codebook is to hold, and the weights of their errors."""

    x: Strands
    weights: Strands

    def part(self, number: Vec, length: int) -> "Wanted":
        return Wanted(self.x.part(number, length), self.weights.part(number, length))

    def error(self, i: int, lane: Vec, decoded: Vec) -> Vec:
        x, weight = (strands.address(i, lane).load(F32) for strands in self)
        miss = decoded - x
        return miss * weight * miss


def code_of(book: Book, row: Vec, i: int) -> Vec:
    return row >> i * book.code_bits & (1 << book.code_bits) - 1


def index_of(row: Vec) -> Vec:
    return row >> INDEX_SHIFT & INDEX_MASK


def stands_in(row: Vec) -> Vec:
    """Whether the codebook lacks the pattern that this row was found for."""
    return row < 0


def _list_of(program: Program, book: Book, pattern: Vec) -> tuple[Table, Vec]:
    """The rows that may stand in for a pattern, and their count, or 0 if there is only one."""
    rows, lists = (shared_table(program, array) for array in neighbours_in(book))
    found = lists.at(pattern.zero_extend(I64)).zero_extend(I64)
    return Table(rows.home + (found >> COUNT_BITS) * ITEM_BYTES, I32), found & 2**COUNT_BITS - 1


def _in_order(terms: list[Vec]) -> Vec:
    return sum(terms[1:], terms[0])


def nearest_row(
    book: Book, wanted: Wanted, pattern: Vec, scale: Vec, lowest: Vec, step: int
) -> Vec:
    """The first neighbour with the least error, where a level is lowest + step * code."""
    program = wanted.x.program
    patterns, scales, lowests = map(program.table, (pattern, scale, lowest))
    found = program.table(pattern)
    # The lanes that have a choice are listed first, so that no branch has to guess which they are.
    choosing, count = program.table(pattern), program.variable(program.constant(I64, 0))
    with program.loop(pattern.lanes) as lane:
        rows, length = _list_of(program, book, patterns.at(lane))
        found.put(lane, rows.at(0))
        choosing.put(count.value, lane.to(I32))
        count.value += (length > 0).zero_extend(I64)

    numbers = lane_numbers(program.builder, _LANES)
    steps = constants(
        program.builder, F32, [step * (k % (4 if book.base < 4 else 8)) for k in range(_LANES)]
    )
    with program.loop(count.value) as item:
        lane = choosing.at(item).zero_extend(I64)
        rows, length = _list_of(program, book, patterns.at(lane))
        decoded = (steps + lowests.at(lane)) * scales.at(lane)
        errors = [wanted.error(i, lane, decoded) for i in range(book.width)]
        least, best = program.variable(decoded.like(_FAR)), program.variable(numbers.like(0))
        with program.loop(length, _LANES) as first:
            some, places = rows.at(first, _LANES), numbers + first.to(I32)
            error = _in_order(
                [
                    look_up_floats(program, by_code, book.base, some >> i * book.code_bits)
                    for i, by_code in enumerate(errors)
                ]
            )
            error = (places < length.to(I32)).where(error, _FAR)
            best.value = (error < least.value).where(places, best.value)
            least.value = error.at_most(least.value)
        bits = least.value.view(I32) & 0x7FFFFFFF  # which order as the errors do
        place = bits.equals(bits.reduce("smin")).where(best.value, 2**COUNT_BITS).reduce("smin")
        found.put(lane, rows.at(place.zero_extend(I64)))
    return found.at(0, pattern.lanes)


def nearest_rows(
    book: Book, wanted: Wanted, patterns: Strands, scales: Address, found: Strands
) -> None:
    """The same for each of several trials, with the levels 2 * code + 1.

    `scales` has each lane's side by side, as many as `found` has items. Trials that follow each
    other mostly have one pattern, so each run of them goes through its list together.
    """
    program, zero = patterns.program, patterns[0].like(0)
    starts, runs, age = (program.variable(zero + start) for start in (1, 1, 1))
    with program.loop(patterns.length - 1) as trial:
        is_new = patterns[trial + 1].differs(patterns[trial]) | age.value.equals(_LANES)
        starts.value |= is_new.to(I32) & trial.to(I32).like(2) << trial.to(I32)
        runs.value -= is_new.to(I32)
        age.value = is_new.where(zero, age.value) + 1
    starts_of, runs_of = program.spill(starts.value), program.spill(runs.value)

    levels = Table(program.data((2 * book.codes() + 1).astype("<f4").tobytes()), F32)
    chosen = Table(program.scratch((found.lanes * found.length + _LANES) * ITEM_BYTES), I32)
    with program.loop(patterns.lanes) as lane:
        left = program.variable(starts_of.at(lane))
        with program.loop(runs_of.at(lane).zero_extend(I64)):
            trial = left.value.trailing_zeros().zero_extend(I64)
            left.value &= left.value - 1
            rows, length = _list_of(program, book, patterns.address(trial, lane).load(I32))
            place = lane * found.length + trial
            scale = Table(scales, F32).at(place, _LANES)
            least = program.variable(scale.like(_FAR))
            best = program.variable(rows.at(0).broadcast(_LANES))
            with program.loop(length) as number:
                row = rows.at(number)
                first = index_of(row).zero_extend(I64) * book.width
                decoded = (scale * levels.at(first + i) for i in range(book.width))
                error = _in_order([wanted.error(i, lane, x) for i, x in enumerate(decoded)])
                best.value = (error < least.value).where(best.value.like(row), best.value)
                least.value = error.at_most(least.value)
            chosen.put(place, best.value)  # the next run overwrites the lanes past this one's end
    found.gather(lambda lane, first, count: chosen.at(lane * found.length + first, count))
