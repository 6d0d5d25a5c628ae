"""`matmul`: products with Q8_0 rows where they lie."""

import functools
import itertools
import math
from typing import Protocol, overload

import numpy as np
from numpy.typing import NDArray

from q8codec.codec.array_types import Out, Packed, Values
from q8codec.codec.arrays import (
    Array,
    Shape,
    as_bytes,
    as_output,
    as_values,
    decoded_shape,
    form_of,
)
from q8codec.codec.decoding import flat_bytes
from q8codec.codec.pieces import Flat
from q8codec.codec.runs import recast_run, require_buffers, require_finite_blocks
from q8codec.codec.threads import run_tasks, thread_count
from q8codec.errors import DataError, naming
from q8codec.formats.floats import FLOAT32
from q8codec.formats.q8_0.decode import q8_0
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_VALUES
from q8codec.formats.q8_0.product import (
    MOST_TOGETHER,
    MOST_VECTORS,
    ROW_MULTIPLE,
    multiply_batch,
    multiply_vectors,
)
from q8codec.jit.program import DONE

_FLOAT32 = np.dtype(np.float32)
_LEAST_BATCH = 16  # fewer vectors do not repay decoding the rows into memory
_STAGED_BYTES = 1 << 20  # of vectors or rows that must be copied first, on each thread
_PIECES_PER_THREAD = 4


class StoredRows(Protocol):
    """A `Tensor` of an open model."""

    @property
    def name(self) -> str: ...
    @property
    def raw(self) -> NDArray[np.uint8]: ...


@functools.cache
def _every_fp16() -> Array:
    return _as_float32(np.arange(1 << 16, dtype=np.uint16).view(np.float16))


def _even_share(count: int, most: int) -> int:
    """The size of the fewest groups of at most `most` that hold `count`, made nearly equal."""
    groups = math.ceil(count / most)
    return math.ceil(count / groups)


def multiply_run(x: Array, packed: Array, out: Array, first_block: int) -> None:
    """Fill `out`, whose rows need not be adjacent, from contiguous matrices that are not empty."""
    rows, row_blocks = len(packed), packed.shape[1] // BLOCK_BYTES
    vectors = require_buffers(x, row_blocks * BLOCK_VALUES * FLOAT32.size, out[0], 0)
    require_buffers(packed, row_blocks * BLOCK_BYTES, out[0], FLOAT32.size)
    if not (0 < vectors <= MOST_VECTORS and rows and out.shape == (vectors, rows)):
        raise ValueError(f"a kernel cannot multiply {x.shape} by {packed.shape} into {out.shape}")
    arguments = x, vectors, packed, rows, row_blocks, out, out.strides[0]
    if vectors < _LEAST_BATCH:
        together = _even_share(vectors, MOST_TOGETHER)
        if multiply_vectors.variant(together)(*arguments, _every_fp16()) == DONE:
            return
        # That kernel may scale each block last, so a huge x can overflow there although the
        # product does not. Whatever is not finite therefore gets a second opinion.
    if multiply_batch.variant()(*arguments) != DONE:
        require_finite_blocks(q8_0, packed, first_block)


def _as_float32(run: Array) -> Array:
    form = form_of(run.dtype)
    if form is None or form == FLOAT32:
        return run.astype(np.float32, copy=False)
    values = np.empty(run.size, np.float32)
    recast_run(run, form, values, FLOAT32, 0, run.shape)
    return values


def _is_float32_run(x: Array) -> bool:
    return x.dtype == _FLOAT32 and x.flags.c_contiguous


def _vectors_in_piece(x: Array, vectors: int) -> int:
    """The number of threads plays no part, because the last bits of a result depend on this."""
    most = MOST_VECTORS
    if not _is_float32_run(x):
        fit_when_copied = _STAGED_BYTES // (x.shape[-1] * FLOAT32.size)
        most = min(most, max(fit_when_copied, MOST_TOGETHER))
    return _even_share(vectors, most)


def _rows_in_piece(packed: Array, workers: int) -> int:
    rows, row_bytes = len(packed), packed.shape[1]
    if workers > 1:
        share = rows / (workers * _PIECES_PER_THREAD)
        rows = math.ceil(share / ROW_MULTIPLE) * ROW_MULTIPLE
    if not packed.flags.c_contiguous:
        fit_when_copied = _STAGED_BYTES // row_bytes
        rows = min(rows, max(fit_when_copied, 1))
    return rows


def _multiply_pieces(x: Array, packed: Array, out: Array, workers: int) -> None:
    """Cut `out` into boxes, each the product of some vectors with some rows."""
    (vectors, rows), width, row_bytes = out.shape, x.shape[-1], packed.shape[1]
    flat_x, flat_packed = Flat(x, width, x.dtype), flat_bytes(packed)
    vector_step, row_step = _vectors_in_piece(x, vectors), _rows_in_piece(packed, workers)

    def multiply_piece(corner: tuple[int, int]) -> None:
        first_vector, first_row = corner
        end_vector, end_row = first_vector + vector_step, first_row + row_step
        some_x = _as_float32(flat_x.read(first_vector * width, end_vector * width))
        some_rows = flat_packed.read(first_row * row_bytes, end_row * row_bytes)
        target = out[first_vector:end_vector, first_row:end_row]
        first_block = first_row * row_bytes // BLOCK_BYTES
        multiply_run(some_x, some_rows.reshape(-1, row_bytes), target, first_block)

    corners = itertools.product(range(0, vectors, vector_step), range(0, rows, row_step))
    run_tasks(multiply_piece, list(corners), workers)


