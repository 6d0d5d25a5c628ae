"""Where Q8_0 costs a model the most."""

from typing import NamedTuple

from q8codec.codec.arrays import Shape
from q8codec.codec.checking import Tally, Totals, check_run
from q8codec.codec.runs import encode_run
from q8codec.codec.threads import run_tasks
from q8codec.errors import DataError, naming
from q8codec.files.model import StoredModel
from q8codec.files.sources import open_model
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.models.padding import padded
from q8codec.models.plan import Buffers
from q8codec.models.streamer import workers_for
from q8codec.storage.stores import PathLike


class Ranked(NamedTuple):
    name: str
    shape: Shape
    max_error: float
    rmse: float
    snr_db: float


def rank_model(model: StoredModel) -> list[Ranked]:
    floats = [tensor for tensor in model.tensors.values() if tensor.form and tensor.size > 1]
    # A model's vectors are never quantized, so they are ranked only where there is nothing else.
    rank = 2 if any(len(tensor.shape) > 1 for tensor in model.tensors.values()) else 1
    tensors = [tensor for tensor in floats if len(tensor.shape) >= rank]
    if not tensors:
        raise DataError("the model has no float matrix to rank; if it is quantized, use its source")
    tallies, buffers = {tensor.name: Tally() for tensor in tensors}, Buffers()

    def measure(task: tuple[StoredTensor, Piece]) -> tuple[str, Totals]:
        tensor, piece = task
        with naming(tensor.place):
            run, form = tensor.encodable(tensor.read(piece, buffers.first))
            arguments = run, form, buffers.second, piece.first, tensor.shape
            encode_run("reference", *arguments)
            return tensor.name, check_run(*arguments)

    tasks = ((tensor, piece) for tensor in map(padded, tensors) for piece in tensor.pieces())
    run_tasks(
        measure, tasks, workers_for(tensors, None), lambda done: tallies[done[0]].add(done[1])
    )
    reports = ((t, tallies[t.name].report(t.size, padded(t).size - t.size)) for t in tensors)
    ranked = [Ranked(t.name, t.shape, r.max_error, r.rmse, r.snr_db) for t, r in reports]
    return sorted(ranked, key=lambda tensor: tensor.snr_db)


def rank_tensors(source: PathLike) -> list[Ranked]:
    """A model's float matrices by their Q8_0 error relative to their size: lowest SNR first."""
    with open_model(source) as model:
        return rank_model(model)
