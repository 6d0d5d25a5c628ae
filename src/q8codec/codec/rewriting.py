"""Encodes values that were decoded and then partly changed, so that the rest do not drift.

Encoding a changed block afresh would round its untouched values onto a new grid at every write.
Here such a block's scale changes only by powers of two. Those grids nest: an untouched value
moves only when the scale reaches a new high, and all its moves add up to under one step.
"""

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.decoding import blocks
from q8codec.codec.encoding import encode, value_ranges
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_VALUES, CODE_REACH

_FP16 = np.finfo(np.float16)


def _by_block(values: Array) -> Array:
    ranges, _ = value_ranges(values)
    return ranges.read(0, ranges.size).reshape(-1, BLOCK_VALUES)


def _nested_scales(old: Array, largest: Array) -> Array:
    """The least of old * 2**k with which the largest value still has a code."""
    _, exponent = np.frexp(largest / (CODE_REACH * old))
    wanted = np.minimum(np.ldexp(old, exponent), _FP16.max)
    scales = wanted.astype(np.float16)
    # Halving a subnormal scale can drop a bit. Up, so that the values still fit.
    return np.where(scales < wanted, (scales.view("u2") + 1).view("f2"), scales)


def rewrite(values: Array, old_values: Array, old_packed: Array) -> Array:
    """`old_values` is what `old_packed` decoded to, in the shape and dtype of `values`."""
    fresh = encode(values, pad=True).reshape(-1, BLOCK_BYTES)
    packed = old_packed.reshape(-1, BLOCK_BYTES).copy()
    x = _by_block(values)
    changed = x != _by_block(old_values)
    touched = np.flatnonzero(changed.any(axis=1))
    # Zero lies on every grid, so a block whose other values are all new is free to choose.
    is_mixed = (~changed[touched] & (x[touched] != 0)).any(axis=1)
    free, mixed = touched[~is_mixed], touched[is_mixed]
    packed[free] = fresh[free]
    if mixed.size:
        stored, x = blocks(packed)[:, 0], x[mixed].astype(np.float64)
        scales = _nested_scales(abs(stored["scale"][mixed].astype(np.float64)), abs(x).max(axis=1))
        stored["scale"][mixed] = scales
        stored["codes"][mixed] = np.rint(x / scales[:, None])
    return packed