def _operands(x: Values, data: object) -> tuple[Array, Array]:
    try:
        packed = as_bytes(data)
    except DataError as error:
        try:
            as_bytes(getattr(x, "raw", x)), as_values(data)
        except DataError:
            raise error from None
        raise DataError(
            "the arguments are swapped: matmul(x, data) takes the vectors first and the packed"
            " rows second, and gives x @ decode(data).T"
        ) from None
    return as_values(x), packed


def _product_shape(x: Shape, stored: Shape) -> Shape:
    if len(stored) > 2:
        raise DataError(
            f"data must be one matrix, but has {len(stored)} axes;"
            " pass data[i] or, for a Tensor, tensor.raw[i]"
        )
    width = decoded_shape(stored)[-1]
    if x[-1:] != (width,):
        hint = ""
        if len(stored) == 1 and x and 0 < x[-1] < width:
            hint = "; flat bytes are one row, so reshape them to (rows, bytes in a row)"
        elif x and 0 < width - x[-1] < BLOCK_VALUES:
            hint = "; if the rows were padded, pad x with zeros too"
        elif x[-1:] == stored[:-1]:
            hint = "; matmul gives x @ decode(data).T, and x @ decode(data) is the other product"
        raise DataError(f"x has shape {x}, but the rows of data have {width:,} values{hint}")
    return x[:-1] + stored[:-1]


def _as_result(out: Packed, shape: Shape, x: Array, packed: Array) -> Array:
    result = as_output(out, FLOAT32, math.prod(shape), x)
    if result.ndim > 1 and result.shape != shape:
        raise DataError(f"out has shape {result.shape}, but the result has shape {shape}")
    if np.may_share_memory(result, packed):
        raise DataError("out overlaps the data")
    return result


@overload
def matmul(
    x: Values, data: Packed | StoredRows, *, out: None = None, threads: int | None = None
) -> NDArray[np.float32]: ...
@overload
def matmul(
    x: Values, data: Packed | StoredRows, *, out: Out, threads: int | None = None
) -> Out: ...
def matmul(
    x: Values, data: Packed | StoredRows, *, out: Packed | None = None, threads: int | None = None
) -> Packed:
    """Compute `x @ decode(data).T` without the decoded copy, as accurately as in float32.

    Args:
        x: One vector of shape (n,) or a batch of shape (..., n), as `encode` takes values. It is
            used as float32, and never rounded to 8 bits. NaN and infinity pass into the result,
            and no gradient is recorded.
        data: Q8_0 rows of shape (m, n / 32 * 34), or a Q8_0 `Tensor` of shape (m, n). A tensor is
            read through the mapping of its file.
        out: A C-contiguous float32 array or tensor of the result's shape, to fill. It may not
            overlap the inputs. After an error it is partly filled.
        threads: The number of threads, at most 256. By default, one for a small product and up to
            8 for a large one. The result never depends on it.

    Returns:
        `out`, or a new float32 NumPy array of shape (..., m).

    Raises:
        DataError: A scale is not finite; the message names its block. Or the data is not Q8_0, or
            the shapes do not agree.
        FileError: The tensor's file is closed, or cannot be read.

    Example:
        >>> q8codec.matmul(np.ones((2, 64)), q8codec.encode(np.full((3, 64), 127)))
        array([[8128., 8128., 8128.],
               [8128., 8128., 8128.]], dtype=float32)
    """
    if type(data) is not np.ndarray and hasattr(data, "raw") and hasattr(data, "name"):
        raw = data.raw
        with naming(f"tensor {data.name!r}"):
            return _multiply(x, raw, out, threads)
    return _multiply(x, data, out, threads)


def _multiply(x: Values, data: object, out: Packed | None, threads: int | None) -> Packed:
    values, packed = _operands(x, data)
    shape = _product_shape(values.shape, packed.shape)
    if out is None:
        out = result = np.empty(shape, np.float32)
    else:
        result = _as_result(out, shape, values, packed)
    vectors, rows = math.prod(values.shape[:-1]), math.prod(packed.shape[:-1])
    # A second thread joins at some 5 ms of work, of which starting it is a small part.
    workers = thread_count(threads, rows * values.shape[-1] * (vectors + 1) // 8)
    if not (values.size and rows):
        result.fill(0)
        return out
    packed, matrix = packed.reshape(rows, -1), result.reshape(vectors, rows)
    direct = _is_float32_run(values) and packed.flags.c_contiguous
    if direct and workers == 1 and vectors <= MOST_VECTORS:
        multiply_run(values, packed, matrix, 0)
    else:
        _multiply_pieces(values, packed, matrix, workers)
    return out
