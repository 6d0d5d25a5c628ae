"""`encode`: values to Q8_0 bytes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from q8codec.block.layout import BLOCK_BYTES, BLOCK_VALUES
from q8codec.codec.arrays import BYTE, Array, as_output, as_values, form_of, packed_shape
from q8codec.codec.ranges import Ranges
from q8codec.codec.runs import Method, encode_run, encoder_for, padded_shape
from q8codec.codec.threads import run_tasks, thread_count
from q8codec.kernels.floats import FLOAT32, Float

_REFINED_COST = 8  # a low estimate of its time over the reference's, to choose threads by


def value_ranges(values: Array) -> tuple[Ranges, Float]:
    """Values as whole blocks, in a format that the kernels load."""
    form = form_of(values.dtype)
    dtype = values.dtype if form else np.dtype(np.float32)
    return Ranges(values, padded_shape(values.shape)[-1], dtype), form or FLOAT32


def encode(
    x: Any,
    *,
    out: Any = None,
    pad: bool = False,
    threads: int | None = None,
    method: Method = "reference",
) -> NDArray[np.uint8]:
    """Encode values of shape (..., n) as uint8 of shape (..., n / 32 * 34).

    `method="reference"` gives llama.cpp's bytes; `"refined"` gives ordinary blocks with less
    error. `pad=True` zero-fills each row to a multiple of 32. `out` is filled and returned.
    NaN, infinity and magnitudes of 8,321,040 or more raise a DataError that names the index.
    """
    values, encoder = as_values(x), encoder_for(method)
    shape = values.shape
    stored = packed_shape(shape, pad=pad)
    if out is None:
        out = packed = np.empty(stored, BYTE)
    else:
        packed = as_output(out, None, math.prod(stored), values)
    workers = thread_count(threads, values.size * (_REFINED_COST if method == "refined" else 1))

    form = form_of(values.dtype)
    if form and workers == 1 and values.flags.c_contiguous and not shape[-1] % BLOCK_VALUES:
        encode_run(encoder, values, form, packed, 0, shape)
    else:
        ranges, loaded = value_ranges(values)
        flat, step = packed.reshape(-1), ranges.step(BLOCK_VALUES)

        def encode_range(start: int) -> None:
            target = flat[start // BLOCK_VALUES * BLOCK_BYTES :]
            encode_run(encoder, ranges.read(start, start + step), loaded, target, start, shape)

        run_tasks(encode_range, range(0, ranges.size, step), workers)
    return out  # type: ignore[no-any-return]
