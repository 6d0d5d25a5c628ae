"""Finds out whether a source was rounded to F16 or BF16 on its way to the model.

That is the usual route, but no file records it. Small samples say which route to try, and a tensor
is then examined in full by that route. So a sample can cost time, but it never gives a verdict.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.comparing import same_bytes
from q8codec.codec.runs import recast_run
from q8codec.errors import DataError
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.types import BF16, F16, F32, TensorType
from q8codec.files.walk import Scratch
from q8codec.formats.floats import FLOAT32
from q8codec.formats.registry import ENCODED_FORMATS
from q8codec.transforms.derived import by_rows, reshaped
from q8codec.verify.report import TensorReport
from q8codec.verify.tensors.verification import Misses, Verification
from q8codec.verify.together import Walks

Route: TypeAlias = TensorType | None  # None is the source as it is
# Makes the examination of a tensor against a source.
Examine: TypeAlias = Callable[[StoredTensor, StoredTensor], Verification[Any]]

_FIRST_SAMPLE_VALUES, _SAMPLE_VALUES = 1 << 16, 1 << 13
_MERIT = {"failed": 0, "exact": 2, "equal": 2}  # and 1 for what is sound but not exact


def _rounded(source: StoredTensor, route: TensorType) -> StoredTensor:
    """In the source's own type, which holds them all, so that no further kernel is compiled."""
    kind = source.type if source.type in (F16, BF16) else F32
    by_way_of, form = route.form or FLOAT32, kind.form or FLOAT32

    def fill(values: Array, first: int) -> None:
        narrow = np.empty(len(values), route.dtype)
        source.to_floats(source.read(Piece(first, len(values))), narrow, by_way_of, first)
        recast_run(narrow, by_way_of, values, form, first, source.shape)

    return reshaped(by_rows(source, (source.size,), kind, fill), source.shape)


def _is_clearly_better(new: Misses, old: Misses) -> bool:
    """Any change to the values moves a few blocks either way, by chance."""
    return not new.failing and (old.failing > 0 or 2 * new.differing < old.differing)


def _same_values(a: StoredTensor, b: StoredTensor, piece: Piece) -> bool:
    try:
        return a.type == b.type and same_bytes(a.read(piece), b.read(piece))
    except DataError:  # a value is too large for F16
        return False


class _Trial:
    """One tensor's examination by some route."""

    def __init__(self, direct: Verification[Any], examine: Examine, route: Route = None) -> None:
        self._direct, self._examine, self.route = direct, examine, route
        self.job = examine(direct.tensor, _rounded(direct.source, route)) if route else direct

    def _routes(self) -> list[Route]:
        source = self._direct.source
        return [None, *(kind for kind in (F16, BF16) if source.form and kind != source.type)]

    def by(self, route: Route) -> "_Trial":
        return _Trial(self._direct, self._examine, route) if route in self._routes() else self

    def rivals(
        self, doubt: Piece, sample: Piece, scratch: Scratch, *, has_failed: bool = False
    ) -> list["_Trial"]:
        """The other routes that change the values in doubt and suit the sample, the best first."""

        def misses(trial: _Trial) -> Misses:
            scratch.used = 0
            return trial.job.misses(sample, scratch)

        others = [self.by(route) for route in self._routes() if route != self.route]
        others = [o for o in others if not _same_values(o.job.source, self.job.source, doubt)]
        if not others:
            return []
        own = Misses(math.inf, math.inf) if has_failed else misses(self)
        found = {other: misses(other) for other in others}
        better = [other for other in others if _is_clearly_better(found[other], own)]
        return sorted(better, key=found.__getitem__)

    def report(self) -> TensorReport:
        report = self.job.report()
        return replace(report, through=self.route.name) if self.route else report

    def worth_retrying(self, report: TensorReport, scratch: Scratch) -> list["_Trial"]:
        """The routes that may explain the place where it first fails, or else first differs."""
        job, check = self.job, report.check
        if job.failed_piece:
            return self.rivals(job.failed_piece, job.failed_piece, scratch, has_failed=True)
        if check is None:
            return []
        block = check.first_difference if check.ok else check.first_violation
        if block is None:
            return []
        position = block * job.tensor.type.block_values
        doubt, sample = job.piece_at(position), job.piece_at(position, _SAMPLE_VALUES)
        return self.rivals(doubt, sample, scratch, has_failed=not check.ok)


def _by_the_likeliest_route(trials: list[_Trial], scratch: Scratch) -> list[_Trial]:
    """Quantized tensors nearly always share a route, so they take that of the largest."""
    packed = [t for t in trials if t.job.tensor.type in ENCODED_FORMATS and t.job.planned]
    if not packed:
        return trials
    largest = max(packed, key=lambda trial: trial.job.planned)
    sample = largest.job.piece_at(0, _FIRST_SAMPLE_VALUES)
    if not any(largest.job.misses(sample, scratch)):
        return trials
    rivals = largest.rivals(sample, sample, scratch)
    moved = {trial: trial.by(rivals[0].route) for trial in packed} if rivals else {}
    return [moved.get(trial, trial) for trial in trials]


def examine_by_any_route(
    direct: Sequence[Verification[Any]], examine: Examine
) -> Walks[list[TensorReport]]:
    """The best report that any route gives each tensor. `direct` has the source as it is."""
    scratch = Scratch()
    trials = _by_the_likeliest_route([_Trial(job, examine) for job in direct], scratch)
    yield [trial.job for trial in trials]
    reports = [trial.report() for trial in trials]

    retrials = [
        (number, rival)
        for number, trial in enumerate(trials)
        for rival in trial.worth_retrying(reports[number], scratch)
    ]
    yield [rival.job for _, rival in retrials]
    for number, rival in retrials:
        report = rival.report()
        if _MERIT.get(report.status, 1) > _MERIT.get(reports[number].status, 1):
            reports[number] = report
    return reports
