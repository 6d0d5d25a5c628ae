"""Finds out in which way each tensor was made, since no file records that.

Its source may have been rounded to F16 or BF16 first, and its type may have several encoders.
Small samples say which way to try, and the tensor is then checked in full in that way. So a sample
can cost time, but it never gives a verdict.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.packer import Packer
from q8codec.codec.runs import recast_run
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.types import BF16, F16, F32, TensorType
from q8codec.files.walk import Scratch
from q8codec.formats.floats import FLOAT32
from q8codec.transforms.balancing import BalancedTensor
from q8codec.transforms.derived import by_rows, reshaped
from q8codec.verify.report import TensorReport
from q8codec.verify.tensors.check import TensorCheck
from q8codec.verify.together import Walks

_FIRST_SAMPLE_VALUES, _SAMPLE_VALUES = 1 << 16, 1 << 13
_CLEARLY_FEWER = 0.75  # of the misses, since any change to the values moves a few by chance
_MERIT = {"failed": 0, "exact": 2, "equal": 2}  # and 1 for what passes but is not exact


class Way(NamedTuple):
    through: TensorType | None  # the type that the source was rounded to first
    packer: Packer | None  # for a tensor that is encoded

    @property
    def method(self) -> str | None:
        return self.packer.encoder.method if self.packer else None


def _rounded(source: StoredTensor, through: TensorType) -> StoredTensor:
    """In the source's own type, which holds them all, so that no further kernel is compiled."""
    if isinstance(source, BalancedTensor):  # the rounding came first
        return BalancedTensor(_rounded(source.plain, through), source.factors_of)
    kind = source.type if source.type in (F16, BF16) else F32
    by_way_of, form = through.form or FLOAT32, kind.form or FLOAT32

    def fill(values: Array, first: int) -> None:
        narrow = np.empty(len(values), through.dtype)
        source.to_floats(source.read(Piece(first, len(values))), narrow, by_way_of, first)
        recast_run(narrow, by_way_of, values, form, first, source.shape)

    return reshaped(by_rows(source, (source.size,), kind, fill), source.shape)


@dataclass
class Pair:
    """A tensor's source, and the ways in which it may have been made from it, the usual first."""

    source: StoredTensor
    ways: list[Way]
    check_against: Callable[[StoredTensor, Packer | None], TensorCheck[Any]]

    def check(self, way: Way) -> TensorCheck[Any]:
        source = _rounded(self.source, way.through) if way.through else self.source
        return self.check_against(source, way.packer)

    def misses(self, way: Way, sample: Piece, scratch: Scratch) -> float:
        """In a sample that is grown to what this way's encoder takes."""
        check, scratch.used = self.check(way), 0
        first, end = sample.first - sample.first % check.unit, sample.first + sample.size
        end = min(end + -end % check.unit, check.planned)
        return check.misses(Piece(first, end - first), scratch)

    def better_ways(
        self, tried: Way, sample: Piece, scratch: Scratch, *, has_failed: bool = False
    ) -> list[Way]:
        """The best first. After a failure, any that is right in most of the sample counts."""
        if len(self.ways) == 1 or not (own := self.misses(tried, sample, scratch)):
            return []
        found = [(self.misses(way, sample, scratch), way) for way in self.ways if way is not tried]
        limit = max(own * _CLEARLY_FEWER, 0.5 if has_failed else 0)
        return [way for misses, way in sorted(found, key=lambda each: each[0]) if misses < limit]


def _likeliest_ways(pairs: Sequence[Pair], scratch: Scratch) -> list[Way]:
    """Encoded tensors are nearly always made alike, so a sample of the largest speaks for all."""
    encoded = [pair for pair in pairs if pair.ways[0].packer and pair.source.size]
    if not encoded:
        return [pair.ways[0] for pair in pairs]
    largest = max(encoded, key=lambda pair: pair.source.size)
    usual = largest.ways[0]
    best = [*largest.better_ways(usual, Piece(0, _FIRST_SAMPLE_VALUES), scratch), usual][0]

    def likeness(way: Way) -> tuple[bool, bool, bool]:
        through = best.through if way.packer else None
        return way is best, way.through == through, way.method == best.method

    return [max(pair.ways, key=likeness) for pair in pairs]


def _first_doubt(check: TensorCheck[Any], report: TensorReport) -> Piece | None:
    """Where a tensor first fails, or else first differs."""
    if check.failed_piece or report.check is None:
        return check.failed_piece
    block = report.check.first_difference if report.check.ok else report.check.first_violation
    return None if block is None else Piece(block * check.tensor.type.block_values, _SAMPLE_VALUES)


def _report(check: TensorCheck[Any], way: Way) -> TensorReport:
    report = check.report()
    return replace(report, through=way.through.name) if way.through else report


def best_reports(pairs: Sequence[Pair]) -> Walks[list[TensorReport]]:
    """For each tensor, the best report that any of its ways gives."""
    scratch = Scratch()
    ways = _likeliest_ways(pairs, scratch)
    checks = [pair.check(way) for pair, way in zip(pairs, ways, strict=True)]
    yield checks
    reports = [_report(check, way) for check, way in zip(checks, ways, strict=True)]

    again, may_be_exact = [], True  # once one tensor cannot be, the rest need only pass
    for number, (pair, way, check) in enumerate(zip(pairs, ways, checks, strict=True)):
        has_failed, doubt = reports[number].status == "failed", _first_doubt(check, reports[number])
        if doubt and (has_failed or may_be_exact):
            others = pair.better_ways(way, doubt, scratch, has_failed=has_failed)
            again += [(number, other, pair.check(other)) for other in others]
            may_be_exact &= bool(others)
    yield [check for _, _, check in again]
    for number, way, check in again:
        report = _report(check, way)
        if _MERIT.get(report.status, 1) > _MERIT.get(reports[number].status, 1):
            reports[number] = report
    return reports
