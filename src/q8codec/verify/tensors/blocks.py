"""The verifications of a quantized tensor against the values that it was made from."""

import math
from typing import NamedTuple

from q8codec.codec.comparing import ErrorSums, compare_runs, same_bytes, signal_to_noise_db
from q8codec.codec.packer import Packer
from q8codec.codec.runs import index_text
from q8codec.errors import DataError, naming, placed
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.types import Q8_0
from q8codec.files.walk import Scratch
from q8codec.judging.checking import Tally, Totals, check_run
from q8codec.judging.report import as_exact
from q8codec.judging.roundings import Judgement, RoundingTally, inexcusable, judge_run
from q8codec.verify.report import Status, TensorReport
from q8codec.verify.tensors.floors import FLOORS, RegionRule
from q8codec.verify.tensors.verification import IN_THE_SOURCE, Misses, Verification, report_on


class _Checked(NamedTuple):
    totals: Totals
    damage: str | None
    is_ours: bool  # it has the reference's bytes, or those that the importance matrix gives


class WithinBound(Verification[_Checked]):
    """Q8_0 against the error bound, and against our bytes."""

    def __init__(
        self, tensor: StoredTensor, source: StoredTensor, blocks_to_keep: int, packer: Packer | None
    ) -> None:
        """`packer` is the one that an importance matrix gives this tensor."""
        super().__init__(tensor, source)
        self._tally, self._packer, self._is_ours = Tally(blocks_to_keep), packer, True
        self._damage: str | None = None

    def examine(self, piece: Piece, scratch: Scratch) -> _Checked:
        tensor, source = self.tensor, self.source
        data = tensor.read(piece, scratch.take)
        try:
            run, form = source.encodable(
                source.read(piece, scratch.take), piece.first, scratch.take
            )
            packed, sample = tensor.items(data), self._tally.has_room
            totals = check_run(run, form, packed, piece.first, tensor.shape, sample=sample)
        except DataError as error:
            raise placed(error, IN_THE_SOURCE) from None
        is_ours = not totals.differing_blocks
        if self._packer and not is_ours:
            ours = scratch.take(packed.size)
            self._packer.pack(run, form, ours, piece.first, tensor.shape)
            is_ours = same_bytes(packed, ours)
        # Not raised: a misplaced scale can be NaN, and the totals may still name that mistake.
        try:
            if totals.violations:
                tensor.require_finite(data, piece.first)
        except DataError as damage:
            return _Checked(totals, str(damage), is_ours)
        return _Checked(totals, None, is_ours)

    def _in(self, finding: _Checked) -> Misses:
        totals = finding.totals
        return Misses(totals.violations, 0 if finding.is_ours else totals.differing_blocks)

    def add(self, piece: Piece, finding: _Checked) -> None:
        self._tally.add(finding.totals)
        self._damage = self._damage or finding.damage
        self._is_ours &= finding.is_ours

    def _block_text(self, number: int) -> str:
        place = index_text(number * Q8_0.block_values, self.tensor.shape)
        return f"block {number}, which starts at {place}: {self._tally.describe(number)}"

    def verdict(self) -> TensorReport:
        check = self._tally.report(self.tensor.size)
        if check.first_violation is not None:
            first = self._block_text(check.first_violation)
            detail = f"{check.violations:,} values are beyond the bound, first in {first}"
            return report_on(self.tensor, "failed", self._damage or detail, check)
        if check.first_difference is not None and not self._is_ours:
            detail = self._block_text(check.first_difference)
            return report_on(self.tensor, "within bound", detail, check)
        return report_on(self.tensor, "exact", None, as_exact(check))


class Rounding(Verification[Judgement]):
    """Another type that we encode, against our bytes and the rule in codec/roundings.py."""

    def __init__(self, tensor: StoredTensor, source: StoredTensor, packer: Packer) -> None:
        super().__init__(tensor, source)
        self._packer, self._tally = packer, RoundingTally(packer, tensor.shape)
        self.cost = packer.cost
        if packer.encoder.whole_rows:
            self.unit = packer.unit(tensor.shape)

    def examine(self, piece: Piece, scratch: Scratch) -> Judgement:
        tensor, source, take = self.tensor, self.source, scratch.take
        data = tensor.read(piece, take)
        with naming(IN_THE_SOURCE):
            values = source.encodable(source.read(piece, take), piece.first, take)
            packed = tensor.items(data)
            found = judge_run(self._packer, values, packed, piece.first, tensor.shape, take)
        if math.isinf(found.sums.noise):
            tensor.require_finite(data, piece.first)  # which names the scale and its byte
        return found

    def _in(self, finding: Judgement) -> Misses:
        differing = sum(blocks.number for blocks in finding.differing.values())
        return Misses(inexcusable(self._packer.format, finding), differing)

    def add(self, piece: Piece, finding: Judgement) -> None:
        self._tally.add(finding)

    def verdict(self) -> TensorReport:
        check = self._tally.report()
        status: Status = "exact" if check.exact else "rounding" if check.ok else "failed"
        return report_on(self.tensor, status, self._tally.finding or None, check)


class _Regions(NamedTuple):
    sums: ErrorSums
    failing: int
    first_failure: str | None


class AboveFloor(Verification[_Regions]):
    """A type that we do not encode, against the floor of the whole and that of each region."""

    def __init__(self, tensor: StoredTensor, source: StoredTensor, *, weighted: bool) -> None:
        super().__init__(tensor, source)
        self._rule = RegionRule(FLOORS[tensor.type], tensor.type.block_values, weighted=weighted)
        self._sums, self._failing = ErrorSums(), 0
        self._first_failure: str | None = None

    def examine(self, piece: Piece, scratch: Scratch) -> _Regions:
        tensor, rule = self.tensor, self._rule
        stored = tensor.encodable(tensor.read(piece, scratch.take), piece.first, scratch.take)
        with naming(IN_THE_SOURCE):
            data = self.source.read(piece, scratch.take)
            source = self.source.encodable(data, piece.first, scratch.take)
            errors = compare_runs(source, stored, rule.size)
            if not math.isfinite(errors.total.signal):
                self.source.require_finite(data, piece.first)
                raise DataError("a value is too large for float32")
        failing = rule.failing(errors, source, stored)
        if not failing.size:
            return _Regions(errors.total, 0, None)
        first = int(failing[0])
        place = index_text(piece.first + first * rule.size, tensor.shape)
        snr = signal_to_noise_db(errors.signal[first], errors.noise[first])
        return _Regions(errors.total, failing.size, f"{place}, with {snr:.1f} dB")

    def add(self, piece: Piece, finding: _Regions) -> None:
        self._sums.add(finding.sums)
        self._failing += finding.failing
        self._first_failure = self._first_failure or finding.first_failure

    def verdict(self) -> TensorReport:
        floor, sums, kind = self._rule.floor, self._sums, self.tensor.type
        error, detail = sums.figures(), None
        if not floor.allows(floor.tensor_db, sums.signal, sums.noise, sums.count):
            detail = f"its SNR is {error.snr_db:.1f} dB, and {kind}'s floor is {floor.tensor_db} dB"
        elif self._failing:
            detail = (
                f"of its regions of {self._rule.size} values, {self._failing:,} fell below {kind}'s"
                f" floor of {floor.region_db} dB; the first is at {self._first_failure}"
            )
        return report_on(self.tensor, "failed" if detail else "above floor", detail, None, error)
