"""Importances: how much an error costs in each column. Each encoder makes its weights of them."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from q8codec.codec.arrays import Array, Shape, as_array, form_of
from q8codec.codec.runs import widened
from q8codec.errors import DataError
from q8codec.formats.encoder import MakeWeights

_AS_GOOD_AS_ZERO = 1e-20  # ggml multiplies two sums of importances, which then underflows


class Importance(NamedTuple):
    """Those of an array that is a stack of equal matrices, each with a row of its own."""

    matrices: int
    # What a function makes of the row with this number. Whoever holds the rows caches the results.
    weights_of: Callable[[MakeWeights, int], Array]


def require_importance(importance: Array, first: int = 0) -> None:
    """`first` is the position of these values among all, for the message."""
    valid = np.isfinite(importance) & (importance >= 0)
    if not valid.all():
        position = int(valid.argmin())
        raise DataError(
            f"an importance must be finite and not negative, but number {first + position:,}"
            f" is {importance.flat[position]}"
        )


def idle_columns(row: Array, group: int | None) -> Array:
    """Which columns are in a group without any importance. With no size, the row is one group."""
    size = group or row.size
    is_zero = np.append(row < np.float32(_AS_GOOD_AS_ZERO), np.ones(-row.size % size, bool))
    return np.repeat(is_zero.reshape(-1, size).all(axis=1), size)[: row.size]


@functools.cache
def keeping_idle_columns(make_weights: MakeWeights, group: int | None) -> MakeWeights:
    """Idle columns get the median of the row's importances, where ggml would lose their values."""

    def weights_of(row: Array) -> Array:
        if (idle := idle_columns(row, group)).any():
            others = row[row >= np.float32(_AS_GOOD_AS_ZERO)].astype(np.float64)
            row = np.where(idle, np.median(others) if others.size else 1.0, row.astype(np.float64))
        return make_weights(row)

    return weights_of


def importance_for(shape: Shape, given: object, block_values: int) -> Importance:
    """A caller's `importance=`, for values of `shape` whose rows are filled to whole blocks."""
    importance = as_array(given, "importance")
    if form := form_of(importance.dtype):
        importance = widened(importance, form)
    elif importance.dtype.kind not in "biu":
        raise DataError(f"importance must be real numbers, not {importance.dtype}")
    allowed = dict.fromkeys([shape[-1:], (*shape[:-2], shape[-1])])
    if importance.shape not in allowed:
        raise DataError(
            f"importance has shape {importance.shape}, but values of shape {shape} need one for"
            f" each column: shape {' or '.join(map(str, allowed))}"
        )
    require_importance(importance)
    rows = importance.reshape(math.prod(importance.shape[:-1]), shape[-1])
    if padding := -shape[-1] % block_values:
        rows = np.pad(rows, [(0, 0), (0, padding)])
    weights_of = functools.lru_cache(lambda make_weights, matrix: make_weights(rows[matrix]))
    return Importance(max(len(rows), 1), weights_of)
