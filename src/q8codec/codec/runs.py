"""Kernel calls on contiguous runs, and the errors for what the kernels refuse.

A run starts at flat position `first` of an array of `shape`; errors use both to name the place.
Kernels trust their arguments, so each function here checks its buffers first.
"""

import math

import numpy as np

from q8codec.codec.arrays import BYTE, Array, Shape, blocks_in_row
from q8codec.errors import DataError
from q8codec.formats.decode import decode_blocks, scan_blocks
from q8codec.formats.floats import BFLOAT16, FLOAT32, Float
from q8codec.formats.format import BlockFormat
from q8codec.formats.q8_0.check import bound_blocks
from q8codec.formats.q8_0.decode import q8_0
from q8codec.formats.q8_0.layout import (
    BLOCK_BYTES,
)
from q8codec.formats.recast import recast_floats
from q8codec.jit.program import DONE, STREAM_ALIGNMENT

_INFINITY_BITS = {
    "float16": 0x7C00,
    "bfloat16": 0x7F80,
    "float32": 0xFF << 23,
    "float64": 0x7FF << 52,
}
_NO_OUTPUT = np.empty(0, BYTE)
_LARGER_THAN_CACHES = 32 << 20
_NEARBY = 512  # values: recasting stops less than this far before the cause


def require_buffers(
    source: Array, unit: int, target: Array, size: int, stream: bool = False
) -> int:
    """The number of `unit`-byte items in `source`, if `target` has `size` bytes for each.

    Raises ValueError, not a Q8Error: a wrong buffer is a fault of the program, not of its data.
    """
    count, flags = source.nbytes // unit, target.flags
    if source.nbytes % unit or not source.flags.c_contiguous:
        raise ValueError(f"a kernel's input must be contiguous, in whole items of {unit} bytes")
    if target.nbytes < count * size or not (flags.c_contiguous and flags.writeable):
        raise ValueError(f"a kernel's output must be {count * size} contiguous, writable bytes")
    if stream and target.ctypes.data % STREAM_ALIGNMENT:
        raise ValueError(f"a streamed output must start on a multiple of {STREAM_ALIGNMENT} bytes")
    return count


def worth_streaming(out: Array) -> bool:
    """Whether to write a caller's `out` past the cache.

    Never a new array: the system has just zeroed its pages, so they are in the cache.
    """
    return out.nbytes >= _LARGER_THAN_CACHES and not out.ctypes.data % STREAM_ALIGNMENT


def index_text(position: int, shape: Shape) -> str:
    index = tuple(int(i) for i in np.unravel_index(position, shape or (1,)))
    return f"index {index[0] if len(index) == 1 else index}"


def padded_shape(shape: Shape, format: BlockFormat = q8_0) -> Shape:
    return (*shape[:-1], blocks_in_row(shape[-1], format) * format.block_values)


def widened(run: Array, form: Float) -> Array:
    """Values as float64, slowly: for messages."""
    if form.name == BFLOAT16.name:
        run = (run.view(">u2" if form.swapped else "<u2").astype("u4") << 16).view("f4")
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return run.astype(np.float64)


def name_of(not_finite: float) -> str:
    return "NaN" if math.isnan(not_finite) else "infinity" if not_finite > 0 else "-infinity"


def require_finite_values(run: Array, form: Float, first: int, shape: Shape) -> None:
    order = ">" if form.swapped else "<"
    signed, unsigned = (run.view(f"{order}{kind}{form.size}") for kind in "iu")
    # As integers, the positive non-finite values are the highest signed and the negative ones
    # the highest unsigned: two quick maxima, and no temporary array.
    infinity, sign = _INFINITY_BITS[form.name], 1 << 8 * form.size - 1
    if int(signed.max(initial=0)) >= infinity or int(unsigned.max(initial=0)) >= sign + infinity:
        values = widened(run, form)
        offset = int(np.isfinite(values).argmin())
        raise DataError(f"{name_of(values[offset])} at {index_text(first + offset, shape)}")


def _undecodable(
    format: BlockFormat, packed: Array, stop: int, first_block: int, form: Float
) -> DataError:
    """Why a careful kernel stopped, which it does at most `blocks_at_once` before the cause."""
    rows = packed.reshape(-1).view(BYTE).reshape(-1, format.block_bytes)
    decode = decode_blocks.variant(format=format, form=FLOAT32, stream=False, careful=True)
    values = np.empty(format.block_values, np.float32)
    for number, block in enumerate(rows[stop:][: format.blocks_at_once], first_block + stop):
        if decode(block, values, 1) != DONE:
            record = block.view(format.dtype)[0]
            floats = [name for name in record.dtype.names if record[name].dtype.kind == "f"]
            bad = [f"the {name} {record[name]}" for name in floats if not np.isfinite(record[name])]
            return DataError(
                f"block {number} (at byte {number * format.block_bytes}) has"
                f" {bad[0] if bad else 'a value that is not finite'}:"
                f" the data is damaged, or is not {format.name}"
            )
    value = values[np.abs(values).argmax()]
    return DataError(f"block {number} holds {value:.9g}, which is too large for {form.name}")


def require_finite_blocks(format: BlockFormat, packed: Array, first_block: int) -> None:
    """Raise what `decode_run` to float32 would, at little more than the cost of reading scales."""
    count = require_buffers(packed, format.block_bytes, _NO_OUTPUT, 0)
    for careful in (False, True):
        stop = scan_blocks.variant(format=format, careful=careful)(packed, count)
        if stop == DONE:
            return
    raise _undecodable(format, packed, stop, first_block, FLOAT32)


def decode_run(
    format: BlockFormat, packed: Array, run: Array, form: Float, first: int, stream: bool = False
) -> None:
    size = format.block_values * form.size
    count = require_buffers(packed, format.block_bytes, run, size, stream)
    for careful in (False, True):
        decode = decode_blocks.variant(format, form, stream, careful)
        if (stop := decode(packed, run, count)) == DONE:
            return
    raise _undecodable(format, packed, stop, first // format.block_values, form)


def bound_run(packed: Array, bounds: Array, first_block: int) -> None:
    count = require_buffers(packed, BLOCK_BYTES, bounds, FLOAT32.size)
    if bound_blocks.variant()(packed, bounds, count) != DONE:
        require_finite_blocks(q8_0, packed, first_block)


def recast_run(run: Array, old: Float, out: Array, new: Float, first: int, shape: Shape) -> None:
    count = require_buffers(run, old.size, out, new.size)
    stop = recast_floats.variant(old=old, new=new)(run, out, count)
    if stop != DONE:
        nearby = widened(run.reshape(-1)[stop : stop + _NEARBY], old)
        limit = np.uint32(new.overflow).view(np.float32)
        offset = int(np.argmax(np.isfinite(nearby) & (np.abs(nearby) >= limit)))
        place = index_text(first + stop + offset, shape)
        raise DataError(f"{nearby[offset]:.9g} at {place} is too large for {new.name}")
