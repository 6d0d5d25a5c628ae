"""The rule for the types beside Q8_0 that we encode. spec/roundings.md states it, with reasons.

A block with our bytes needs no more proof. Any other must be a rounding of its values, and together
they must be about as good as ours.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from q8codec.codec.arrays import BYTE, Array, Shape
from q8codec.codec.comparing import BlockErrors, ErrorSums, FloatRun
from q8codec.codec.packer import Packer
from q8codec.codec.runs import index_text, padded_shape, require_buffers
from q8codec.formats.compare import sum_block_errors
from q8codec.formats.format import BlockFormat
from q8codec.formats.judge import GRIDS, Flaw, judge_blocks
from q8codec.judging.report import CheckReport, require_all_examined

_MOST_ERROR = 2.0  # a typical block's squared error, as a multiple of ours
_NEGLIGIBLE_ERROR = 2.0**-15  # of a block's signal; Q6_K's error is ten times this
_CLOSE_SCALE = 0.005  # importances move most scales further than this share of themselves
_MOST_FLAT = 1 / 32  # the share of blocks in which importances may give up a group
_ENOUGH_BLOCKS = 8  # for a share or a mean to say anything
# The gravest first, since a block is described by one of its flaws.
_FLAWS = {
    Flaw.NOT_FINITE: "a scale is not finite",
    Flaw.FLAT_BLOCK: "its values are lost, as if its scale were zero",
    Flaw.FLAT_GROUP: "the values of a group are lost, as if its scale were zero",
    Flaw.OUT_OF_ORDER: "a larger value decodes to a smaller one",
    Flaw.MISFIT: "the scale does not fit the codes",
    Flaw.NOT_NEAREST: "a code is not the nearest under the stored scale",
}

_NO_OUTPUT = np.empty(0, BYTE)

Take = Callable[[int], Array]  # gives this many bytes to fill


class _Blocks(NamedTuple):
    """Some of an array's blocks."""

    number: int
    first: int


@dataclass(slots=True)
class Judgement:
    """What was found in a run, whose first block is number `start` of its array."""

    start: int
    sums: ErrorSums
    worst: tuple[float, int]  # a block's squared error, and its number
    rounded: int  # blocks that lose something but not all, so that two encoders can disagree
    differing: dict[Flaw, _Blocks] = field(default_factory=dict)  # by their flaws, if any
    rescaled: int = 0  # those of `rounded` whose scale is not close to ours
    log_excess: float = 0.0  # over those that differ, the sum of log(their error / ours)


def _blocks_in(format: BlockFormat, source: FloatRun, packed: Array) -> int:
    """Their number, if the two runs are fit for a kernel."""
    count = require_buffers(source.values, format.block_values * source.form.size, _NO_OUTPUT, 0)
    if packed.nbytes != count * format.block_bytes or not packed.flags.c_contiguous:
        raise ValueError(f"the check needs {count} contiguous blocks")
    return count


def errors_of(format: BlockFormat, source: FloatRun, packed: Array) -> BlockErrors:
    count = _blocks_in(format, source, packed)
    (signal, noise), largest = np.empty((2, count), np.float32), np.empty(1, np.float32)
    measure = sum_block_errors.variant(format=format, form=source.form)
    measure(source.values, packed, signal, noise, largest, count)
    all_signal, all_noise = (float(sums.sum(dtype=np.float64)) for sums in (signal, noise))
    total = ErrorSums(source.values.size, all_signal, all_noise, largest.item())
    return BlockErrors(signal, noise, total)


def flaws_of(format: BlockFormat, source: FloatRun, packed: Array) -> Array:
    """A byte of `Flaw`s for each block. It means nothing where a scale is not finite."""
    flaws = np.empty(_blocks_in(format, source, packed), BYTE)
    judge_blocks.variant(format=format, form=source.form)(source.values, packed, flaws, flaws.size)
    return flaws


