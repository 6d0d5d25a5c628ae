"""Symmetric int8 on plain sequences: float64, halves to even, lists out."""

from collections.abc import Sequence

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.errors import DataError
from q8codec.lab.numbers import as_floats, as_matrix, whole
from q8codec.lab.quantizer import apply
from q8codec.lab.scheme import Scheme


def _flat(values: Sequence[float]) -> Array:
    flat = as_floats(values).astype(float).ravel()
    return as_matrix(flat)[0] if flat.size else flat


def _quantize_flat(flat: Array, block_size: int) -> tuple[list[int], list[float]]:
    scheme = Scheme(granularity="block", block_size=block_size)
    if not flat.size:
        return [], []
    result = apply(flat, scheme)
    return result.codes.tolist(), result.scales.ravel().tolist()


def quantize(values: Sequence[float]) -> tuple[list[int], float]:
    """Codes within ±127, and their scale: the largest magnitude over 127, or 1.0 if that is 0."""
    flat = _flat(values)
    codes, scales = _quantize_flat(flat, max(flat.size, 1))
    return codes, scales[0] if scales else 1.0


def dequantize(codes: Sequence[int], scale: float) -> list[float]:
    return dequantize_blocked(codes, [scale][: len(codes)], len(codes) or 1)


def quantize_blocked(values: Sequence[float], block_size: int) -> tuple[list[int], list[float]]:
    """`quantize` each run of `block_size` values on its own. The last may be short."""
    return _quantize_flat(_flat(values), block_size)


def dequantize_blocked(
    codes: Sequence[int], scales: Sequence[float], block_size: int
) -> list[float]:
    flat, size = _flat(codes), whole(block_size, "the block size", 1)
    needed = -(-flat.size // size)
    if len(scales) != needed:
        raise DataError(
            f"{flat.size} codes in blocks of {size} need {needed} scales, not {len(scales)}"
        )
    block_of_each = np.arange(flat.size) // min(size, flat.size or 1)
    return list((flat * _flat(scales)[block_of_each]).tolist())
