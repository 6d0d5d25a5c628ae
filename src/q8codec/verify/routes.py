"""Finds out whether a source was rounded to F16 or BF16 on its way to the model.

That is the usual route, but no file records it. Small samples say which route to try, and a tensor
is then examined in full by that route. So a sample can cost time, but it never gives a verdict.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.runs import recast_run
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.types import BF16, F16, F32, TensorType
from q8codec.files.walk import Progress, Scratch, walk
from q8codec.formats.floats import FLOAT32
from q8codec.transforms.derived import by_rows, reshaped
from q8codec.verify.report import TensorReport
from q8codec.verify.tensors import Misses, Verification

Route: TypeAlias = TensorType | None  # None is the source as it is
# Another examination of the same tensor, against these values.
Examine: TypeAlias = Callable[[StoredTensor, StoredTensor], Verification[Any]]

_FIRST_SAMPLE_VALUES = 1 << 16
_BETTER = {"failed": 0, "within bound": 1, "rounding": 1, "exact": 2, "equal": 2}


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


class _Trial:
    """One tensor's examination by some route."""

    def __init__(self, direct: Verification[Any], examine: Examine, route: Route = None) -> None:
        self._direct, self._examine, self.route = direct, examine, route
        self.job = examine(direct.tensor, _rounded(direct.source, route)) if route else direct

    def by(self, route: Route) -> "_Trial":
        source = self._direct.source
        changes_values = source.form and route != source.type
        return _Trial(self._direct, self._examine, route if changes_values else None)

    def rivals(self, sample: Piece, scratch: Scratch) -> list["_Trial"]:
        """The other routes that explain the sample better, the best first."""

        def misses(trial: _Trial) -> Misses:
            scratch.used = 0
            return trial.job.misses(sample, scratch)

        others = [self.by(route) for route in (None, F16, BF16) if route != self.route]
        by_route = {other.route: other for other in others if other.route != self.route}
        if not by_route or not any(own := misses(self)):
            return []
        found = {other: misses(other) for other in by_route.values()}
        better = [other for other in found if _is_clearly_better(found[other], own)]
        return sorted(better, key=found.__getitem__)

    def report(self) -> TensorReport:
        report = self.job.report()
        return replace(report, through=self.route.name) if self.route else report

    def doubtful_piece(self, report: TensorReport) -> Piece | None:
        """Where it first fails, or else first differs."""
        if self.job.failed_piece or report.check is None:
            return self.job.failed_piece
        check = report.check
        block = check.first_difference if check.ok else check.first_violation
        return None if block is None else self.job.sample(block * self.job.tensor.type.block_values)


def examine_by_any_route(
    direct: Sequence[Verification[Any]],
    examine: Examine,
    threads: int | None,
    progress: Progress | None,
) -> list[TensorReport]:
    """The best report that any route gives each tensor. `direct` has the source as it is."""
    trials, scratch = [_Trial(job, examine) for job in direct], Scratch()

    # Quantized tensors nearly always share a route, so start with the one that the largest shows.
    quantized = [trial for trial in trials if trial.job.tensor.type.is_writable]
    quantized = [trial for trial in quantized if trial.job.tensor.type.format and trial.job.planned]
    if largest := max(quantized, key=lambda trial: trial.job.planned, default=None):
        for best in largest.rivals(largest.job.sample(0, _FIRST_SAMPLE_VALUES), scratch)[:1]:
            moved = {trial: trial.by(best.route) for trial in quantized}
            trials = [moved.get(trial, trial) for trial in trials]
    walk([trial.job for trial in trials], threads, progress)
    reports = [trial.report() for trial in trials]

    retrials = [
        (number, rival)
        for number, trial in enumerate(trials)
        if (piece := trial.doubtful_piece(reports[number]))
        for rival in trial.rivals(piece, scratch)
    ]
    walk([rival.job for _, rival in retrials], threads)
    for number, rival in retrials:
        report = rival.report()
        if _BETTER.get(report.status, 1) > _BETTER.get(reports[number].status, 1):
            reports[number] = report
    return reports
