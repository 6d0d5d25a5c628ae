"""Examines every tensor of a model, alone or against its source, and gathers what was found."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from q8codec.codec.packer import Packer, packer_for
from q8codec.files.gguf.schema import EMBEDDING, OUTPUT
from q8codec.files.source import Source
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import Q8_0
from q8codec.formats.registry import ENCODED_FORMATS
from q8codec.judging.checking import BLOCKS_TO_KEEP
from q8codec.phrases import counted, some_of
from q8codec.recipes.stamp import claims_imatrix
from q8codec.storage.stores import PathLike
from q8codec.verify.pairing import Pairing
from q8codec.verify.report import TensorReport
from q8codec.verify.structure.holes import find_zeros, is_norm
from q8codec.verify.tensors import choosing
from q8codec.verify.tensors.plain import Finite
from q8codec.verify.tensors.routes import examine_by_any_route
from q8codec.verify.tensors.verification import Verification, report_on
from q8codec.verify.together import Walks

_BLOCKS_TO_KEEP_IN_ALL = 16_384
_NEVER_ZERO = (EMBEDDING, OUTPUT)


@dataclass
class Findings:
    tensors: list[TensorReport]
    failures: list[str] = field(default_factory=list)  # of the model as a whole
    notes: list[str] = field(default_factory=list)
    # The names of the tensors that have no counterpart.
    added: list[str] = field(default_factory=list)
    reshaped: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)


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
    planned = {name: choosing.unchecked(t) or Finite(t) for name, t in model.tensors.items()}
    jobs = {name: job for name, job in planned.items() if isinstance(job, Finite)}
    yield list(jobs.values())
    reports = [job if isinstance(job, TensorReport) else job.report() for job in planned.values()]
    found, all_zero = Findings(reports), []
    for header in model.headers:
        if probes := [at for t in header.tensors if t.name in jobs for at in jobs[t.name].probes]:
            zeros = find_zeros(header, probes)
            found.failures += zeros.holes
            found.notes += zeros.long_runs
            all_zero += zeros.tensors
    if all_zero:
        _judge_zero_tensors(model, all_zero, found)
    return found


def _weighted_packers(pairing: Pairing, imatrix: PathLike) -> dict[str, Packer]:
    """Those that `quantize` would use with this importance matrix."""
    from q8codec.files.imatrix import open_imatrix  # only this case needs them
    from q8codec.recipes.importance import Weighing

    source, model = pairing.expected, pairing.actual
    matrix = open_imatrix(imatrix, source.inputs)
    types = {
        name: model.tensors[name].type
        for name in pairing.shared
        if model.tensors[name].type.format
        and model.tensors[name].type != source.tensors[name].type
        and model.tensors[name].shape[-1:] == source.tensors[name].shape[-1:]
    }
    if not types:
        return {}
    weighing = Weighing(matrix, source, types.keys())
    return {
        name: weighing.weighted(name, packer_for(kind, "refined" if kind == Q8_0 else None))
        for name, kind in types.items()
        if kind in ENCODED_FORMATS
    }


def _route_notes(reports: list[TensorReport]) -> list[str]:
    routes = Counter(tensor.through for tensor in reports if tensor.through)
    return [
        f"the source was rounded to {route} on the way, which is usual:"
        f" {counted(count, 'tensor')} compared with the rounded values"
        for route, count in routes.items()
    ]


def against(pairing: Pairing, imatrix: PathLike | None) -> Walks[Findings]:
    source, model = pairing.expected, pairing.actual
    packers = {} if imatrix is None else _weighted_packers(pairing, imatrix)
    weighted = imatrix is not None or claims_imatrix(model)
    keep = min(BLOCKS_TO_KEEP, _BLOCKS_TO_KEEP_IN_ALL // max(len(model.tensors), 1))
    found = Findings([], added=pairing.added, missing=pairing.removed)

    def examine(tensor: StoredTensor, origin: StoredTensor) -> Verification[Any]:
        return choosing.against(
            tensor,
            origin,
            tolerance=pairing.tolerances.get(tensor.name, 0),
            is_merged=len(source.folder.layers) > 1,  # an adapter over its base
            packer=packers.get(tensor.name),
            weighted=weighted,
            blocks_to_keep=keep,
        )

    def plan(name: str) -> Verification[Any] | TensorReport:
        tensor, origin = model.tensors[name], source.tensors.get(name)
        if origin is None:
            return report_on(tensor, "failed", "the source has no tensor of this name")
        if not pairing.shapes_agree(name):
            found.reshaped.append(name)
            detail = f"the shape is {tensor.shape}, the source's {origin.shape}"
            return report_on(tensor, "failed", detail)
        return choosing.unchecked(tensor, origin) or examine(tensor, origin)

    planned = [plan(name) for name in model.tensors]
    jobs = [each for each in planned if not isinstance(each, TensorReport)]
    examined = iter((yield from examine_by_any_route(jobs, examine)))
    found.tensors = [each if isinstance(each, TensorReport) else next(examined) for each in planned]
    found.notes = _route_notes([tensor for tensor in found.tensors if tensor.status != "failed"])
    return found
