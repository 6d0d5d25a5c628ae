"""The verdict on blocks of any type but Q8_0, from their decoded values beside those of ours.

Where the importances are known, `another_build` has the rule. Where they are not, only damage that
no importances could explain is looked for. spec/roundings.md states both.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from q8codec.codec.arrays import BYTE, Array, Shape
from q8codec.codec.comparing import ErrorSums, FloatRun
from q8codec.codec.runs import index_text, padded_shape
from q8codec.formats.format import BlockFormat
from q8codec.judging.another_build import differ_too_often, worse_than_ours
from q8codec.judging.block_errors import (
    Errors,
    Run,
    in_rows,
    judged_bytes,
    judged_values,
    measure,
    unlike_blocks,
)
from q8codec.judging.report import CheckReport, require_all_examined

# What unknown importances can do, beside our encoding without any.
_MOST_NOISE = 4.0  # in the whole array: as much as one bit fewer gives
_NEGLIGIBLE_NOISE = 2.0**-14  # of its signal
_MOST_RESIZED = 1.5  # the root mean square of its decoded values, either way
_LOST_SIGNAL, _LOST_NOISE = 0.75, 16  # a block's noise, in its signal plus in our noise
_MAY_UNDERFLOW = 2.0**-24  # the mean square of values whose scale may round to zero


class Blocks(NamedTuple):
    """Some of an array's blocks, and what is true of them."""

    number: int
    first: int
    finding: str = ""


@dataclass(slots=True)
class Judgement:
    """What was found in a run that starts at position `first` of its array."""

    first: int
    sums: ErrorSums
    worst: tuple[float, int]  # a block's noise, and its number
    differing: Blocks | None = None
    failing: Blocks | None = None
    # For unknown importances: our noise, and the squares of their decoded values and of ours.
    totals: tuple[float, float, float] = (0, 0, 0)


def _total(figures: Array) -> float:
    total = float(figures.sum(dtype=np.float64))
    return math.inf if math.isnan(total) else total


def _is_lost(format: BlockFormat, theirs: Errors, ours: Errors) -> Array:
    """Importances may give up a block's largest value, but not the rest of it as well."""
    signal, noise, worst = theirs
    is_kept = noise - worst**2 <= _LOST_SIGNAL * signal + _LOST_NOISE * ours.noise
    is_zeros = (noise == signal) & (signal > _MAY_UNDERFLOW * judged_values(format))
    return np.asarray(~is_kept | is_zeros & (ours.noise < signal))


def _unlike_any_build(run: Run, blocks: Array, theirs: Errors, ours: Array) -> tuple[Array, str]:
    format, (values, form) = run.packer.format, run.source
    source = FloatRun(in_rows(values, judged_values(format)).take(blocks, axis=0), form)
    errors, _ = measure(format, source, in_rows(ours, judged_bytes(format)).take(blocks, axis=0))
    if differ_too_often(run, blocks, theirs, errors):
        return blocks, "rounded from other values or with other importances"
    return worse_than_ours(run, blocks, theirs, errors), "too far from the source"


def judge_run(
    run: Run,
    packed: Array,
    take: Callable[[int], Array] = lambda size: np.empty(size, BYTE),
    *,
    unknown_importances: bool = False,
) -> Judgement:
    """Raises DataError for a value that the packer refuses. Damage to `packed` is a finding."""
    format, ours = run.packer.format, take(packed.size)
    run.packer.pack(*run.source, ours, run.first, run.shape)
    theirs, squares = measure(format, run.source, packed, with_squares=unknown_importances)

    def some(blocks: Array, finding: str = "") -> Blocks | None:
        return Blocks(blocks.size, number_of(blocks[0]), finding) if blocks.size else None

    def number_of(block: int | np.intp) -> int:
        return run.first // format.block_values + int(block) * format.blocks_at_once

    totals = _total(theirs.signal), _total(theirs.noise), float(theirs.worst.max())
    worst = np.nan_to_num(theirs.noise, nan=math.inf) if math.isinf(totals[1]) else theirs.noise
    sums, blocks = ErrorSums(run.source.values.size, *totals), unlike_blocks(format, packed, ours)
    found = Judgement(
        run.first, sums, (float(worst.max()), number_of(worst.argmax())), some(blocks)
    )
    with np.errstate(all="ignore"):  # a damaged scale gives infinities and NaN
        if unknown_importances:
            errors, our_squares = measure(format, run.source, ours, with_squares=True)
            found.totals = _total(errors.noise), squares, our_squares
            lost = blocks[_is_lost(format, theirs, errors)[blocks]]
            found.failing = some(lost, "lost")
        elif blocks.size:
            found.failing = some(*_unlike_any_build(run, blocks, theirs.of(blocks), ours))
    return found


