"""The verdict on one tensor. Its type and its source's decide which examination it gets."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.check_report import CheckReport, as_exact
from q8codec.codec.checking import Tally, Totals, check_run
from q8codec.codec.comparing import (
    ErrorFigures,
    ErrorSums,
    compare_runs,
    same_bytes,
    signal_to_noise_db,
)
from q8codec.codec.packer import Packer, packer_for
from q8codec.codec.roundings import Judgement, RoundingTally, inexcusable, judge_run
from q8codec.codec.runs import index_text
from q8codec.codec.threads import MEMORY_BOUND
from q8codec.errors import DataError, naming, placed
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.types import BF16, F16, F32, Q8_0
from q8codec.files.walk import Scratch
from q8codec.formats.registry import ENCODED_FORMATS
from q8codec.verify.examination import (
    Examination,
    Finding,
    as_numbers,
    holds_numbers,
)
from q8codec.verify.floors import FLOORS, RegionRule
from q8codec.verify.holes import zero_probes
from q8codec.verify.report import Status, TensorReport
from q8codec.writing.plan import PlannedTensor

_IN_THE_SOURCE = "in the source"
_BF16_STEP = 2.0**-7  # of a value
_ERROR_OF_SUMS = 2.0**-21  # of the largest value nearby


class Misses(NamedTuple):
    """How far a piece is from what it should be, in counts that compare only with their like."""

    failing: float
    differing: float


def report_on(
    tensor: StoredTensor,
    status: Status,
    detail: str | None = None,
    check: CheckReport | None = None,
    error: ErrorFigures | None = None,
) -> TensorReport:
    if check is not None:
        error = ErrorFigures(check.max_error, check.rmse, check.snr_db)
    return TensorReport(tensor.name, tensor.type, tensor.shape, status, detail, check, error)


class Verification(Examination[Finding]):
    unit = 256  # every piece is a multiple of this, which holds whole blocks of any type

    def pieces(self) -> Iterable[Piece]:
        return self.tensor.pieces(self.unit)

    def piece_at(self, position: int, size: int = 0) -> Piece:
        """A piece that holds this position, as near to this size as it can be."""
        first, size = position - position % self.unit, max(size - size % self.unit, self.unit)
        return Piece(first, min(size, self.planned - first))

    def misses(self, piece: Piece, scratch: Scratch) -> Misses:
        """Examine a piece without recording it."""
        finding = self.work(piece, scratch)
        return Misses(math.inf, math.inf) if isinstance(finding, DataError) else self._in(finding)

    def _in(self, finding: Finding) -> Misses:
        return Misses(0, 0)

    def verdict(self) -> TensorReport:
        """The report, given that no piece failed."""
        raise NotImplementedError

    def report(self) -> TensorReport:
        return report_on(self.tensor, "failed", self.failure) if self.failure else self.verdict()

    def _read_finite(self, piece: Piece, scratch: Scratch) -> Array:
        data = self.tensor.read(piece, scratch.take)
        self.tensor.require_finite(data, piece.first)
        return data

    def _differs_at(self, position: int) -> DataError:
        is_sized = self.tensor.type.block_bytes
        place = index_text(position, self.tensor.shape) if is_sized else f"byte {position}"
        return DataError(f"differs from the source at {place}")


class Finite(Verification[list[int]]):
    """With no source: no NaN or infinity. It also notes where in the file to look for holes."""

    def __init__(self, tensor: StoredTensor) -> None:
        super().__init__(tensor, tensor)
        self.probes: list[int] = []

    def examine(self, piece: Piece, scratch: Scratch) -> list[int]:
        return zero_probes(self._read_finite(piece, scratch))

    def add(self, piece: Piece, finding: list[int]) -> None:
        if finding:
            start = self.tensor.offset + self.tensor.type.bytes_in(piece.first)
            self.probes += [start + offset for offset in finding]

    def verdict(self) -> TensorReport:
        return report_on(self.tensor, "finite")


class SameBytes(Verification[None]):
    """A copy of the source, or the source rounded to a float type."""

    def examine(self, piece: Piece, scratch: Scratch) -> None:
        tensor, kind = self.tensor, self.tensor.type
        data = self._read_finite(piece, scratch)
        planned = PlannedTensor(tensor.name, kind, self.source)
        try:
            expected = planned.produce(piece, scratch.take, tensor.big_endian)
        except DataError as error:
            raise placed(error, _IN_THE_SOURCE) from None
        if not same_bytes(data, expected):
            block = int((data != expected).argmax()) // (kind.block_bytes or 1)
            raise self._differs_at(piece.first + block * kind.block_values)

    def verdict(self) -> TensorReport:
        return report_on(self.tensor, "equal")


class SameNumbers(Verification[bool]):
    """The source's numbers in any other plain type, exactly or within a relative tolerance."""

    def __init__(self, tensor: StoredTensor, source: StoredTensor, tolerance: float) -> None:
        super().__init__(tensor, source)
        self._tolerance, self._is_equal = tolerance, True

    def examine(self, piece: Piece, scratch: Scratch) -> bool:
        stored = as_numbers(self.tensor, self._read_finite(piece, scratch), piece)
        with naming(_IN_THE_SOURCE):
            source = as_numbers(self.source, self.source.read(piece, scratch.take), piece)
        allowed = equal = stored == source
        if self._tolerance:
            allowed = np.isclose(stored, source, rtol=self._tolerance, atol=0)
        if not allowed.all():
            raise self._differs_at(piece.first + int(allowed.argmin()))
        return bool(equal.all())

    def add(self, piece: Piece, finding: bool) -> None:
        self._is_equal &= finding

    def verdict(self) -> TensorReport:
        return report_on(self.tensor, "equal" if self._is_equal else "close")


