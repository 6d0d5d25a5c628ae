"""Symmetric int8 on plain sequences: float64, halves to even, lists out."""

import numpy as np

from q8codec.codec.array_types import Values
from q8codec.codec.arrays import Array
from q8codec.errors import DataError
from q8codec.lab.inputs import as_floats, as_matrix, whole
from q8codec.lab.quantizer import apply
from q8codec.lab.scheme import Scheme


def _flat(values: Values) -> Array:
    flat = as_floats(values).astype(float).ravel()
    return as_matrix(flat)[0] if flat.size else flat


def _quantize_flat(flat: Array, block_size: int) -> tuple[list[int], list[float]]:
    scheme = Scheme(granularity="block", block_size=block_size)
    if not flat.size:
        return [], []
    result = apply(flat, scheme)
    return result.codes.tolist(), result.scales.ravel().tolist()


def quantize(values: Values) -> tuple[list[int], float]:
    """Quantize values to symmetric 8-bit codes with one scale. Halves go to the even code.

    Args:
        values: Real numbers.

    Returns:
        Codes within ±127, and the scale: the largest magnitude over 127, or 1.0 if that is 0.

    Raises:
        DataError: A value is not finite, or has a magnitude of 1e150 or more.

    Example:
        >>> q8codec.lab.quantize([254, -254, 5])
        ([127, -127, 2], 2.0)
    """
    flat = _flat(values)
    codes, scales = _quantize_flat(flat, max(flat.size, 1))
    return codes, scales[0] if scales else 1.0


def dequantize(codes: Values, scale: float) -> list[float]:
    """Undo `quantize`.

    Args:
        codes: The codes.
        scale: Their scale.

    Returns:
        Each code times the scale.

    Raises:
        DataError: A code or the scale is not finite, or has a magnitude of 1e150 or more.

    Example:
        >>> q8codec.lab.dequantize([127, 2], 2.0)
        [254.0, 4.0]
    """
    return list((_flat(codes) * _flat([scale]).item()).tolist())


def quantize_blocked(values: Values, block_size: int) -> tuple[list[int], list[float]]:
    """Quantize each block of values on its own, as `quantize` does.

    Args:
        values: Real numbers.
        block_size: The number of values in a block. The last block may have fewer.

    Returns:
        The codes, and a scale for each block.

    Raises:
        DataError: `quantize` refuses a value, or the block size is not a whole number above 0.

    Example:
        >>> q8codec.lab.quantize_blocked([127, 1, 254], 2)
        ([127, 1, 127], [1.0, 2.0])
    """
    return _quantize_flat(_flat(values), block_size)


def dequantize_blocked(codes: Values, scales: Values, block_size: int) -> list[float]:
    """Undo `quantize_blocked`.

    Args:
        codes: The codes.
        scales: A scale for each block.
        block_size: The number of codes in a block. The last block may have fewer.

    Returns:
        Each code times its block's scale.

    Raises:
        DataError: The scales do not match the blocks in number, or `dequantize` refuses a number.

    Example:
        >>> q8codec.lab.dequantize_blocked([127, 1, 127], [1.0, 2.0], 2)
        [127.0, 1.0, 254.0]
    """
    flat, flat_scales, size = _flat(codes), _flat(scales), whole(block_size, "the block size", 1)
    needed = -(-flat.size // size)
    if flat_scales.size != needed:
        raise DataError(
            f"{flat.size} codes in blocks of {size} need {needed} scales, not {flat_scales.size}"
        )
    block_of_each = np.arange(flat.size) // min(size, flat.size or 1)
    return list((flat * flat_scales[block_of_each]).tolist())