def _differing_blocks(format: BlockFormat, a: Array, b: Array) -> Array:
    """Their numbers. Every type's block has an even number of bytes."""
    differs = np.zeros(a.size // format.block_bytes, bool)
    differs[np.flatnonzero(a.view("u2") != b.view("u2")) // (format.block_bytes // 2)] = True
    return np.flatnonzero(differs)


def _picked(run: Array, size: int, blocks: Array) -> Array:
    return run.reshape(-1, size).take(blocks, axis=0).reshape(-1)


def judge_run(
    packer: Packer,
    source: FloatRun,
    packed: Array,
    first: int,
    shape: Shape,
    take: Take = lambda size: np.empty(size, BYTE),
) -> Judgement:
    """Raises DataError for a value that the packer refuses. Damage to `packed` is a finding."""
    format, ours = packer.format, take(packed.size)
    packer.pack(*source, ours, first, shape)
    start, errors = first // format.block_values, errors_of(format, source, packed)
    if not math.isfinite(errors.total.noise):
        errors.noise[~np.isfinite(errors.noise)] = errors.total.noise = math.inf
    negligible, worst = errors.signal * _NEGLIGIBLE_ERROR, int(errors.noise.argmax())
    is_rounded = (errors.noise > negligible) & (errors.noise != errors.signal)
    found = Judgement(
        start,
        errors.total,
        (float(errors.noise[worst]), start + worst),
        int(np.count_nonzero(is_rounded)),
    )
    blocks = _differing_blocks(format, packed, ours)
    if not blocks.size:
        return found

    source = FloatRun(_picked(source.values, format.block_values, blocks), source.form)
    flaws = flaws_of(format, source, _picked(packed, format.block_bytes, blocks))
    flaws[np.isinf(errors.noise[blocks])] = Flaw.NOT_FINITE
    for kind, count in enumerate(np.bincount(flaws).tolist()):
        if count:
            earliest = blocks[(flaws == kind).argmax()]
            found.differing[Flaw(kind)] = _Blocks(count, start + int(earliest))
    scale, our_scale = (
        data.view(format.dtype)["scale"][blocks].astype(np.float32) for data in (packed, ours)
    )
    with np.errstate(invalid="ignore"):  # a damaged scale may be a signalling NaN
        is_rescaled = np.abs(scale - our_scale) > np.abs(our_scale) * _CLOSE_SCALE
    found.rescaled = int(np.count_nonzero(is_rounded[blocks] & is_rescaled))
    our_noise = errors_of(format, source, _picked(ours, format.block_bytes, blocks)).noise
    least = negligible[blocks] + np.finfo(np.float32).tiny
    excess = np.log(errors.noise[blocks] + least) - np.log(our_noise + least)
    found.log_excess = float(excess.sum())
    return found


def inexcusable(format: BlockFormat, found: Judgement) -> int:
    """How many of a run's blocks fail, whatever the rest of the array is like."""
    unexcused = ~Flaw(GRIDS[format.name].excused)
    return sum(blocks.number for flaws, blocks in found.differing.items() if flaws & unexcused)


class RoundingTally:
    """Joins the judgements of an array's runs, which must come in order, and gives the verdict."""

    def __init__(self, packer: Packer, shape: Shape) -> None:
        self._packer, self._shape = packer, shape
        self._padded = padded_shape(shape, packer.format)
        self._sums, self._log_excess = ErrorSums(), 0.0
        self._worst: tuple[float, int] | None = None
        self._rounded = self._rescaled = 0
        self._counts = Counter[Flaw]()  # of the blocks that differ, by their flaws
        self._firsts: dict[Flaw, int] = {}

    def add(self, part: Judgement) -> None:
        if part.start * self._packer.format.block_values != self._sums.count:
            return  # a run out of turn is not counted, so `report` will refuse
        self._sums.add(part.sums)
        if self._worst is None or part.worst[0] > self._worst[0]:
            self._worst = part.worst
        self._rounded += part.rounded
        self._rescaled += part.rescaled
        self._log_excess += part.log_excess
        for flaws, blocks in part.differing.items():
            self._counts[flaws] += blocks.number
            self._firsts.setdefault(flaws, blocks.first)

    def _blocks_with(self, flaw: Flaw) -> int:
        return sum(count for flaws, count in self._counts.items() if flaw in flaws)

    def _excused(self) -> int:
        """Only importances excuse a flaw, and only while the blocks look as if they follow some."""
        quarter = self._rounded / 4
        is_plain = not self._packer.importance and self._rescaled < quarter
        is_widespread = (
            self._blocks_with(Flaw.NOT_NEAREST) > 3 * quarter
            or self._blocks_with(Flaw.FLAT_GROUP) > self._rounded * _MOST_FLAT + 1
        )
        if self._rounded >= _ENOUGH_BLOCKS and (is_plain or is_widespread):
            return 0
        return GRIDS[self._packer.format.name].excused

    def _place(self, block: int) -> str:
        position = block * self._packer.format.block_values
        return f"block {block}, which starts at {index_text(position, self._padded)}"

    def _violations(self) -> tuple[_Blocks, str] | None:
        """The blocks that break the rule, and how."""
        excused, differing = self._excused(), self._counts.total()
        if flawed := [flaws for flaws in self._counts if flaws & ~Flaw(excused)]:
            count = sum(self._counts[flaws] for flaws in flawed)
            earliest = min(flawed, key=self._firsts.__getitem__)
            first, how = self._firsts[earliest], next(_FLAWS[f] for f in _FLAWS if f in earliest)
            all_blocks = self._sums.count // self._packer.format.block_values
            share = f"{count:,} of its {all_blocks:,} blocks {'is' if count == 1 else 'are'}"
            finding = f"{share} no rounding of the source; in {self._place(first)}, {how}"
            return _Blocks(count, first), finding
        if differing >= _ENOUGH_BLOCKS and self._log_excess > differing * math.log(_MOST_ERROR):
            return _Blocks(differing, min(self._firsts.values())), (
                f"its {differing:,} blocks that are not the reference's typically have"
                f" {math.exp(self._log_excess / differing):,.1f} times its squared error"
            )
        return None

    @property
    def finding(self) -> str:
        """What fails or, if nothing does, where the first difference is. Empty if it is exact."""
        if violations := self._violations():
            return violations[1]
        return self._place(min(self._firsts.values())) if self._firsts else ""

    def report(self) -> CheckReport:
        """There is a report only if all the array's values and its rows' padding were checked."""
        require_all_examined(self._sums, math.prod(self._padded))
        violations = self._violations()
        return CheckReport(
            **vars(self._sums.figures(self._sums.count - math.prod(self._shape))),
            ok=not violations,
            exact=not self._counts,
            worst_block=self._worst[1] if self._worst else None,
            violations=violations[0].number if violations else 0,
            first_violation=violations[0].first if violations else None,
            differing_blocks=self._counts.total(),
            first_difference=min(self._firsts.values(), default=None),
            _finding=self.finding,
        )
