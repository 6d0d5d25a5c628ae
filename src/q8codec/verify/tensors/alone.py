"""What can be said of a model's values with no source: they are finite, and not wildly wrong."""

from typing import NamedTuple

import numpy as np

from q8codec.codec.runs import index_text
from q8codec.files.gguf.schema import EMBEDDING, OUTPUT
from q8codec.files.source import Source
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.walk import Scratch
from q8codec.judging.block_errors import scales_of
from q8codec.phrases import some_of
from q8codec.verify.report import TensorReport
from q8codec.verify.structure.holes import find_zeros, is_norm, zero_probes
from q8codec.verify.tensors.causes import once
from q8codec.verify.tensors.check import TensorCheck, report_on
from q8codec.verify.tensors.choosing import unchecked
from q8codec.verify.tensors.findings import Findings
from q8codec.verify.together import Walks

_NEVER_ZERO = (EMBEDDING, OUTPUT)
# Real scales reach a few hundred times their median. The top bit of an exponent is worth 65,536.
_FAR_TOO_LARGE = 4096
_SAMPLED_SCALES = 64  # of each piece, for the median


class _Scales(NamedTuple):
    largest: float
    position: int  # of its block's first value
    median: float  # of those that are not zero


class Finite(TensorCheck[tuple[list[int], _Scales | None]]):
    """No NaN or infinity. It also notes the largest scale, and where to look for holes."""

    def __init__(self, tensor: StoredTensor) -> None:
        super().__init__(tensor, tensor)
        self.probes: list[int] = []
        self._scales: list[_Scales] = []

    def examine(self, piece: Piece, scratch: Scratch) -> tuple[list[int], _Scales | None]:
        tensor, found = self.tensor, None
        data = tensor.read(piece, scratch.take)
        tensor.require_finite(data, piece.first)
        if format := tensor.type.format:
            scales = scales_of(format, tensor.items(data))
            sample = np.sort(scales[:: scales.size // _SAMPLED_SCALES + 1])
            if (sample := sample[sample > 0]).size:
                block, median = int(scales.argmax()), float(sample[sample.size // 2])
                position = piece.first + block * format.block_values
                found = _Scales(float(scales[block]), position, median)
        return zero_probes(data), found

    def add(self, piece: Piece, finding: tuple[list[int], _Scales | None]) -> None:
        probes, scales = finding
        self._scales += [scales] if scales else []
        if probes:
            start = self.tensor.offset + self.tensor.type.bytes_in(piece.first)
            self.probes += [start + offset for offset in probes]

    def verdict(self) -> TensorReport:
        return report_on(self.tensor, "finite")

    def note(self) -> str | None:
        if not self._scales:
            return None
        largest, position, _ = max(self._scales)
        median = sorted(each.median for each in self._scales)[len(self._scales) // 2]
        if largest < _FAR_TOO_LARGE * median:
            return None
        return (
            f"{self.tensor.place}: the scale at {index_text(position, self.tensor.shape)} is"
            f" {largest / median:,.0f} times the median, as if a bit had flipped; --source can tell"
        )


def _judge_zero_tensors(model: Source, zero: list[str], found: Findings) -> None:
    """Biases, a new LoRA's B and the outputs of a layer that was just added can all be zeros."""
    if len(zero) == sum(1 for tensor in model.tensors.values() if tensor.nbytes):
        found.failures.append("every tensor is all zeros; download or write the file again")
        found.notes.clear()  # on runs of zeros that could have been real
    elif vital := [name for name in zero if name in _NEVER_ZERO]:
        found.failures.append(f"tensor {vital[0]!r} is all zeros; download or write the file again")
    elif others := [name for name in zero if not is_norm(model, name)]:
        found.notes.append(f"all zeros, which can be real: {some_of(others, 3)}")


def alone(model: Source) -> Walks[Findings]:
    planned = {name: unchecked(t) or Finite(t) for name, t in model.tensors.items()}
    jobs = {name: job for name, job in planned.items() if isinstance(job, Finite)}
    yield list(jobs.values())
    reports = [job if isinstance(job, TensorReport) else job.report() for job in planned.values()]
    found, all_zero = Findings(reports), []
    if notes := [note for job in jobs.values() if (note := job.note())]:
        found.notes += once(notes, "have a scale that is far too large")
    for header in model.headers:
        if probes := [at for t in header.tensors if t.name in jobs for at in jobs[t.name].probes]:
            zeros = find_zeros(header, probes)
            found.failures += zeros.holes
            found.notes += zeros.long_runs
            all_zero += zeros.tensors
    if all_zero:
        _judge_zero_tensors(model, all_zero, found)
    return found
