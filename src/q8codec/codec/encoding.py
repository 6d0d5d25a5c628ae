"""`encode`: values to the bytes of Q8_0, or of another type."""

import functools
import math
from contextlib import suppress
from typing import Any, Literal, NamedTuple, overload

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
from q8codec.codec.importance import importance_for
from q8codec.codec.labels import LabelledBytes, byte_dtype
from q8codec.codec.packer import Packer, packer_for
from q8codec.codec.pieces import STAGED_COST, Box, Flat, column_boxes, rows_as_stored
from q8codec.codec.runs import padded_shape, worth_streaming
from q8codec.codec.threads import MEMORY_BOUND, run_tasks, thread_count
from q8codec.errors import DataError
from q8codec.formats.encoder import Method
from q8codec.formats.floats import FLOAT32, Float
from q8codec.formats.format import BlockFormat
from q8codec.formats.q8_0.decode import q8_0
from q8codec.jit.program import STREAM_ALIGNMENT

_ONE_THREAD_BYTES = 1 << 13  # of a result: too little to share, and worth no time to ask
_SMALL_BOX_VALUES = 1 << 17
_SEARCH_STEP = 1 << 16  # values: a search takes long enough over these to share them evenly


def flat_values(values: Array, format: BlockFormat = q8_0) -> tuple[Flat, Float]:
    """Values as whole blocks, in a format that the kernels load."""
    form = form_of(values.dtype)
    dtype = values.dtype if form else np.dtype(np.float32)
    return Flat(values, padded_shape(values.shape, format)[-1], dtype), form or FLOAT32


class _Prepared(NamedTuple):
    packer: Packer
    shape: Shape  # of the result
    size: int
    dtype: np.dtype[Any]
    form: Float | None  # of the values, if their rows can be loaded as they are


# Programs encode the same shapes again and again, and a row takes under a microsecond.
@functools.lru_cache
def _prepared(
    shape: Shape, dtype: np.dtype[Any], pad: bool, type: str, method: str | None, weighted: bool
) -> _Prepared:
    packer = packer_for(type, method, weighted)
    stored = packed_shape(shape, packer.format, pad=pad)
    form = None if shape[-1] % packer.format.block_values else form_of(dtype)
    return _Prepared(packer, stored, math.prod(stored), byte_dtype(packer.format.name), form)


