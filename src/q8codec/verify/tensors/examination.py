"""The work on a pair of tensors, in which bad data is a finding and not an error."""

from typing import Generic, TypeVar

from q8codec.codec.arrays import Array
from q8codec.codec.runs import widened
from q8codec.errors import DataError
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.types import C64
from q8codec.files.walk import Job, Scratch

Finding = TypeVar("Finding")


class Examination(Job[Finding | DataError], Generic[Finding]):
    """A DataError from `examine` is a fault of the tensor, and the first becomes `failure`."""

    def __init__(self, tensor: StoredTensor, source: StoredTensor) -> None:
        super().__init__(tensor, source)
        self.source = source
        self.failure: str | None = None
        self.failed_piece: Piece | None = None

    def examine(self, piece: Piece, scratch: Scratch) -> Finding:
        raise NotImplementedError

    def add(self, piece: Piece, finding: Finding) -> None:
        pass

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


def holds_numbers(tensor: StoredTensor) -> bool:
    kind = tensor.type
    return kind != C64 if kind.dtype is not None else kind.format is not None


def as_numbers(tensor: StoredTensor, data: Array, piece: Piece) -> Array:
    """A piece's values with nothing rounded, slowly: as integers, or as float64."""
    if tensor.type.dtype is not None and not tensor.form:
        return tensor.items(data)
    return widened(*tensor.encodable(data, piece.first))
