"""`decode`, `schema`, `blocks` and `error_bound`: what packed bytes hold."""

import functools
import math
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from construct import Struct
from numpy.typing import NDArray

from q8codec.codec.array_types import FloatType, Out, Packed
from q8codec.codec.arrays import (
    BYTE,
    Array,
    as_bytes,
    as_output,
    as_packed,
    decoded_shape,
    form_for,
    output_form,
    public_dtype,
)
from q8codec.codec.labels import record_dtype
from q8codec.codec.pieces import STAGED_COST, Flat
from q8codec.codec.runs import bound_run, decode_run, padded_shape, worth_streaming
from q8codec.codec.threads import run_tasks, thread_count
from q8codec.errors import DataError
from q8codec.formats.floats import FLOAT32, Float
from q8codec.formats.format import BlockFormat
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_VALUES
from q8codec.formats.registry import format_named


def flat_bytes(packed: Array) -> Flat:
    return Flat(packed, packed.shape[-1], BYTE)


# Programs decode the same shapes again and again, and a row takes under a microsecond.
_natural_shape = functools.lru_cache(decoded_shape)


def _decode_pieces(
    format: BlockFormat, packed: Array, values: Array, form: Float, workers: int, stream: bool
) -> None:
    """For bytes that are not contiguous, rows that are trimmed, or several threads."""
    block_bytes, block_values = format.block_bytes, format.block_values
    source = flat_bytes(packed)
    target = Flat(values, padded_shape(values.shape, format)[-1], values.dtype)
    trimmed = target.shape != values.shape
    count = min(source.step(block_bytes) // block_bytes, target.step(1) // block_values)
    count -= count % format.blocks_at_once  # so that a streamed output stays aligned

    def decode_piece(block: int) -> None:
        part = source.read(block * block_bytes, (block + count) * block_bytes)
        first, size = block * block_values, part.size // block_bytes * block_values
        if trimmed:
            run = np.empty(size, values.dtype)
            decode_run(format, part, run, form, first)
            target.write(first, run)
        else:
            decode_run(format, part, target.read(first, first + size), form, first, stream)

    run_tasks(decode_piece, range(0, packed.size // block_bytes, count), workers)


@overload
def decode(
    data: Packed,
    shape: int | Sequence[int] | None = None,
    *,
    type: str | None = None,
    dtype: FloatType | None = None,
    out: None = None,
    threads: int | None = None,
) -> NDArray[np.floating[Any]]: ...
@overload
def decode(
    data: Packed,
    shape: int | Sequence[int] | None = None,
    *,
    type: str | None = None,
    dtype: FloatType | None = None,
    out: Out,
    threads: int | None = None,
) -> Out: ...
def decode(
    data: Packed,
    shape: int | Sequence[int] | None = None,
    *,
    type: str | None = None,
    dtype: FloatType | None = None,
    out: Packed | None = None,
    threads: int | None = None,
) -> Packed:
    """Decode blocks of Q8_0 or of any other GGML type, to the values that llama.cpp gets.

    Args:
        data: Whole blocks, as bytes, any other buffer, or an array or CPU tensor of uint8. An
            array's last axis holds the bytes of a row. It may also be a `Tensor` of an open model.
        shape: The shape of the result. One size may be -1. If the last size is not a whole number
            of blocks, the rows are taken to have been padded, and are trimmed.
        type: The name of a GGML type, such as "Q4_K". spec/types.md lists them. A `Tensor`, its
            `raw` bytes and those from `encode` know their own. Other bytes are Q8_0 by default.
        dtype: float32, float16 or bfloat16, as a name or as NumPy's or PyTorch's dtype. The two
            narrow ones get the float32 value, rounded to nearest. By default, that of `out`, or
            float32.
        out: A C-contiguous array or tensor of `dtype` and of the result's size, to fill. It may
            not overlap `data`. After an error it is partly filled.
        threads: The number of threads, at most 256. By default, one for a small array and up to
            8 for a large one. The values never depend on it.

    Returns:
        `out`, or a new array. Without `shape`, each row of bytes gives a row of values.

    Raises:
        DataError: A value is not finite, or is too large for `dtype`; the message names its block.
            Or the data is not whole blocks, or another argument cannot be used.

    Example:
        >>> q8codec.decode(q8codec.encode(np.ones((4, 64)))).shape
        (4, 64)
        >>> q8codec.decode(b"\\x00\\x3c" + bytes(range(16)), type="Q4_0")[:4]
        array([-8., -7., -6., -5.], dtype=float32)
    """
    packed, format = as_packed(data, type)
    form = output_form(dtype) if dtype is not None else FLOAT32 if out is None else form_for(out)
    if shape is None:
        shape = _natural_shape(packed.shape, None, format)
    else:
        shape = decoded_shape(packed.shape, shape, format)
    stream = False
    if out is None:
        out = values = np.empty(shape, public_dtype(form))
    else:
        values = as_output(out, form, math.prod(shape), packed)
        stream = worth_streaming(values)
    direct = packed.flags.c_contiguous and not shape[-1] % format.block_values
    workers = thread_count(threads, values.size * (1 if direct else STAGED_COST))
    if direct and workers == 1:
        decode_run(format, packed, values, form, 0, stream)
    else:
        _decode_pieces(format, packed, values.reshape(shape), form, workers, stream)
    return out


def schema(type: str = "Q8_0") -> Struct:
    """The Construct schema of one block, to parse and build with or to put in your own structures.

    `encode` and `decode` take their layout from the same schema. It is little-endian.

    Args:
        type: The name of any type that `decode` takes. spec/types.md explains the fields.

    Returns:
        A new `construct.Struct`. Q8_0's has the fields `scale` and `codes`.

    Raises:
        DataError: No type of block has this name.

    Example:
        >>> block = q8codec.schema().parse(q8codec.encode(np.full(32, 127)))
        >>> block.scale, block.codes[0], len(q8codec.schema().build(block))
        (1.0, 127, 34)
        >>> q8codec.schema("Q4_K").sizeof()
        144
    """
    return Struct(*format_named(str(type)).schema.subcons)


def blocks(data: Packed, *, type: str | None = None) -> NDArray[np.void]:
    """View packed bytes, without a copy, as a record for each block.

    Args:
        data: Whole blocks, as for `decode`. Writing to the records changes it.
        type: The name of a GGML type, as for `decode`. Q8_0's records have the fields `scale` and
            `codes`, and spec/types.md gives those of the other types.

    Returns:
        A structured array in the shape of `data`, with blocks in place of bytes on the last axis.

    Raises:
        DataError: The data is not whole blocks, the bytes of a row are not side by side, or the
            type is unknown.

    Example:
        >>> q8codec.blocks(q8codec.encode(np.full(64, 127)))["scale"]
        array([1., 1.], dtype=float16)
        >>> q8codec.blocks(bytes(144), type="Q4_K").dtype.names
        ('scale', 'minimum_scale', 'group_scales', 'codes')
    """
    packed, format = as_packed(data, type)
    decoded_shape(packed.shape, format=format)
    if packed.size and packed.strides[-1] != 1:
        raise DataError(
            f"blocks needs the bytes of a row side by side, but the strides are {packed.strides};"
            " pass np.ascontiguousarray(data)"
        )
    return packed.view(record_dtype(format))


def error_bound(data: Packed) -> NDArray[np.float32]:
    """For each Q8_0 block, how far a decoded value can be from the value that was encoded.

    The bound is a little over half the block's scale. spec/q8_0.md derives it.

    Args:
        data: Whole Q8_0 blocks, as for `decode`.

    Returns:
        An array in the shape of `data`, with blocks in place of bytes on the last axis.

    Raises:
        DataError: A scale is not finite; the message names its block. Or the data is not whole
            blocks.

    Example:
        >>> q8codec.error_bound(q8codec.encode(np.full(32, 127))).round(2)
        array([0.56], dtype=float32)
    """
    packed = as_bytes(data)
    *rows, width = decoded_shape(packed.shape)
    bounds = np.empty((*rows, width // BLOCK_VALUES), np.float32)
    source = flat_bytes(packed)
    step = source.step(BLOCK_BYTES)
    for start in range(0, source.size, step):
        part, block = source.read(start, start + step), start // BLOCK_BYTES
        bound_run(part, bounds.reshape(-1)[block:], block)
    return bounds
