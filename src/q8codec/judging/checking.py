"""`check`: are these bytes a sound encoding of these values, and are they the reference's?"""

from typing import Any, NamedTuple

import numpy as np

from q8codec.codec.array_types import Packed, Values
from q8codec.codec.arrays import Array, Shape, as_packed, as_values, decoded_shape, form_of
from q8codec.codec.comparing import ErrorSums, FloatRun
from q8codec.codec.decoding import flat_bytes
from q8codec.codec.encoding import encode, flat_values
from q8codec.codec.importance import importance_for
from q8codec.codec.packer import Packer, packer_for
from q8codec.codec.runs import require_buffers
from q8codec.codec.threads import run_tasks, thread_count
from q8codec.formats.floats import Float
from q8codec.formats.q8_0.check import TOTALS, check_blocks
from q8codec.formats.q8_0.decode import q8_0
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_VALUES
from q8codec.jit.program import DONE
from q8codec.judging.evidence import Evidence, copy_blocks, describe_block
from q8codec.judging.report import CheckReport, as_exact, require_all_examined

BLOCKS_TO_KEEP = 256  # for a diagnosis
_ORDINARY_BLOCKS = 16  # kept beside those that differ, because they rule variants out
_CHECK_COST = 8  # for thread_count
_SMALL = 1 << 17  # values, for which cutting pieces would cost a good part of the time
_JUDGED_AT_ONCE = 1 << 19  # values, as in verify


class Totals(NamedTuple):
    """What the kernel found in a run, whose first block is number `start` of its array."""

    start: int
    sums: ErrorSums
    worst_block: int  # these count from the run's first block
    violations: int = 0
    first_violation: int = 0
    differing_blocks: int = 0
    first_difference: int = 0
    evidence: Evidence | None = None


def check_run(
    run: Array, form: Float, packed: Array, first: int, shape: Shape, *, sample: bool = False
) -> Totals:
    """If blocks differ, the first is copied as evidence, and with `sample` many more."""
    record, start = np.empty(1, TOTALS), first // BLOCK_VALUES
    count = require_buffers(run, BLOCK_VALUES * form.size, record, 0)
    if packed.nbytes < count * BLOCK_BYTES or not packed.flags.c_contiguous:
        raise ValueError(f"the check needs {count} contiguous blocks")
    stop = check_blocks.variant(form=form)(run, packed, record, count)
    if stop != DONE:
        raise packer_for("Q8_0").refusal(run, form, stop, first, shape)
    fields: Any = record.item()
    signal, noise, error, worst, violations, violation, differing, listed = fields
    sums = ErrorSums(run.size, sum(signal.tolist()), sum(noise.tolist()), error)
    if not differing:
        return Totals(start, sums, worst)
    # In order of need, as the tally may have room for only the first few.
    differences = listed[: differing if sample else 1].tolist()
    rows = [violation, worst] if violations else []
    rows += [*differences, *range(min(count, _ORDINARY_BLOCKS) if sample else 0)]
    evidence = copy_blocks(run, form, packed, list(dict.fromkeys(rows)), start)
    return Totals(start, sums, worst, violations, violation, differing, differences[0], evidence)


class Tally:
    """Joins the totals of an array's runs, which must come in order."""

    def __init__(self, blocks_to_keep: int = BLOCKS_TO_KEEP) -> None:
        self._sums, self._room = ErrorSums(), blocks_to_keep
        self._evidence: list[Evidence] = []
        self._violations = self._differing_blocks = 0
        self._worst_block: int | None = None
        self._first_violation: int | None = None
        self._first_difference: int | None = None

    @property
    def has_room(self) -> bool:
        """Whether more evidence would be kept."""
        return self._room > 0

    def add(self, part: Totals) -> None:
        if part.start * BLOCK_VALUES != self._sums.count:
            return  # a run out of turn is not counted, so `report` will refuse
        before = self._sums.max_error
        self._sums.add(part.sums)
        if self._worst_block is None or self._sums.max_error > before:
            self._worst_block = part.start + part.worst_block
        is_first_violation = part.violations and not self._violations
        is_first_difference = part.differing_blocks and not self._differing_blocks
        if is_first_violation:
            self._first_violation = part.start + part.first_violation
        if is_first_difference:
            self._first_difference = part.start + part.first_difference
        self._violations += part.violations
        self._differing_blocks += part.differing_blocks
        # A block that the report names is kept even when there is no room.
        rows = max(self._room, 1 if is_first_violation or is_first_difference else 0)
        if part.evidence and rows:
            self._evidence.append(part.evidence.first(rows))
            self._room -= len(self._evidence[-1].rows)

    def describe(self, block: int) -> str:
        """The first violation or, if there is none, the first difference."""
        return describe_block(self._evidence, block)

    def report(self, values: int, padding: int = 0) -> CheckReport:
        """There is a report only if all the array's values and its rows' padding were checked."""
        sums = self._sums
        require_all_examined(sums, values + padding)
        return CheckReport(
            **vars(sums.figures(padding)),
            ok=not self._violations,
            exact=not self._differing_blocks,
            worst_block=self._worst_block,
            violations=self._violations,
            first_violation=self._first_violation,
            differing_blocks=self._differing_blocks,
            first_difference=self._first_difference,
            _evidence=self._evidence,
        )


