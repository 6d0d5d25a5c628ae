"""`compare`: the error and cost of schemes over a whole tensor, with real Q8_0 beside them."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.checking import check
from q8codec.codec.comparing import signal_to_noise_db
from q8codec.codec.encoding import encode
from q8codec.codec.threads import run_tasks
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_DTYPE, BLOCK_VALUES
from q8codec.lab.groups import Groups, Tile, tiles, workers_for_schemes
from q8codec.lab.numbers import as_floats, as_matrix
from q8codec.lab.scheme import GRANULARITIES, MAPPINGS, Granularity, Scheme
from q8codec.lab.storage import Storage, storage


class Result(NamedTuple):
    name: str
    scheme: Scheme | None  # None for Q8_0, which the codec computes
    max_error: float
    rmse: float
    snr_db: float
    clamped: int
    storage: Storage


def default_granularities(rows: int) -> tuple[Granularity, ...]:
    """In a single row, "row" is the tensor again and "column" a scale for each value."""
    return GRANULARITIES if rows > 1 else ("tensor", "block")


def default_schemes(rows: int = 2) -> list[Scheme]:
    """8 bits, in each granularity and mapping."""
    return [Scheme(granularity=g, mapping=m) for g in default_granularities(rows) for m in MAPPINGS]


def _sum_of_squares(x: Array) -> float:
    return float(np.einsum("ij,ij", x, x))  # not BLAS, whose threads would fight ours


def _q8_0(array: Array) -> Result:
    packed = encode(array, pad=True)
    report, blocks = check(array, packed), packed.size // BLOCK_BYTES
    scale_bits = blocks * BLOCK_DTYPE["scale"].itemsize * 8
    cost = Storage.of(array.size, blocks * BLOCK_VALUES * 8, scale_bits, 0)
    return Result("Q8_0", None, report.max_error, report.rmse, report.snr_db, 0, cost)


class Comparison:
    """Keeps the matrix and its groups, for the views that look closer."""

    def __init__(self, values: Any, schemes: Iterable[Scheme] | None = None) -> None:
        array = np.atleast_1d(as_floats(values))
        self.shape, self.matrix = array.shape, as_matrix(array)
        self.schemes = default_schemes(len(self.matrix)) if schemes is None else list(schemes)
        q8_0 = _q8_0(array)
        alike = {Groups.key(scheme): scheme for scheme in self.schemes}
        shared = {key: Groups(self.matrix, scheme) for key, scheme in alike.items()}
        self.groups = {scheme: shared[Groups.key(scheme)] for scheme in self.schemes}
        self.results = [*self._measure(), q8_0]

    def _measure_tile(self, tile: Tile) -> tuple[float, float, Array]:
        x = self.matrix[tile].astype(float)
        figures = np.empty((len(self.schemes), 3))
        for row, scheme in zip(figures, self.schemes, strict=True):
            grid = self.groups[scheme].grid_over(scheme, tile)
            raw = grid.raw_codes(x)
            codes = grid.clamp(raw)
            error = grid.back(codes)
            error -= x
            largest = max(error.max(), -error.min())
            row[:] = largest, _sum_of_squares(error), np.count_nonzero(raw != codes)
        return float(x.sum()), _sum_of_squares(x), figures

    def _measure(self) -> list[Result]:
        size, parts = self.matrix.size, list[tuple[float, float, Array]]()
        workers = workers_for_schemes(self.matrix, len(self.schemes))
        run_tasks(self._measure_tile, tiles(self.matrix.shape), workers, parts.append)
        sums, squares, by_tile = map(np.array, zip(*parts, strict=True))
        signal = float(squares.sum())
        self.mean = float(sums.sum()) / size
        self.deviation = math.sqrt(max(signal / size - self.mean**2, 0))
        results = []
        for scheme, figures in zip(self.schemes, by_tile.swapaxes(0, 1), strict=True):
            largest, (_, noise, clamped) = float(figures[:, 0].max()), figures.sum(axis=0).tolist()
            errors = largest, math.sqrt(noise / size), signal_to_noise_db(signal, noise)
            results.append(
                Result(scheme.name, scheme, *errors, int(clamped), storage(self.shape, scheme))
            )
        return results


def compare(values: Any, schemes: Iterable[Scheme] | None = None) -> list[Result]:
    """A result for each scheme (by default, `default_schemes`), then one for Q8_0."""
    return Comparison(values, schemes).results
