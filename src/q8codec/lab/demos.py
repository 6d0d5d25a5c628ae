"""Seeded data that shows what outliers and ranges do."""

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.errors import DataError

_MATRIX = 16, 96  # three blocks to a row, so that an outlier spoils a third of it
_POINTS = 100


def matrix(seed: int, outliers: int, size: float) -> Array:
    """Standard normal values, of which `outliers` are replaced by ±`size`."""
    random = np.random.default_rng(seed)
    values = random.standard_normal(_MATRIX)
    if not 0 <= outliers <= values.size:
        raise DataError(f"the matrix has room for 0 to {values.size} outliers, not {outliers}")
    places = random.choice(values.size, outliers, replace=False)
    values.flat[places] = size * random.choice([-1, 1], outliers)
    return values


def points(seed: int, low: float, high: float) -> Array:
    if not -np.inf < low < high < np.inf:
        raise DataError(f"the points' min {low} must be below their max {high}, and both finite")
    return low + (high - low) * np.random.default_rng(seed).random(_POINTS)


def cluster(seed: int, size: float) -> Array:
    """Values with a deviation of 0.1 around zero, and one of `size`."""
    return np.append(np.random.default_rng(seed).normal(0, 0.1, _POINTS - 1), size)


def demonstration(
    demo: str, outliers: int, outlier_size: float, between: tuple[float, float], seed: int
) -> Array:
    """The data that the command's options of these names ask for."""
    if demo == "matrix":
        return matrix(seed, outliers, outlier_size)
    return points(seed, *between) if demo == "points" else cluster(seed, outlier_size)
