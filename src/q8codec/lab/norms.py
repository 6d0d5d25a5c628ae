"""Errors are summed as Euclidean norms, because the squares of small float64 values underflow."""

import math

import numpy as np

from q8codec.codec.arrays import Array

_LEAST_SAFE_SUM = 1e-250  # beside a larger sum, squares that underflowed count for nothing


def norm(values: Array) -> float:
    flat = values.ravel()
    squares = float(np.einsum("i,i", flat, flat))  # not BLAS, whose threads would fight ours
    if squares > _LEAST_SAFE_SUM:
        return math.sqrt(squares)
    largest = float(abs(flat).max(initial=0))
    return largest and largest * norm(flat / largest)


def decibels(signal: float, error: float) -> float:
    """The ratio of two amplitudes."""
    if error == 0:
        return math.inf
    return 20 * (math.log10(signal) - math.log10(error)) if signal else -math.inf
