"""An examination that ends in a verdict on one tensor."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from q8codec.codec.arrays import Array
from q8codec.codec.comparing import ErrorFigures
from q8codec.codec.runs import index_text
from q8codec.errors import DataError
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.walk import Scratch
from q8codec.judging.report import CheckReport
from q8codec.verify.report import Status, TensorReport
from q8codec.verify.tensors.examination import Examination, Finding

IN_THE_SOURCE = "in the source"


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