def _check_q8_0(values: Array, packed: Array, threads: int | None) -> CheckReport:
    shape = decoded_shape(packed.shape, values.shape)
    padding = packed.size // BLOCK_BYTES * BLOCK_VALUES - values.size
    workers, tally = thread_count(threads, values.size * _CHECK_COST), Tally()
    is_one_run = values.flags.c_contiguous and packed.flags.c_contiguous and not padding
    if is_one_run and 0 < values.size <= _SMALL and (own_form := form_of(values.dtype)):
        tally.add(check_run(values, own_form, packed, 0, shape, sample=True))
        return tally.report(values.size)

    (flat, form), source = flat_values(values), flat_bytes(packed)
    step = flat.step(BLOCK_VALUES)

    def check_piece(start: int) -> Totals:
        begin, end = (n // BLOCK_VALUES * BLOCK_BYTES for n in (start, start + step))
        run = flat.read(start, start + step)
        return check_run(run, form, source.read(begin, end), start, shape, sample=tally.has_room)

    run_tasks(check_piece, range(0, flat.size, step), workers, tally.add)
    return tally.report(values.size, padding)


def _check_rounding(
    packer: Packer, values: Array, packed: Array, threads: int | None
) -> CheckReport:
    from q8codec.judging.block_errors import Run  # Q8_0 needs neither
    from q8codec.judging.roundings import Judgement, RoundingTally, judge_run

    format = packer.format
    shape = decoded_shape(packed.shape, values.shape, format)
    (flat, form), source = flat_values(values, format), flat_bytes(packed)
    unit, tally = packer.unit(shape), RoundingTally(format, shape)
    step = min(flat.step(unit), _JUDGED_AT_ONCE // unit * unit) or unit

    def judge_piece(start: int) -> Judgement:
        begin, end = (n // format.block_values * format.block_bytes for n in (start, start + step))
        run = Run(packer, FloatRun(flat.read(start, start + step), form), start, shape)
        return judge_run(run, source.read(begin, end))

    workers = thread_count(threads, values.size, max(packer.encoder.cost, _CHECK_COST))
    run_tasks(judge_piece, range(0, flat.size, step), workers, tally.add)
    return tally.report()


def check(
    x: Values,
    data: Packed,
    *,
    type: str | None = None,
    importance: Values | None = None,
    threads: int | None = None,
) -> CheckReport:
    """Hold blocks against the values that they were made from, in one pass.

    In Q8_0, the bound that each value must meet is a little more than half its block's scale. A
    scale counts only up to twice the least that holds the block, so a coarse one cannot excuse its
    own error. In another type, the blocks must have the bytes that `encode` gives, or differ only
    as those of another build of llama.cpp would. spec/roundings.md states that rule.

    Args:
        x: The values, in any form that `encode` takes.
        data: Their blocks, in any form that `decode` takes. Rows may have been padded.
        type: Any type that `encode` writes. By default, the data's own, as for `decode`.
        importance: The importances that the blocks were made with, as for `encode`. Without them,
            such blocks fail, but for Q8_0's, which are `ok` and not `exact`.
        threads: The number of threads. By default, one for a small array, up to 8 for a large one,
            and every core where scales are searched. The report never depends on it.

    Returns:
        A report, which is true if the blocks are sound. Its `exact` says whether the bytes are
        llama.cpp's, and its `explain()` why they are not.

    Raises:
        DataError: The sizes disagree, or `x` has a value that `encode` refuses, or `encode` does
            not write the type. A damaged block is reported, not raised.

    Example:
        >>> x = np.linspace(-1, 1, 64)
        >>> report = q8codec.check(x, q8codec.encode(x, method="refined"))
        >>> report.ok, report.exact
        (True, False)
        >>> q8codec.check(x, q8codec.encode(x, type="Q4_0")).exact
        True
    """
    values, (packed, format) = as_values(x), as_packed(data, type)
    if format is not q8_0:
        packer = packer_for(format.name, weighted=importance is not None)
        if importance is not None:
            columns = importance_for(values.shape, importance, format.block_values)
            packer = packer._replace(importance=columns)
        return _check_rounding(packer, values, packed, threads)
    report = _check_q8_0(values, packed, threads)
    if importance is None:
        return report
    ours = encode(values, pad=True, importance=importance, threads=threads)
    return as_exact(report) if np.array_equal(ours.ravel(), packed.ravel()) else report
