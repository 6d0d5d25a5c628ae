"""`check`: are these bytes a sound encoding of these values, and are they the reference's?"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from q8codec.codec.arrays import Array, Shape, as_bytes, as_values, decoded_shape
from q8codec.codec.decoding import byte_ranges
from q8codec.codec.encoding import value_ranges
from q8codec.codec.runs import require_buffers, unencodable
from q8codec.codec.threads import run_tasks, thread_count
from q8codec.formats.floats import Float
from q8codec.formats.q8_0.check import TOTALS, check_blocks
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_VALUES
from q8codec.jit.program import DONE

_CHECK_COST = 8  # for thread_count


@dataclass(frozen=True)
class CheckReport:
    """What `check` found. Blocks are numbered from 0, in C order. True when `ok`."""

    ok: bool  # every value is within its block's error bound
    exact: bool  # the bytes are those of llama.cpp's reference encoder
    max_error: float
    rmse: float
    snr_db: float
    worst_block: int | None  # the block that holds the largest error
    violations: int  # values beyond the bound
    first_violation: int | None  # the first block that holds one
    differing_blocks: int
    first_difference: int | None

    def __bool__(self) -> bool:
        return self.ok


class Totals(NamedTuple):
    """A run's first block, then the kernel's TOTALS for the run."""

    start: int
    signal: Array
    noise: Array
    max_error: float
    worst_block: int
    violations: int
    first_violation: int
    differing_blocks: int
    first_difference: int


def check_run(run: Array, form: Float, packed: Array, first: int, shape: Shape) -> Totals:
    totals = np.empty(1, TOTALS)
    count = require_buffers(run, BLOCK_VALUES * form.size, totals, 0)
    if packed.nbytes < count * BLOCK_BYTES or not packed.flags.c_contiguous:
        raise ValueError(f"the check needs {count} contiguous blocks")
    stop = check_blocks.variant(form=form)(run, packed, totals, count)
    if stop != DONE:
        raise unencodable(run, form, stop, first, shape)
    return Totals(first // BLOCK_VALUES, *totals.item())


def signal_to_noise_db(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal / noise else -math.inf


class Tally:
    """Joins the totals of consecutive runs."""

    def __init__(self) -> None:
        self.signal = self.noise = self.max_error = 0.0
        self.violations = self.differing_blocks = 0
        self.worst_block: int | None = None
        self.first_violation: int | None = None
        self.first_difference: int | None = None

    def add(self, part: Totals) -> None:
        start, signal, noise, error, worst, violations, violation, differing, difference = part
        error = math.inf if math.isnan(error) else error
        self.signal += sum(signal.tolist())
        self.noise += sum(noise.tolist()) if math.isfinite(error) else error
        if self.worst_block is None or error > self.max_error:
            self.max_error, self.worst_block = error, start + worst
        if violations and not self.violations:
            self.first_violation = start + violation
        if differing and not self.differing_blocks:
            self.first_difference = start + difference
        self.violations += violations
        self.differing_blocks += differing

    def report(self, values: int) -> CheckReport:
        return CheckReport(
            ok=not self.violations,
            exact=not self.differing_blocks,
            max_error=self.max_error,
            rmse=math.sqrt(self.noise / max(values, 1)),
            snr_db=signal_to_noise_db(self.signal, self.noise),
            worst_block=self.worst_block,
            violations=self.violations,
            first_violation=self.first_violation,
            differing_blocks=self.differing_blocks,
            first_difference=self.first_difference,
        )


def check(x: Any, data: Any, *, threads: int | None = None) -> CheckReport:
    """Compare values with Q8_0 bytes, in one pass. Rows may have been padded."""
    values, packed = as_values(x), as_bytes(data)
    shape = decoded_shape(packed.shape, values.shape)
    (ranges, form), source = value_ranges(values), byte_ranges(packed)
    step = ranges.step(BLOCK_VALUES)

    def check_range(start: int) -> Totals:
        begin, end = (n // BLOCK_VALUES * BLOCK_BYTES for n in (start, start + step))
        run = ranges.read(start, start + step)
        return check_run(run, form, source.read(begin, end), start, shape)

    tally, workers = Tally(), thread_count(threads, values.size * _CHECK_COST)
    run_tasks(check_range, range(0, ranges.size, step), workers, tally.add)
    return tally.report(values.size)
