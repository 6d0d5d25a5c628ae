"""The work of `q8 lab`: find the tensor to study, and study it."""

import functools
import math
from typing import Any, NamedTuple

from q8codec.codec.arrays import Array
from q8codec.errors import naming
from q8codec.files.types import Q8_0
from q8codec.files.values import values_of
from q8codec.lab.choices import Choices
from q8codec.lab.comparison import Comparison
from q8codec.lab.focus import Focus, quantizer_of
from q8codec.lab.ranking import Ranked, rank
from q8codec.lab.views import SHOWN_COLLISIONS, Views
from q8codec.phrases import counted
from q8codec.transforms.weights import open_weights
from q8codec.writing.destination import Destination


class Subject(NamedTuple):
    """The values to study. They are the study's own, which may sort them in place."""

    title: str
    values: Array


class Survey(NamedTuple):
    """What was found in a model."""

    ranking: list[Ranked]  # empty if there was no tensor to choose
    subject: Subject | None
    notes: list[str]


def survey(
    source: str,
    name: str | None,
    study_worst: bool,
    page: Destination | None,
    *,
    remote: bool = False,
) -> Survey:
    """Take the named tensor, or the only one. Otherwise rank them, and perhaps take the worst."""
    ranking: list[Ranked] = []
    with open_weights(source, remote=remote) as model:
        notes, subject = list(model.notes), None
        if page:  # now, so that no long work ends in a refusal
            page.require_free(page.path, model.inputs)
        tensors = model.tensors
        if name is None and len(tensors) == 1:
            (name,) = tensors
        elif name is None:
            ranking = rank(tensors.values())
            name = ranking[0].name if study_worst else None
            if packed := sum(tensor.type == Q8_0 for tensor in tensors.values()):
                notes.append(f"the ranking leaves out {counted(packed, 'tensor')} of Q8_0")
        if name is not None:
            tensor = tensors[name]
            subject = Subject(name, values_of(tensor))
            if tensor.type.format:
                notes.append(
                    f"{tensor.place} is {tensor.type} already, so errors are measured against its"
                    " decoded values"
                )
        for file in model.inputs:
            file.require_unchanged()
    return Survey(ranking, subject, notes)


class Study:
    """The chosen schemes and types on one tensor."""

    def __init__(self, subject: Subject, choices: Choices) -> None:
        self.title, values = subject
        schemes = choices.schemes(math.prod(values.shape[:-1]))
        with naming(f"tensor {self.title!r}"):
            self.comparison = Comparison(
                values, schemes, choices.types, if_possible=not choices.types_are_named
            )

    def notes(self) -> list[str]:
        return self.comparison.notes()

    @functools.cached_property
    def views(self) -> Views:
        """Made only when asked for, because it sorts the values."""
        focus = Focus(self.comparison.matrix, self.comparison.types)
        views = Views(self.comparison, focus)
        focus.sort_in_place(self.comparison.schemes)
        return views

    def facts(self, trace: str | None, collisions: bool) -> dict[str, Any]:
        """What the command reports."""
        results = self.comparison.results
        facts = {"tensor": self.title, "shape": self.comparison.shape, "results": results}
        if trace is None and not collisions:
            return facts
        focus = self.views.focus
        groups = [
            (quantizer, {"name": result.name, "group": focus.describe(quantizer)})
            for result, quantizer in zip(results, map(quantizer_of, results), strict=True)
        ]
        if trace is not None:
            facts["traces"] = [
                group | {"trace": focus.trace(trace, quantizer)} for quantizer, group in groups
            ]
        if collisions:
            facts["collisions"] = [
                group | {"largest": focus.figures(quantizer).collisions[:SHOWN_COLLISIONS]}
                for quantizer, group in groups
            ]
        return facts