def _joined(earlier: Blocks | None, later: Blocks | None) -> Blocks | None:
    if earlier and later:
        return earlier._replace(number=earlier.number + later.number)
    return earlier or later


class RoundingTally:
    """Joins the judgements of an array's runs, which must come in order, and gives the verdict."""

    def __init__(self, format: BlockFormat, shape: Shape) -> None:
        self._format, self._shape, self._padded = format, shape, padded_shape(shape, format)
        self._sums, self._totals = ErrorSums(), np.zeros(3)
        self._worst: tuple[float, int] | None = None
        self._differing: Blocks | None = None
        self._failing: Blocks | None = None

    def add(self, part: Judgement) -> None:
        if part.first != self._sums.count:
            return  # a run out of turn is not counted, so `report` will refuse
        self._sums.add(part.sums)
        self._totals += part.totals
        if self._worst is None or part.worst[0] > self._worst[0]:
            self._worst = part.worst
        self._differing = _joined(self._differing, part.differing)
        self._failing = _joined(self._failing, part.failing)

    def _place(self, block: int) -> str:
        position = block * self._format.block_values
        return f"block {block}, which starts at {index_text(position, self._padded)}"

    def _beyond_any_importances(self) -> str | None:
        sums, (our_noise, squares, our_squares) = self._sums, self._totals.tolist()
        our_noise += sums.signal * _NEGLIGIBLE_NOISE
        if not our_squares or our_noise > sums.signal:  # ours is then no measure
            return None
        if sums.noise > _MOST_NOISE * our_noise:
            return f"its squared error is {sums.noise / our_noise:,.1f} times the usual"
        if not 1 / _MOST_RESIZED <= (size := math.sqrt(squares / our_squares)) <= _MOST_RESIZED:
            return f"its values are {size:.2g} times the usual size"
        return None

    def _violations(self) -> Blocks | None:
        if self._failing:
            number, first, how = self._failing
            every = -(-self._sums.count // judged_values(self._format))
            share = f"{number:,} of its {every:,} blocks {'is' if number == 1 else 'are'}"
            return Blocks(number, first, f"{share} {how}; the first is {self._place(first)}")
        if self._differing and (excess := self._beyond_any_importances()):
            return self._differing._replace(finding=f"{excess}, which importances cannot explain")
        return None

    @property
    def finding(self) -> str:
        """What fails or, if nothing does, where the first difference is. Empty if it is exact."""
        if violations := self._violations():
            return violations.finding
        return self._place(self._differing.first) if self._differing else ""

    def report(self) -> CheckReport:
        """There is a report only if all the array's values and its rows' padding were checked."""
        require_all_examined(self._sums, math.prod(self._padded))
        violations, differing = self._violations(), self._differing
        return CheckReport(
            **vars(self._sums.figures(self._sums.count - math.prod(self._shape))),
            ok=not violations,
            exact=not differing,
            worst_block=self._worst[1] if self._worst else None,
            violations=violations.number if violations else 0,
            first_violation=violations.first if violations else None,
            differing_blocks=differing.number if differing else 0,
            first_difference=differing.first if differing else None,
            _finding=self.finding,
        )
