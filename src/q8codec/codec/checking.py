"""`check`: are these bytes a sound encoding of these values, and are they the reference's?"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from q8codec.codec.array_types import Packed, Values
from q8codec.codec.arrays import Array, Shape, as_bytes, as_values, decoded_shape, form_of
from q8codec.codec.comparing import ErrorFigures, ErrorSums, signal_to_noise_db
from q8codec.codec.decoding import flat_bytes
from q8codec.codec.encoding import flat_values
from q8codec.codec.evidence import Evidence, copy_blocks, describe_block, diagnose_blocks
from q8codec.codec.packer import packer_for
from q8codec.codec.runs import require_buffers
from q8codec.codec.threads import run_tasks, thread_count
from q8codec.errors import Q8Error
from q8codec.formats.floats import Float
from q8codec.formats.q8_0.check import TOTALS, check_blocks
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_VALUES
from q8codec.jit.program import DONE

BLOCKS_TO_KEEP = 256  # for a diagnosis
_ORDINARY_BLOCKS = 16  # kept beside those that differ, because they rule variants out
_CHECK_COST = 8  # for thread_count
_SMALL = 1 << 17  # values, for which cutting pieces would cost a good part of the time


@dataclass(frozen=True)
class CheckReport:
    """What `check` found. It is true when `ok`. Blocks are numbered from 0, in C order.

    Attributes:
        ok: Every value is within its block's error bound.
        exact: The bytes are those of llama.cpp's reference encoder.
        max_error: The largest absolute error of a decoded value.
        rmse: The root of the mean squared error.
        snr_db: The ratio of signal to noise, in decibels.
        worst_block: The block that holds the largest error. None if there are no blocks.
        violations: How many values are beyond the bound.
        first_violation: The first block that holds one, or None.
        differing_blocks: How many blocks are not the reference's.
        first_difference: The first of them, or None.

    Example:
        >>> x = np.linspace(-1, 1, 64)
        >>> q8codec.check(x, q8codec.encode(x))
        <CheckReport: exact; max error 0.00..., RMSE 0.00..., SNR 4... dB>
    """

    ok: bool
    exact: bool
    max_error: float
    rmse: float
    snr_db: float
    worst_block: int | None
    violations: int
    first_violation: int | None
    differing_blocks: int
    first_difference: int | None
    _evidence: list[Evidence] = field(default_factory=list, compare=False)

    def __bool__(self) -> bool:
        return self.ok

    def explain(self) -> str:
        """Say how the bytes differ from the reference's, and name the mistake if it is known.

        Returns:
            The verdict and, unless the bytes are exact, two more lines. One shows the first block
            that is beyond the bound, or else the first that differs. The other names the known
            variant of the encoder that reproduces a sample of the blocks, or says that none does.
        """
        number = self.first_difference if self.first_violation is None else self.first_violation
        if number is None:
            return "the bytes are those of llama.cpp's reference"
        block = f"block {number}: {describe_block(self._evidence, number)}"
        return "\n".join([self._verdict, block, str(diagnose_blocks(self._evidence))])

    @property
    def _verdict(self) -> str:
        if not self.ok:
            return f"FAILED; values beyond the bound: {self.violations:,}"
        differing = f"within the bound; blocks unlike the reference's: {self.differing_blocks:,}"
        return "exact" if self.exact else differing

    def __repr__(self) -> str:
        figures = ErrorFigures(self.max_error, self.rmse, self.snr_db)
        return f"<CheckReport: {self._verdict}; {figures}>"


def explain_together(reports: list[CheckReport]) -> str | None:
    """One diagnosis for arrays that one encoder wrote. None if they are all exact."""
    evidence = [part for report in reports for part in report._evidence]
    return str(diagnose_blocks(evidence)) if evidence else None


def unfinished(examined: int, planned: int, what: str) -> Q8Error:
    return Q8Error(f"there is no verdict: {examined:,} of the {planned:,} {what} were examined")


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
        if sums.count != values + padding:
            raise unfinished(sums.count, values + padding, "values")
        return CheckReport(
            not self._violations,
            not self._differing_blocks,
            sums.max_error,
            math.sqrt(sums.noise / max(values, 1)),
            signal_to_noise_db(sums.signal, sums.noise),
            self._worst_block,
            self._violations,
            self._first_violation,
            self._differing_blocks,
            self._first_difference,
            self._evidence,
        )


def check(x: Values, data: Packed, *, threads: int | None = None) -> CheckReport:
    """Hold Q8_0 bytes against the values that they were made from, in one pass.

    The bound that each value must meet is a little more than half its block's scale. A scale counts
    only up to twice the least that holds the block, so a coarse one cannot excuse its own error.

    Args:
        x: The values, in any form that `encode` takes.
        data: Their blocks, in any form that `decode` takes. Rows may have been padded.
        threads: The number of threads. By default, one for a small array and up to 8 for a large
            one. The report never depends on it.

    Returns:
        A report, which is true if every value is within the bound. Its `exact` says whether the
        bytes are llama.cpp's, and its `explain()` why they are not.

    Raises:
        DataError: The sizes disagree, or `x` has a value that `encode` refuses. A damaged block is
            reported, not raised.

    Example:
        >>> x = np.linspace(-1, 1, 64)
        >>> report = q8codec.check(x, q8codec.encode(x, method="refined"))
        >>> report.ok, report.exact
        (True, False)
    """
    values, packed = as_values(x), as_bytes(data)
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