def _encode_pieces(
    packer: Packer, values: Array, packed: Array, workers: int, stream: bool = False
) -> None:
    format = packer.format
    flat, form = flat_values(values, format)
    # So many blocks are a multiple of the alignment that streaming needs.
    unit = packer.unit(values.shape) * (STREAM_ALIGNMENT if stream else 1)
    step = flat.step(unit)
    if packer.encoder.cost > MEMORY_BOUND and flat.is_direct:
        step = min(step, _SEARCH_STEP // unit * unit)
    step = step or unit

    def encode_piece(start: int) -> None:
        target = packed[start // format.block_values * format.block_bytes :]
        packer.pack(flat.read(start, start + step), form, target, start, values.shape, stream)

    run_tasks(encode_piece, range(0, flat.size, step), workers)


def _encode_boxes(packer: Packer, values: Array, packed: Array, workers: int) -> bool:
    """False if the array does not need boxes, or has a bad value: pieces find the first one."""
    format = packer.format

    def encode_box(box: Box) -> None:
        columns = box[-1].start, box[-1].stop
        start, stop = (blocks_in_row(n, format) * format.block_bytes for n in columns)
        order = rows_as_stored(values)
        target = packed[(*box[:-1], slice(start, stop))].transpose(order)
        matrix = values[box].transpose(order).reshape(-1, box[-1].stop - box[-1].start)
        part = np.empty(target.size, BYTE)
        _encode_pieces(packer, matrix, part, 1)
        target[...] = part.reshape(target.shape)

    if boxes := column_boxes(values, format.block_values):
        with suppress(DataError):
            # Small boxes are mostly Python's time, where threads only queue for the GIL.
            are_small = values.size / len(boxes) * packer.encoder.cost < _SMALL_BOX_VALUES
            run_tasks(encode_box, boxes, 1 if are_small else workers)
            return True
    return False


@overload
def encode(
    x: Values,
    *,
    type: Literal["Q8_0"] = "Q8_0",
    out: None = None,
    pad: bool = False,
    threads: int | None = None,
    method: Method | None = None,
    importance: Values | None = None,
) -> NDArray[np.uint8]: ...
@overload
def encode(  # type: ignore[overload-overlap]
    x: Values,
    *,
    type: Literal["Q8_0"] = "Q8_0",
    out: Out,
    pad: bool = False,
    threads: int | None = None,
    method: Method | None = None,
    importance: Values | None = None,
) -> Out: ...
@overload
def encode(
    x: Values,
    *,
    type: str,
    out: Packed | None = None,
    pad: bool = False,
    threads: int | None = None,
    method: Method | None = None,
    importance: Values | None = None,
) -> NDArray[Any]: ...
def encode(
    x: Values,
    *,
    type: str = "Q8_0",
    out: Packed | None = None,
    pad: bool = False,
    threads: int | None = None,
    method: Method | None = None,
    importance: Values | None = None,
) -> Packed:
    """Encode values as Q8_0, with 34 bytes for every 32 values of a row, or as another type.

    Args:
        x: A NumPy array in any memory order, a PyTorch or DLPack array on the CPU, or a list.
            float32, float16 and bfloat16 are read as they are. float64 and signed integers are
            rounded to float32 first.
        type: Q8_0, Q4_0, Q4_1, Q5_0, Q5_1 or IQ4_NL, whose blocks hold 32 values; or Q2_K, Q3_K,
            Q4_K, Q5_K, Q6_K or IQ4_XS, whose blocks hold 256.
        out: A C-contiguous uint8 array, tensor or buffer of the result's size, to fill. It may
            not overlap `x`. After an error it is partly filled.
        pad: Fill each row with zeros to whole blocks. Without it, other widths are refused.
        threads: The number of threads. By default, one for a small array, up to 8 for a large
            one, and every core where scales are searched. The bytes never depend on it.
        method: "reference", the default, gives llama.cpp's bytes. "refined" gives ordinary Q8_0
            with less error, more slowly.
        importance: How much an error costs in each column: n numbers that are not negative, such
            as the mean squares of the inputs that the columns will multiply. For a stack of
            matrices of shape (e, m, n) it may be (e, n). For Q8_0 it selects the refined method.
            For the other types it gives the bytes of llama.cpp with an importance matrix,
            except that a group of columns whose importances are all zero keeps its values.

    Returns:
        `out`, or for values of shape (..., n) a new uint8 array of shape (..., n / 32 * 34).
        The bytes of another type come as an array, or as a view of `out`, whose one-byte dtype
        names that type, so that they are never taken for Q8_0. `.view(np.uint8)` drops the name.

    Raises:
        DataError: A value is NaN or infinite, or would overflow its block's scale, as 8,321,040
            does in Q8_0; the message gives its index. Or another argument cannot be used.

    Example:
        >>> q8codec.encode(np.ones((4, 64))).shape
        (4, 68)
    """
    values = as_values(x)
    asked, weighted = None if method is None else str(method), importance is not None
    packer, shape, size, labelled, form = _prepared(
        values.shape, values.dtype, bool(pad), str(type), asked, weighted
    )
    stream = False
    if out is None:
        out = packed = np.empty(shape, BYTE)
    else:
        packed = as_output(out, None, size, values, labelled)
        stream = worth_streaming(packed)
    if labelled is not BYTE:
        out, packed = packed.view(labelled, LabelledBytes).reshape(shape), packed.view(BYTE)
    direct, workers = form and values.flags.c_contiguous, 1
    if threads is not None or size > _ONE_THREAD_BYTES:
        cost = packer.encoder.cost
        workers = thread_count(threads, values.size, cost if direct else max(cost, STAGED_COST))
    if weighted:
        columns = importance_for(values.shape, importance, packer.format.block_values)
        _encode_pieces(packer._replace(importance=columns), values, packed.reshape(-1), workers)
    elif form and direct and workers == 1:
        packer.pack(values, form, packed, 0, values.shape, stream)
    elif not _encode_boxes(packer, values, packed.reshape(shape), workers):
        _encode_pieces(packer, values, packed.reshape(-1), workers, stream)
    return out
