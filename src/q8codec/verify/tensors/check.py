"""The job that holds one tensor against its source, and ends in a report on it."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from q8codec.codec.arrays import Array
from q8codec.codec.comparing import ErrorFigures
from q8codec.codec.runs import widened
from q8codec.errors import DataError
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.types import C64
from q8codec.files.walk import Job, Scratch
from q8codec.judging.report import CheckReport
from q8codec.verify.report import Status, TensorReport

Finding = TypeVar("Finding")

IN_THE_SOURCE = "in the source"


def report_on(
    tensor: StoredTensor,
    status: Status,
    detail: str | None = None,
    check: CheckReport | None = None,
    method: str | None = None,
) -> TensorReport:
    error = None if check is None else ErrorFigures(check.max_error, check.rmse, check.snr_db)
    return TensorReport(
        tensor.name, tensor.type, tensor.shape, status, detail, check, error, method=method
    )


class TensorCheck(Job[Finding | DataError], Generic[Finding]):
    """`examine` looks at a piece, `add` takes its findings in order, and `verdict` sums them up.

    Bad data is a finding here, not an error: the first DataError of `examine` becomes `failure`.
    """

    unit = 256  # every piece is a multiple of this, which holds whole blocks of any type

    def __init__(self, tensor: StoredTensor, source: StoredTensor) -> None:
        super().__init__(tensor, source)
        self.source = source
        self.failure: str | None = None
        self.failed_piece: Piece | None = None

    def examine(self, piece: Piece, scratch: Scratch) -> Finding:
        raise NotImplementedError

    def add(self, piece: Piece, finding: Finding) -> None:
        pass

    def verdict(self) -> TensorReport:
        """The report, given that no piece failed."""
        raise NotImplementedError

    def misses(self, piece: Piece, scratch: Scratch) -> float:
        """How unlike the expected bytes a sample is: 0 if it has them, 1 or more if it has none."""
        return float(isinstance(self.work(piece, scratch), DataError))

    def pieces(self) -> Iterable[Piece]:
        return self.tensor.pieces(self.unit)

    def work(self, piece: Piece, scratch: Scratch) -> Finding | DataError:
        try:
            return self.examine(piece, scratch)
        except DataError as error:
            return error.with_traceback(None)

    def record(self, piece: Piece, finding: Finding | DataError) -> None:
        if isinstance(finding, DataError):
            self.failure = self.failure or str(finding)
            self.failed_piece = self.failed_piece or piece
        else:
            self.add(piece, finding)

    def report(self) -> TensorReport:
        return report_on(self.tensor, "failed", self.failure) if self.failure else self.verdict()


def holds_numbers(tensor: StoredTensor) -> bool:
    kind = tensor.type
    return kind != C64 if kind.dtype is not None else kind.format is not None


def as_numbers(tensor: StoredTensor, data: Array, piece: Piece) -> Array:
    """A piece's values with nothing rounded, slowly: as integers, or as float64."""
    if tensor.type.dtype is not None and not tensor.form:
        return tensor.items(data)
    return widened(*tensor.encodable(data, piece.first))


def read_finite(tensor: StoredTensor, piece: Piece, scratch: Scratch) -> Array:
    data = tensor.read(piece, scratch.take)
    tensor.require_finite(data, piece.first)
    return data
