"""The verdict on blocks of any type but Q8_0, from their decoded values beside those of ours.

Where the importances are known, `another_build` has the rule. Where they are not, only damage that
no importances could explain is looked for. spec/roundings.md states both.
"""

import math
from collections.abc import Callable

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
from q8codec.judging.tally import Blocks, Judgement, Tally

# What unknown importances can do, beside our encoding without any.
_MOST_NOISE = 4.0  # in the whole array: as much as one bit fewer gives
_NEGLIGIBLE_NOISE = 2.0**-14  # of its signal
_MOST_RESIZED = 1.5  # the root mean square of its decoded values, either way
_LOST_SIGNAL, _LOST_NOISE = 0.75, 16  # a block's noise, in its signal plus in our noise
_MAY_UNDERFLOW = 2.0**-24  # the mean square of values whose scale may round to zero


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

    figures = _total(theirs.signal), _total(theirs.noise), float(theirs.worst.max())
    noise = np.nan_to_num(theirs.noise, nan=math.inf) if math.isinf(figures[1]) else theirs.noise
    sums, blocks = ErrorSums(run.source.values.size, *figures), unlike_blocks(format, packed, ours)
    found = Judgement(run.first, sums, (noise.max(), number_of(noise.argmax())), some(blocks))
    with np.errstate(all="ignore"):  # a damaged scale gives infinities and NaN
        if unknown_importances:
            errors, our_squares = measure(format, run.source, ours, with_squares=True)
            lost = some(blocks[_is_lost(format, theirs, errors)[blocks]], "lost")
            return found._replace(failing=lost, totals=(_total(errors.noise), squares, our_squares))
        if not blocks.size:
            return found
        return found._replace(
            failing=some(*_unlike_any_build(run, blocks, theirs.of(blocks), ours))
        )


class RoundingTally(Tally):
    def __init__(self, format: BlockFormat, shape: Shape) -> None:
        super().__init__()
        self._format, self._padded, self._totals = format, padded_shape(shape, format), np.zeros(3)

    def add(self, part: Judgement) -> None:
        super().add(part)
        self._totals += part.totals

    def _place(self, block: int) -> str:
        position = block * self._format.block_values
        return f"block {block}, which starts at {index_text(position, self._padded)}"

    def _beyond_any_importances(self) -> str | None:
        sums, (our_noise, squares, our_squares) = self.sums, self._totals.tolist()
        our_noise += sums.signal * _NEGLIGIBLE_NOISE
        if not our_squares or our_noise > sums.signal:  # ours is then no measure
            return None
        if sums.noise > _MOST_NOISE * our_noise:
            return f"its squared error is {sums.noise / our_noise:,.1f} times the usual"
        if not 1 / _MOST_RESIZED <= (size := math.sqrt(squares / our_squares)) <= _MOST_RESIZED:
            return f"its values are {size:.2g} times the usual size"
        return None

    def verdict(self) -> tuple[Blocks | None, str]:
        """If nothing fails, it says where the first difference is."""
        if self.failing:
            number, first, how = self.failing
            every = -(-self.sums.count // judged_values(self._format))
            share = f"{number:,} of its {every:,} blocks {'is' if number == 1 else 'are'}"
            return self.failing, f"{share} {how}; the first is {self._place(first)}"
        if self.differing and (excess := self._beyond_any_importances()):
            return self.differing, f"{excess}, which importances cannot explain"
        return None, self._place(self.differing.first) if self.differing else ""
