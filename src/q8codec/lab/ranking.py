"""Where Q8_0 costs a model the most."""

from collections.abc import Collection
from dataclasses import dataclass

from q8codec.codec.arrays import Shape
from q8codec.codec.comparing import ErrorFigures
from q8codec.codec.packer import packer_for
from q8codec.errors import DataError, naming
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.types import Q8_0
from q8codec.files.walk import Job, Scratch, walk
from q8codec.judging.checking import check_run
from q8codec.judging.tally import Judgement, Tally
from q8codec.storage.stores import PathLike
from q8codec.transforms.padding import padded
from q8codec.transforms.weights import open_weights


@dataclass(frozen=True)
class Ranked(ErrorFigures):
    """What Q8_0 would do to one tensor: its `ErrorFigures`, and these.

    Attributes:
        name: The tensor's name.
        shape: Its shape.

    Example:
        >>> q8codec.lab.rank_tensors("fixtures/models/tiny-f16.gguf")[0]
        <Ranked '...' (...): max error ..., RMSE ..., SNR ... dB>
    """

    name: str
    shape: Shape

    def __repr__(self) -> str:
        return f"<Ranked {self.name!r} {self.shape}: {super().__repr__()}>"


class _Measuring(Job[Judgement]):
    def __init__(self, tensor: StoredTensor) -> None:
        super().__init__(tensor)
        self.tally = Tally()

    def work(self, piece: Piece, scratch: Scratch) -> Judgement:
        tensor, packed = self.tensor, scratch.take(Q8_0.bytes_in(piece.size))
        with naming(tensor.place):
            values = tensor.encodable(tensor.read(piece, scratch.take), piece.first, scratch.take)
            packer_for(Q8_0).pack(*values, packed, piece.first, tensor.shape)
            return check_run(*values, packed, piece.first, tensor.shape)

    def record(self, piece: Piece, finding: Judgement) -> None:
        self.tally.add(finding)


def rank(candidates: Collection[StoredTensor]) -> list[Ranked]:
    # A model's vectors are never quantized, so they are ranked only where there is nothing else.
    least_axes = 2 if any(len(tensor.shape) > 1 for tensor in candidates) else 1
    tensors = [
        tensor
        for tensor in candidates
        if (tensor.form or tensor.type.format)
        and tensor.size > 1
        and len(tensor.shape) >= least_axes
    ]
    if not tensors:
        raise DataError("the model has no matrix that can be ranked")
    # Packing these again would lose nothing, which says nothing of what they have lost.
    tensors = [tensor for tensor in tensors if tensor.type != Q8_0]
    if not tensors:
        raise DataError(
            "the model's matrices are Q8_0 already, so it does not show what they lost."
            " Rank its source instead, or choose one with --tensor"
        )
    jobs = [_Measuring(padded(tensor)) for tensor in tensors]
    walk(jobs, threads=None)
    pairs = zip(tensors, jobs, strict=True)
    reports = ((t, job.tally.report(t.size, job.planned - t.size)) for t, job in pairs)
    ranked = [Ranked(r.max_error, r.rmse, r.snr_db, t.name, t.shape) for t, r in reports]
    return sorted(ranked, key=lambda tensor: tensor.snr_db)


def rank_tensors(source: PathLike, *, remote: bool = False) -> list[Ranked]:
    """Rank a model's matrices by the error that Q8_0 would add, relative to their size.

    Args:
        source: A model file, a folder or an hf:// address. Quantized tensors are decoded first.
        remote: Read weights on Hugging Face by ranges, and leave none in the cache.

    Returns:
        An entry for each matrix that is not Q8_0 already, with the lowest SNR first.

    Raises:
        FileError: The source cannot be found or read.
        DataError: It has no matrix to rank, or one has a value that Q8_0 cannot hold.

    Example:
        >>> len(q8codec.lab.rank_tensors("fixtures/models/tiny-f16.gguf"))
        14
    """
    with open_weights(source, remote=remote) as model:
        return rank(model.tensors.values())
