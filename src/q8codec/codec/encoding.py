"""`encode`: values to Q8_0 bytes."""

import functools
import math
from contextlib import suppress
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from q8codec.codec.array_types import Out, Packed, Values
from q8codec.codec.arrays import (
    BYTE,
    Array,
    Shape,
    as_output,
    as_values,
    blocks_in_row,
    form_of,
    packed_shape,
)
from q8codec.codec.importance import Importance, chosen_method, importance_for
from q8codec.codec.pieces import STAGED_COST, Box, Flat, column_boxes
from q8codec.codec.runs import Method, encode_run, padded_shape, worth_streaming
from q8codec.codec.threads import run_tasks, thread_count
from q8codec.errors import DataError
from q8codec.formats.floats import FLOAT32, Float
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_VALUES
from q8codec.formats.q8_0.steps import GROUP

_REFINED_COST = 32  # for thread_count
_SMALL_BOX_VALUES = 1 << 17


def flat_values(values: Array) -> tuple[Flat, Float]:
    """Values as whole blocks, in a format that the kernels load."""
    form = form_of(values.dtype)
    dtype = values.dtype if form else np.dtype(np.float32)
    return Flat(values, padded_shape(values.shape)[-1], dtype), form or FLOAT32


# Programs encode the same shapes again and again, and a row takes under a microsecond.
@functools.lru_cache
def _prepared(
    shape: Shape, dtype: np.dtype[Any], pad: bool, method: str | None, weighted: bool
) -> tuple[Shape, int, Float | None, Method]:
    """The result's shape and size, the format if rows can be loaded as they are, and the method."""
    stored = packed_shape(shape, pad=pad)
    form = None if shape[-1] % BLOCK_VALUES else form_of(dtype)
    return stored, math.prod(stored), form, chosen_method(method, weighted)


def _encode_pieces(
    method: Method | Importance, values: Array, packed: Array, workers: int, stream: bool = False
) -> None:
    flat, form = flat_values(values)
    step = flat.step(BLOCK_VALUES * (GROUP if stream else 1))  # whole groups stay aligned

    def encode_piece(start: int) -> None:
        target = packed[start // BLOCK_VALUES * BLOCK_BYTES :]
        run = flat.read(start, start + step)
        if isinstance(method, Importance):
            method.encode_run(run, form, target, start, values.shape)
        else:
            encode_run(method, run, form, target, start, values.shape, stream)

    run_tasks(encode_piece, range(0, flat.size, step), workers)


def _encode_boxes(method: Method, values: Array, packed: Array, workers: int) -> bool:
    """False if the array does not need boxes, or has a bad value: pieces find the first one."""

    def encode_box(box: Box) -> None:
        start, stop = (blocks_in_row(n) * BLOCK_BYTES for n in (box[-1].start, box[-1].stop))
        target = packed[(*box[:-1], slice(start, stop))]
        matrix = values[box].reshape(-1, box[-1].stop - box[-1].start)
        part = np.empty(target.size, BYTE)
        _encode_pieces(method, matrix, part, 1)
        target[...] = part.reshape(target.shape)

    if boxes := column_boxes(values):
        with suppress(DataError):
            # Small boxes are mostly Python's time, where threads only queue for the GIL.
            are_small = values.size / len(boxes) < _SMALL_BOX_VALUES
            run_tasks(encode_box, boxes, 1 if are_small else workers)
            return True
    return False


@overload
def encode(
    x: Values,
    *,
    out: None = None,
    pad: bool = False,
    threads: int | None = None,
    method: Method | None = None,
    importance: Values | None = None,
) -> NDArray[np.uint8]: ...
@overload
def encode(
    x: Values,
    *,
    out: Out,
    pad: bool = False,
    threads: int | None = None,
    method: Method | None = None,
    importance: Values | None = None,
) -> Out: ...
def encode(
    x: Values,
    *,
    out: Packed | None = None,
    pad: bool = False,
    threads: int | None = None,
    method: Method | None = None,
    importance: Values | None = None,
) -> Packed:
    """Encode values as Q8_0, with 34 bytes for every 32 values of a row.

    Args:
        x: A NumPy array in any memory order, a PyTorch or DLPack array on the CPU, or a list.
            float32, float16 and bfloat16 are read as they are. float64 and signed integers are
            rounded to float32 first.
        out: A C-contiguous uint8 array, tensor or buffer of the result's size, to fill. It may
            not overlap `x`. After an error it is partly filled.
        pad: Fill each row with zeros to a multiple of 32. Without it, other widths are refused.
        threads: The number of threads, at most 256. By default, one for a small array and up to
            8 for a large one. The bytes never depend on it.
        method: "reference", the default, gives llama.cpp's bytes. "refined" gives ordinary Q8_0
            with less error, more slowly.
        importance: How much an error costs in each column: n numbers that are not negative, such
            as the mean squares of the inputs that the columns will multiply. For a stack of
            matrices of shape (e, m, n) it may be (e, n). It selects the refined method.

    Returns:
        `out`, or for values of shape (..., n) a new uint8 array of shape (..., n / 32 * 34).

    Raises:
        DataError: A value is NaN or infinite, or has a magnitude of 8,321,040 or more; the message
            gives its index. Or the shape, the dtype or another argument cannot be used.

    Example:
        >>> q8codec.encode(np.ones((4, 64))).shape
        (4, 68)
    """
    values = as_values(x)
    asked, weighted = None if method is None else str(method), importance is not None
    stored, size, form, method = _prepared(values.shape, values.dtype, bool(pad), asked, weighted)
    if out is None:
        out = packed = np.empty(stored, BYTE)
        stream = False
    else:
        packed = as_output(out, None, size, values)
        stream = worth_streaming(packed)
    direct = form and values.flags.c_contiguous
    cost = _REFINED_COST if method == "refined" else 1 if direct else STAGED_COST
    workers = thread_count(threads, values.size * cost)
    if weighted:
        weights = importance_for(values.shape, importance)
        _encode_pieces(weights, values, packed.reshape(-1), workers)
    elif form and direct and workers == 1:
        encode_run(method, values, form, packed, 0, values.shape, stream)
    elif not _encode_boxes(method, values, packed.reshape(stored), workers):
        _encode_pieces(method, values, packed.reshape(-1), workers, stream)
    return out
