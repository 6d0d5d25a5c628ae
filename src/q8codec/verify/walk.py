"""Takes every piece of many tensors to its examination, and proves that none was passed over."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.checking import unfinished
from q8codec.codec.comparing import FloatRun
from q8codec.codec.runs import widened
from q8codec.codec.threads import run_tasks
from q8codec.errors import DataError
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.types import C64
from q8codec.formats.floats import FLOAT32
from q8codec.models.plan import Buffers
from q8codec.models.streamer import Progress, counting, workers_for

Finding = TypeVar("Finding")


class Examination(Generic[Finding]):
    """The work on one tensor. `examine` runs on any thread; `record` gets its findings in order.

    A DataError from `examine` is a fault of the tensor, and the first becomes `failure`.
    """

    def __init__(self, tensor: StoredTensor, source: StoredTensor) -> None:
        self.tensor, self.source = tensor, source
        self.failure: str | None = None
        # In values or, for a type of unknown size, in bytes. It is not derived from the pieces.
        self.planned = tensor.size if tensor.type.block_bytes else tensor.nbytes
        self.examined = self.reached = 0

    def pieces(self) -> Iterable[Piece]:
        return self.tensor.pieces()

    def examine(self, piece: Piece, buffers: Buffers) -> Finding:
        raise NotImplementedError

    def record(self, piece: Piece, finding: Finding) -> None:
        pass


def examine_all(
    examinations: Sequence[Examination[Any]], threads: int | None, progress: Progress | None
) -> None:
    buffers = Buffers()
    advance = counting(sum(each.tensor.nbytes for each in examinations), progress)

    def tasks() -> Iterator[tuple[Examination[Any], Piece]]:
        return ((each, piece) for each in examinations for piece in each.pieces())

    def work(task: tuple[Examination[Any], Piece]) -> tuple[Examination[Any], Piece, Any]:
        examination, piece = task
        try:
            return examination, piece, examination.examine(piece, buffers)
        except DataError as error:
            return examination, piece, str(error)

    def collect(done: tuple[Examination[Any], Piece, Any]) -> None:
        examination, piece, finding = done
        if isinstance(finding, str):
            examination.failure = examination.failure or finding
        else:
            examination.record(piece, finding)
        if piece.first >= examination.reached:  # so that a piece cannot count twice
            examination.examined += piece.size
            examination.reached = piece.first + piece.size
        advance(examination.tensor.type.bytes_in(piece.size))

    is_sequential = any(each.tensor.store.sequential for each in examinations)
    workers = workers_for([each.source for each in examinations], threads)
    run_tasks(work, tasks(), 1 if is_sequential else workers, collect)
    for each in examinations:
        if each.examined != each.planned:
            raise unfinished(each.examined, each.planned, f"values of {each.tensor.place}")


def holds_numbers(tensor: StoredTensor) -> bool:
    kind = tensor.type
    return kind != C64 if kind.dtype is not None else kind.format is not None


def as_floats(tensor: StoredTensor, data: Array, piece: Piece, buffer: Array) -> FloatRun:
    """A piece's stored bytes as floats. Blocks, which are short, decode into `buffer`'s end."""
    if tensor.type.dtype is not None:
        return FloatRun(*tensor.encodable(data))
    values = buffer[-piece.size * FLOAT32.size :].view(np.float32)
    tensor.to_floats(data, values, FLOAT32, piece.first)
    return FloatRun(values, FLOAT32)


def as_numbers(tensor: StoredTensor, data: Array, piece: Piece) -> Array:
    """A piece's values with nothing rounded, slowly: as integers, or as float64."""
    if tensor.type.dtype is not None and not tensor.form:
        return tensor.items(data)
    return widened(*tensor.encodable(data, piece.first))


def same_bytes(a: Array, b: Array) -> bool:
    if a.size % 8 == 0:
        a, b = a.view(np.uint64), b.view(np.uint64)
    return bool((a == b).all())
