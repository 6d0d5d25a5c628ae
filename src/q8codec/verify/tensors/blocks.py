"""The checks of a quantized tensor against the values that it was made from."""

import math
from typing import NamedTuple

from q8codec.codec.arrays import Array
from q8codec.codec.packer import Packer
from q8codec.codec.runs import index_text
from q8codec.errors import DataError, naming, placed
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.types import Q8_0
from q8codec.files.walk import Scratch
from q8codec.judging.block_errors import Run, judged_values, unlike_blocks
from q8codec.judging.checking import check_run
from q8codec.judging.evidence import describe_block
from q8codec.judging.report import as_exact
from q8codec.judging.roundings import RoundingTally, judge_run
from q8codec.judging.tally import Judgement, Tally
from q8codec.verify.report import Status, TensorReport
from q8codec.verify.tensors.check import IN_THE_SOURCE, TensorCheck, report_on


class _Checked(NamedTuple):
    totals: Judgement
    damage: str | None
    unlike: int  # blocks that are not the packer's


class WithinBound(TensorCheck[_Checked]):
    """Q8_0 against the error bound, and against our bytes."""

    def __init__(
        self, tensor: StoredTensor, source: StoredTensor, packer: Packer, blocks_to_keep: int
    ) -> None:
        super().__init__(tensor, source)
        self._tally, self._packer, self._is_ours = Tally(blocks_to_keep), packer, True
        self._damage: str | None = None
        self.cost = packer.cost

    def examine(self, piece: Piece, scratch: Scratch) -> _Checked:
        tensor, source = self.tensor, self.source
        data = tensor.read(piece, scratch.take)
        try:
            run, form = source.encodable(
                source.read(piece, scratch.take), piece.first, scratch.take
            )
            packed, sample = tensor.items(data), self._tally.room > 0
            totals = check_run(run, form, packed, piece.first, tensor.shape, sample=sample)
        except DataError as error:
            raise placed(error, IN_THE_SOURCE) from None
        unlike = totals.differing.number if totals.differing else 0  # from the reference's
        if self._packer.encoder.method != "reference":
            ours = scratch.take(packed.size)
            self._packer.pack(run, form, ours, piece.first, tensor.shape)
            unlike = unlike_blocks(self._packer.format, packed, ours).size
        # Not raised: a misplaced scale can be NaN, and the totals may still name that mistake.
        try:
            if totals.failing:
                tensor.require_finite(data, piece.first)
        except DataError as damage:
            return _Checked(totals, str(damage), unlike)
        return _Checked(totals, None, unlike)

    def misses(self, piece: Piece, scratch: Scratch) -> float:
        found = self.work(piece, scratch)
        if isinstance(found, DataError):
            return math.inf
        return found.unlike * Q8_0.block_values / piece.size + bool(found.totals.failing)

    def add(self, piece: Piece, finding: _Checked) -> None:
        self._tally.add(finding.totals)
        self._damage = self._damage or finding.damage
        self._is_ours &= not finding.unlike

    def _block_text(self, number: int) -> str:
        place = index_text(number * Q8_0.block_values, self.tensor.shape)
        difference = describe_block(self._tally.evidence, number)
        return f"block {number}, which starts at {place}: {difference}"

    def verdict(self) -> TensorReport:
        check = self._tally.report(self.tensor.size)
        if check.first_violation is not None:
            first = self._block_text(check.first_violation)
            detail = f"{check.violations:,} values are beyond the bound, first in {first}"
            return report_on(self.tensor, "failed", self._damage or detail, check)
        if check.first_difference is not None and not self._is_ours:
            detail = self._block_text(check.first_difference)
            return report_on(self.tensor, "within bound", detail, check)
        method = "reference" if check.exact else "refined"
        return report_on(self.tensor, "exact", None, as_exact(check), method)


class Rounding(TensorCheck[Judgement]):
    """Any other type, against our bytes and the rule in judging/roundings.py."""

    def __init__(
        self, tensor: StoredTensor, source: StoredTensor, packer: Packer, *, is_unknown: bool
    ) -> None:
        """`is_unknown` says that the tensor may have followed importances that `packer` lacks."""
        super().__init__(tensor, source)
        self._packer, self._is_unknown = packer, is_unknown
        self._tally, self.cost = RoundingTally(packer.format, tensor.shape), packer.cost
        if packer.encoder.whole_rows:
            self.unit = packer.unit(tensor.shape)

    def _read(self, piece: Piece, scratch: Scratch) -> tuple[Run, Array]:
        source, take = self.source, scratch.take
        values = source.encodable(source.read(piece, take), piece.first, take)
        run = Run(self._packer, values, piece.first, self.tensor.shape)
        return run, self.tensor.read(piece, take)

    def examine(self, piece: Piece, scratch: Scratch) -> Judgement:
        with naming(IN_THE_SOURCE):
            run, data = self._read(piece, scratch)
            packed = self.tensor.items(data)
            found = judge_run(run, packed, scratch.take, unknown_importances=self._is_unknown)
        if found.failing:
            self.tensor.require_finite(data, piece.first)  # which names the scale and its byte
        return found

    def misses(self, piece: Piece, scratch: Scratch) -> float:
        format, ours = self._packer.format, scratch.take(self.tensor.type.bytes_in(piece.size))
        try:
            run, data = self._read(piece, scratch)
            self._packer.pack(*run.source, ours, run.first, run.shape)
        except DataError:
            return math.inf
        unlike = unlike_blocks(format, self.tensor.items(data), ours)
        return unlike.size * judged_values(format) / piece.size

    def add(self, piece: Piece, finding: Judgement) -> None:
        self._tally.add(finding)

    def verdict(self) -> TensorReport:
        check = self._tally.report(self.tensor.size)
        if check.exact:
            return report_on(self.tensor, "exact", None, check, "reference")
        inexact: Status = "plausible" if self._is_unknown else "rounding"
        return report_on(
            self.tensor, inexact if check.ok else "failed", self._tally.verdict()[1], check
        )