class SameMerge(Verification[bool]):
    """A float matrix of an adapter's merge, which may be PEFT's, and kept in BF16 since.

    Its sums ran in another order, and that shows where the base and the change nearly cancel.
    """

    def __init__(self, tensor: StoredTensor, source: StoredTensor) -> None:
        super().__init__(tensor, source)
        self._ours, self._is_equal = SameBytes(tensor, source), True

    def examine(self, piece: Piece, scratch: Scratch) -> bool:
        if not isinstance(self._ours.work(piece, scratch), DataError):
            return True
        stored = as_numbers(self.tensor, self._read_finite(piece, scratch), piece)
        with naming(_IN_THE_SOURCE):
            data = self.source.read(piece, scratch.take)
            self.source.require_finite(data, piece.first)
        source = as_numbers(self.source, data, piece)
        slack = _ERROR_OF_SUMS * np.abs(source).max()
        if not (allowed := np.isclose(stored, source, rtol=_BF16_STEP, atol=slack)).all():
            raise self._differs_at(piece.first + int(allowed.argmin()))
        return False

    def add(self, piece: Piece, finding: bool) -> None:
        self._is_equal &= finding

    def verdict(self) -> TensorReport:
        return report_on(self.tensor, "equal" if self._is_equal else "close")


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
            raise placed(error, _IN_THE_SOURCE) from None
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
        self.cost = max(packer.encoder.cost, MEMORY_BOUND)
        if packer.encoder.whole_rows:
            self.unit = packer.unit(tensor.shape)

    def examine(self, piece: Piece, scratch: Scratch) -> Judgement:
        tensor, source, take = self.tensor, self.source, scratch.take
        data = tensor.read(piece, take)
        with naming(_IN_THE_SOURCE):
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
        with naming(_IN_THE_SOURCE):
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


def _is_a_copy(tensor: StoredTensor, source: StoredTensor) -> bool:
    return tensor.type == source.type and tensor.nbytes == source.nbytes


def unchecked(tensor: StoredTensor, source: StoredTensor | None = None) -> TensorReport | None:
    """The report on a tensor that cannot be examined, and None for any other."""
    if source and _is_a_copy(tensor, source):
        return None
    if not holds_numbers(tensor):
        what = tensor.type.name
    elif source and not holds_numbers(source):
        what = f"its source's {source.type}"
    else:
        return None
    return report_on(tensor, "unchecked", f"{what} cannot be decoded, so it could not be checked")


def against(
    tensor: StoredTensor,
    source: StoredTensor,
    *,
    tolerance: float = 0,
    is_merged: bool = False,
    packer: Packer | None = None,
    weighted: bool = False,
    blocks_to_keep: int = 0,
) -> Verification[Any]:
    """The examination for a tensor that is not `unchecked`, and its source of the same shape.

    `packer` has the tensor's importances, if they are known. `weighted` says that it may have any.
    """
    kind = tensor.type
    if tolerance and kind.form:
        return SameNumbers(tensor, source, tolerance)
    if is_merged and kind in (F32, F16, BF16) and source.type == F32 and len(source.shape) > 1:
        return SameMerge(tensor, source)
    if _is_a_copy(tensor, source):
        return SameBytes(tensor, source)
    if kind == Q8_0:
        return WithinBound(tensor, source, blocks_to_keep, packer)
    if kind in ENCODED_FORMATS:
        return Rounding(tensor, source, packer or packer_for(kind))
    if kind.format:
        return AboveFloor(tensor, source, weighted=weighted)
    if kind in (F32, F16, BF16) and (source.form or source.type.format):
        return SameBytes(tensor, source)
    return SameNumbers(tensor, source, 0)
