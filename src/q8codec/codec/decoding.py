"""`decode`, `blocks` and `error_bound`: what Q8_0 bytes hold."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from q8codec.codec.arrays import (
    BYTE,
    Array,
    as_bytes,
    as_output,
    decoded_shape,
    output_form,
    public_dtype,
)
from q8codec.codec.pieces import STAGED_COST, Ranges
from q8codec.codec.runs import (
    bound_run,
    decode_run,
    padded_shape,
    worth_streaming,
)
from q8codec.codec.threads import run_tasks, thread_count
from q8codec.errors import DataError
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_VALUES
from q8codec.formats.registry import format_named


def byte_ranges(packed: Array) -> Ranges:
    return Ranges(packed, packed.shape[-1], BYTE)


def decode(
    data: Any,
    shape: int | Sequence[int] | None = None,
    *,
    type: str = "Q8_0",
    dtype: Any = np.float32,
    out: Any = None,
    threads: int | None = None,
) -> NDArray[Any]:
    """Decode Q8_0 bytes of shape (..., m * 34) to values of shape (..., m * 32).

    `data` is any buffer. `shape` gives the result a shape, and trims rows that were padded.
    `dtype` is float32, float16 or bfloat16. `out` is filled and returned. A scale that is not
    finite, or a value too large for `dtype`, raises a DataError that names the block.
    """
    format = format_named(str(type))
    packed, form = as_bytes(data, format), output_form(dtype)
    shape = decoded_shape(packed.shape, shape, format)
    stream = False
    if out is None:
        out = values = np.empty(shape, public_dtype(form))
    else:
        values = as_output(out, form, math.prod(shape), packed)
        stream = worth_streaming(values)
    trimmed = shape[-1] % format.block_values
    direct = packed.flags.c_contiguous and not trimmed
    workers = thread_count(threads, values.size * (1 if direct else STAGED_COST))

    if direct and workers == 1:
        decode_run(format, packed, values, form, 0, stream)
    else:
        source = byte_ranges(packed)
        target = Ranges(values.reshape(shape), padded_shape(shape, format)[-1], values.dtype)
        block_bytes, block_values = format.block_bytes, format.block_values
        count = min(source.step(block_bytes) // block_bytes, target.step(1) // block_values)
        count -= count % format.blocks_at_once  # so that a streamed output stays aligned

        def decode_range(block: int) -> None:
            part = source.read(block * block_bytes, (block + count) * block_bytes)
            first, size = block * block_values, part.size // block_bytes * block_values
            if trimmed:
                run = np.empty(size, values.dtype)
                decode_run(format, part, run, form, first)
                target.write(first, run)
            else:
                decode_run(format, part, target.read(first, first + size), form, first, stream)

        run_tasks(decode_range, range(0, packed.size // block_bytes, count), workers)
    return out  # type: ignore[no-any-return]


def blocks(data: Any, *, type: str = "Q8_0") -> NDArray[np.void]:
    """View Q8_0 bytes, without a copy, as records with the fields `scale` and `codes`."""
    format = format_named(str(type))
    packed = as_bytes(data, format)
    decoded_shape(packed.shape, format=format)
    if packed.size and packed.strides[-1] != 1:
        raise DataError(
            f"a view needs the bytes of a row side by side, not strides {packed.strides}"
        )
    return packed.view(format.dtype)


def error_bound(data: Any) -> NDArray[np.float32]:
    """For each block, how far a decoded value can be from the value that was encoded."""
    packed = as_bytes(data)
    *rows, width = decoded_shape(packed.shape)
    bounds = np.empty((*rows, width // BLOCK_VALUES), np.float32)
    source = byte_ranges(packed)
    step = source.step(BLOCK_BYTES)
    for start in range(0, source.size, step):
        part, block = source.read(start, start + step), start // BLOCK_BYTES
        bound_run(part, bounds.reshape(-1)[block:], block)
    return bounds
