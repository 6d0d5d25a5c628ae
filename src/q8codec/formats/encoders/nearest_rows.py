"""From a pattern of codes to the row of a codebook that serves best in its place.

Each block has a list of its own to go through, so here the lanes hold the rows of one list.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from q8codec.formats.encoders.neighbours import (
    COUNT_BITS,
    INDEX_MASK,
    INDEX_SHIFT,
    LANES,
    Book,
    neighbours_in,
)
from q8codec.formats.floats import float_bits, magnitude_bits
from q8codec.jit.lookup import look_up_floats, shared_table
from q8codec.jit.program import Program, Table
from q8codec.jit.strands import ITEM_BYTES, Strands
from q8codec.jit.vector import F32, I32, I64, Vec, constants, lane_numbers

GREATEST_FLOAT = float(np.finfo(np.float32).max)
_CLEARLY_NEAREST = 0.5 - 2.0**-14  # rounding errors move a code by less than a tenth of that margin


def _error(x: Vec, weight: Vec, decoded: Vec) -> Vec:
    miss = x - decoded
    return weight * miss * miss


class Wanted(NamedTuple):
    """Values that rows of a codebook are to hold, and the weights of their errors."""

    x: Strands
    weights: Strands

    def part(self, number: Vec, length: int) -> "Wanted":
        return Wanted(self.x.part(number, length), self.weights.part(number, length))

    def errors(self, lane: Vec) -> Iterator[Callable[[Vec], Vec]]:
        """For each value of one lane: from what it might decode to, to the weighted errors."""
        for i in range(self.x.length):
            yield partial(_error, *(s.address(i, lane).load(F32).broadcast(LANES) for s in self))


def in_order(terms: Iterable[Vec]) -> Vec:
    first, *others = terms
    return sum(others, first)


def level_of(book: Book, row: Vec, i: int, lowest: Vec, step: int) -> Vec:
    """lowest + step * code, for the row's code number i."""
    place = 1 << i * book.code_bits
    code = (row & place * book.code_mask).to(F32)
    return code.exact_product_plus(code.like(step / place), lowest)


def index_of(row: Vec) -> Vec:
    return row >> INDEX_SHIFT & INDEX_MASK


def stands_in(row: Vec) -> Vec:
    """Whether the codebook lacks the pattern that this row was found for."""
    return row < 0


def unrounded_code(position: Vec, book: Book) -> Vec:
    """A position on the scale of the codes, held within their range. NaN becomes one end."""
    return position.view(I32).minimum(float_bits(book.base - 1)).maximum(0).view(F32)


def list_number(book: Book, pattern: Iterator[tuple[Vec, Vec]]) -> Vec:
    """Which list to search. Each code of the pattern comes with its value's unrounded code.

    The short list serves if every code is the nearest by more than a rounding error.
    """
    number, unrounded = next(pattern)
    worst = magnitude_bits(unrounded - number)
    for i, (code, unrounded) in enumerate(pattern, 1):
        number = code.exact_product_plus(code.like(book.base**i), number)
        worst = worst.maximum(magnitude_bits(unrounded - code))
    if book.has_short_lists:
        number += (worst < float_bits(_CLEARLY_NEAREST)).where(number.like(book.patterns), 0)
    return number.truncated()


class Lists:
    """A book's `Neighbours`, as a kernel reads them."""

    def __init__(self, program: Program, book: Book) -> None:
        self._rows, self._spans = (shared_table(program, a, I32) for a in neighbours_in(book))

    def span(self, number: Vec) -> Vec:
        return self._spans.at(number.zero_extend(I64))

    def rows(self, span: Vec) -> tuple[Table, Vec]:
        """A list's rows, and their count, or 0 if there is only one."""
        start, count = span.zero_extend(I64) >> COUNT_BITS, span & 2**COUNT_BITS - 1
        return Table(self._rows.home + start * ITEM_BYTES, I32), count.zero_extend(I64)


def nearest_row(book: Book, wanted: Wanted, number: Vec, scale: Vec, lowest: Vec, step: int) -> Vec:
    """A list's first row with the least error, where a level is lowest + step * code."""
    program, lists = wanted.x.program, Lists(wanted.x.program, book)
    numbers, scales, lowests = map(program.table, (number, scale, lowest))
    spans, found, choosing = (program.table(number) for _ in range(3))
    # The lanes that have a choice are listed first, so that no branch has to guess which they are.
    choices = program.variable(program.constant(I64, 0))
    with program.loop(number.lanes) as lane:
        spans.put(lane, lists.span(numbers.at(lane)))
        rows, count = lists.rows(spans.at(lane))
        found.put(lane, rows.at(0))
        choosing.put(choices.value, lane.to(I32))
        choices.value += (count > 0).zero_extend(I64)

    counting = lane_numbers(program.builder, LANES)
    steps = constants(program.builder, F32, (step * (k & book.code_mask) for k in range(LANES)))
    with program.loop(choices.value) as choice:
        lane = choosing.at(choice).zero_extend(I64)
        rows, count = lists.rows(spans.at(lane))
        decoded = (steps + lowests.at(lane)) * scales.at(lane)
        by_code = [error_of(decoded) for error_of in wanted.errors(lane)]
        least = program.variable(decoded.like(GREATEST_FLOAT))
        best = program.variable(counting.like(0))
        with program.loop(count, LANES) as first:
            some, places = rows.at(first, LANES), counting + first.to(I32)
            error = in_order(
                look_up_floats(program, errors, book.base, some >> i * book.code_bits)
                for i, errors in enumerate(by_code)
            )
            error = (places < count.to(I32)).where(error, GREATEST_FLOAT)
            best.value = (error < least.value).where(places, best.value)
            least.value = error.at_most(least.value)
        bits = magnitude_bits(least.value)
        place = bits.equals(bits.reduce("smin")).where(best.value, 2**COUNT_BITS).reduce("smin")
        found.put(lane, rows.at(place.zero_extend(I64)))
    return found.at(0, number.lanes)
