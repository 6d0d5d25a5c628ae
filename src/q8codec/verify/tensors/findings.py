"""Checks every tensor of a model against its source, and gathers what was found."""

from collections import Counter
from dataclasses import dataclass, field

from q8codec.phrases import counted
from q8codec.verify.pairing import Pairing
from q8codec.verify.report import TensorReport
from q8codec.verify.request import Request
from q8codec.verify.tensors.check import report_on
from q8codec.verify.tensors.choosing import Chooser, unchecked
from q8codec.verify.tensors.ways import Pair, best_reports
from q8codec.verify.together import Walks


@dataclass
class Findings:
    tensors: list[TensorReport]
    failures: list[str] = field(default_factory=list)  # of the model as a whole
    notes: list[str] = field(default_factory=list)
    # The names of the tensors that have no counterpart.
    added: list[str] = field(default_factory=list)
    reshaped: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)


def _notes_on_ways(reports: list[TensorReport]) -> list[str]:
    routes = Counter(tensor.through for tensor in reports if tensor.through)
    notes = [
        f"the source was rounded to {route} on the way, which is usual:"
        f" {counted(count, 'tensor')} compared with the rounded values"
        for route, count in routes.items()
    ]
    if refined := sum(tensor.method == "refined" for tensor in reports):
        notes.append(
            f"made by the refined method, not by llama.cpp's: {counted(refined, 'tensor')}"
        )
    return notes


def against(pairing: Pairing, request: Request) -> Walks[Findings]:
    source, model, chooser = pairing.expected, pairing.actual, Chooser(pairing, request)
    found = Findings([], added=pairing.added, missing=pairing.removed)

    def plan(name: str) -> Pair | TensorReport:
        tensor, origin = model.tensors[name], source.tensors.get(name)
        if origin is None:
            return report_on(tensor, "failed", "the source has no tensor of this name")
        if not pairing.shapes_agree(name):
            found.reshaped.append(name)
            detail = f"the shape is {tensor.shape}, the source's {origin.shape}"
            return report_on(tensor, "failed", detail)
        return unchecked(tensor, origin) or chooser.pair(tensor, origin)

    planned = [plan(name) for name in model.tensors]
    checked = iter((yield from best_reports([each for each in planned if isinstance(each, Pair)])))
    found.tensors = [next(checked) if isinstance(each, Pair) else each for each in planned]
    found.notes = _notes_on_ways([tensor for tensor in found.tensors if tensor.status != "failed"])
    return found
