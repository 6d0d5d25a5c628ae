"""The nearest rows of a codebook for many trial scales at once, with the levels 2 * code + 1.

Trials that follow each other mostly round to one pattern. So here the lanes hold the scales of a
run of such trials, which go through the pattern's list together.
"""

from collections.abc import Callable, Iterable

from q8codec.formats.encoders.nearest_rows import GREATEST_FLOAT, Lists, Wanted, in_order
from q8codec.formats.encoders.neighbours import LANES, Book
from q8codec.formats.encoders.rounding import zero_where
from q8codec.jit.program import Table
from q8codec.jit.strands import ITEM_BYTES, Strands
from q8codec.jit.vector import F32, I8, I16, I32, I64, Vec

_FEW_LEVELS = 3  # with so few, it pays to work out each value's error at all of them


def by_lane(scales: Strands) -> Table:
    """Each lane's scales side by side, with room to read past the last."""
    home = scales.program.scratch((scales.length * scales.lanes + LANES) * ITEM_BYTES)
    scales.scatter(home)
    return Table(home, F32)


def _run_starts(numbers: Strands) -> tuple[Table, Vec]:
    """Where runs of up to LANES equal numbers start, as trial * lanes + lane, and their count."""
    program, size = numbers.program, numbers.length * numbers.lanes
    bits = program.scratch(size // 8 + 8)
    (bits + size // 8).store(program.constant(I64, 0))
    previous, age = (program.variable(program.constant(I32, -1, numbers.lanes)) for _ in range(2))
    with numbers.loop() as trial:
        is_new = numbers[trial].differs(previous.value) | age.value.equals(LANES)
        previous.value, age.value = numbers[trial], zero_where(is_new, age.value) + 1
        (bits + trial * (numbers.lanes // 8)).store(is_new.view(I8))
    starts = Table(program.scratch(size * ITEM_BYTES), I32)
    count = program.variable(program.constant(I64, 0))
    with program.loop(size, 64) as first:
        left = program.variable((bits + (first >> 3)).load(I64))
        with program.loop(left.value.count_ones()):
            starts.put(count.value, (first + left.value.trailing_zeros()).to(I32))
            left.value &= left.value - 1
            count.value += 1
    return starts, count.value


def _row_errors(book: Book, wanted: Wanted, lane: Vec, scales: Vec) -> Callable[[Vec], Vec]:
    """From a row's codes to its error with each of the scales. What rows share is done once."""

    def by_code(items: Iterable[Vec]) -> Callable[[Vec], Vec]:
        table = Strands.empty(wanted.x.program, book.base, LANES)
        for code, item in enumerate(items):
            table[code] = item
        return lambda code: table[code.zero_extend(I64)]

    def codes(row: Vec) -> list[Vec]:
        return [row >> i * book.code_bits & book.code_mask for i in range(book.width)]

    decoded = [scales * (2 * code + 1) for code in range(book.base)]
    if book.base <= _FEW_LEVELS:
        tables = [by_code(map(error_of, decoded)) for error_of in wanted.errors(lane)]
        return lambda row: in_order(of(c) for of, c in zip(tables, codes(row), strict=True))
    decode, errors = by_code(decoded), list(wanted.errors(lane))
    return lambda row: in_order(of(decode(c)) for of, c in zip(errors, codes(row), strict=True))


def find_trial_rows(
    book: Book, wanted: Wanted, numbers: Strands, scales: Table, found: Strands
) -> None:
    """For each trial, the first row with the least error in the list that has its number.

    `scales` is `by_lane` of strands as long as `found`, which may have spare items at its end.
    """
    program, lanes, (starts, runs) = numbers.program, numbers.lanes, _run_starts(numbers)
    lists, stride = Lists(program, book), found.length + LANES
    spans = Table(program.scratch(numbers.length * lanes * ITEM_BYTES), I32)
    with program.loop(runs) as run:  # ahead, so that no branch below waits for memory
        start = starts.at(run).zero_extend(I64)
        spans.put(run, lists.span(Table(numbers.home, I32).at(start)))

    chosen = Table(program.scratch(lanes * stride * ITEM_BYTES), I32)
    with program.loop(runs) as run:
        start = starts.at(run).zero_extend(I64)
        trial, lane, (rows, count) = start / lanes, start % lanes, lists.rows(spans.at(run))
        best = program.variable(rows.at(0).broadcast(LANES))
        with program.when(count > 0, rarely=False):
            own_scales = scales.at(lane * found.length + trial, LANES)
            errors_of = _row_errors(book, wanted, lane, own_scales)
            least = program.variable(own_scales.like(GREATEST_FLOAT))
            with program.loop(count) as i:
                # Read apart from the row, which can then go straight from memory to all lanes.
                error = errors_of((rows.home + i * ITEM_BYTES).load(I16).zero_extend(I32))
                best.value = (error < least.value).where(best.value.like(rows.at(i)), best.value)
                least.value = error.at_most(least.value)
        chosen.put(lane * stride + trial, best.value)  # the next run overwrites what is too much
    found.gather(lambda lane, first, count: chosen.at(lane * stride + first, count))
