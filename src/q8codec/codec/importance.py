"""The importance of an array's columns, as the integer weights that the refined search takes."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from q8codec.codec.arrays import Array, Shape, as_array, blocks_in_row, form_of
from q8codec.codec.runs import Method, encode_run, padded_shape, require_method, widened
from q8codec.errors import DataError
from q8codec.formats.floats import Float
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_VALUES
from q8codec.formats.q8_0.refine import WEIGHT_TOTAL

# Each column of a block gets this much whatever its importance, 3% of the total between them.
# A column that the calibration never excited may still matter to other input.
LEAST_WEIGHT = 32
_RESOLUTION = 1 << 24


class Importance(NamedTuple):
    """The weights of an array that is a stack of equal matrices, each with weights of its own."""

    matrices: int
    weights_of: Callable[[int], Array]  # the `block_weights` of the matrix with this number

    def encode_run(self, run: Array, form: Float, packed: Array, first: int, shape: Shape) -> None:
        """As `runs.encode_run`, cutting the run where one matrix ends and the next begins."""
        matrix_size = math.prod(padded_shape(shape)) // self.matrices
        values, target = run.reshape(-1), packed.reshape(-1)
        while values.size:
            matrix, offset = divmod(first, matrix_size)
            part, weights = values[: matrix_size - offset], self.weights_of(matrix)
            encode_run("refined", part, form, target, first, shape, weights=weights)
            values, first = values[part.size :], first + part.size
            target = target[part.size // BLOCK_VALUES * BLOCK_BYTES :]


def chosen_method(method: str | None, weighted: bool) -> Method:
    """Weights call for the refined method; the reference has no use for them."""
    if method is None:
        return "refined" if weighted else "reference"
    require_method(method)
    if weighted and method != "refined":
        raise DataError("the reference method cannot use importances; leave the method out")
    return cast(Method, method)


def require_importance(importance: Array, first: int = 0) -> None:
    """`first` is the position of these values among all, for the message."""
    valid = np.isfinite(importance) & (importance >= 0)
    if not valid.all():
        position = int(valid.argmin())
        raise DataError(
            f"an importance must be finite and not negative, but number {first + position:,}"
            f" is {importance.flat[position]}"
        )


def block_weights(importance: Array) -> Array:
    """One row of importances as int16 of shape (blocks, 32), by the rule in spec/q8_0.md.

    Sums are of integers, so that the order in which a CPU adds them cannot change a byte.
    """
    padded = np.zeros((blocks_in_row(importance.size), BLOCK_VALUES))
    padded.reshape(-1)[: importance.size] = importance
    largest = padded.max(axis=1, keepdims=True)
    relative = np.divide(padded, largest, out=np.ones_like(padded), where=largest > 0)
    shares = (relative * _RESOLUTION).astype(np.int64)
    to_share = WEIGHT_TOTAL - BLOCK_VALUES * LEAST_WEIGHT
    weights = shares * to_share // shares.sum(axis=1, keepdims=True) + LEAST_WEIGHT
    return np.asarray(weights, np.int16)


def importance_for(shape: Shape, given: object) -> Importance:
    """A caller's `importance=`, for values of `shape`."""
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
    weights_of = functools.lru_cache(lambda matrix: block_weights(rows[matrix]))
    return Importance(max(len(rows), 1), weights_of)
