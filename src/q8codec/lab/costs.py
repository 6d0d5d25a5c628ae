"""What a scheme costs to store."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from q8codec.formats.format import BlockFormat
from q8codec.lab.groups import group_shape
from q8codec.lab.inputs import whole
from q8codec.lab.scheme import Scheme

_ZERO_POINT_BITS = 8


class Storage(NamedTuple):
    """What a scheme costs to store.

    Attributes:
        payload_bytes: The size of the codes.
        scale_bytes: The size of the scales.
        zero_point_bytes: The size of the zero points, or of the minimums.
        total_bytes: The sum of those three.
        bits_per_weight: The total in bits, over the number of values.
        ratio: The size of the values as float32, over the total.

    Example:
        >>> q8codec.lab.storage((16, 32), q8codec.lab.Scheme(granularity="row"))
        <Storage: 512 + 32 + 0 = 544 bytes, 8.50 bits per weight, 3.76x smaller than float32>
    """

    payload_bytes: int
    scale_bytes: int
    zero_point_bytes: int
    total_bytes: int
    bits_per_weight: float
    ratio: float

    def __repr__(self) -> str:
        size = "{:,} + {:,} + {:,} = {:,} bytes".format(*self[:4])
        rates = (
            f"{self.bits_per_weight:.2f} bits per weight, {self.ratio:.2f}x smaller than float32"
        )
        return f"<Storage: {size}, {rates}>"


def _from_bits(values: int, payload_bits: int, scale_bits: int, zero_point_bits: int) -> Storage:
    payload, scales, zeros = (-(-n // 8) for n in (payload_bits, scale_bits, zero_point_bits))
    total = payload + scales + zeros
    return Storage(payload, scales, zeros, total, total * 8 / values, values * 4 / total)


def block_storage(
    values: int, blocks: int, format: BlockFormat, bits: int, minimum_bytes: int = 0
) -> Storage:
    """Of a GGML type. Whatever in a block is neither codes nor minimums counts as scales."""
    payload, minimums = format.block_values * bits, minimum_bytes * 8
    scales = format.block_bytes * 8 - payload - minimums
    return _from_bits(values, blocks * payload, blocks * scales, blocks * minimums)


def storage(shape: int | Sequence[int], scheme: Scheme) -> Storage:
    """Work out what a scheme costs to store, with no need of the values.

    Args:
        shape: The tensor's shape, or the number of values in a single row.
        scheme: The quantizer.

    Returns:
        The sizes of the codes, the scales and the zero points, and what they come to.

    Raises:
        DataError: A size is not a whole number above 0.

    Example:
        >>> scheme = q8codec.lab.Scheme(bits=4, mapping="zero-point", scale_bits=32)
        >>> q8codec.lab.storage(102, scheme).total_bytes
        56
    """
    *leading, columns = [whole(size, "each size", 1) for size in np.ravel(shape)] or [1]
    rows = math.prod(leading)
    height, width = group_shape(scheme, (rows, columns))
    groups, values = rows // height * -(-columns // width), rows * columns
    origin_bits = {"symmetric": 0, "offset": scheme.scale_bits, "zero-point": _ZERO_POINT_BITS}
    return _from_bits(
        values,
        values * scheme.bits,
        groups * scheme.scale_bits,
        groups * origin_bits[scheme.mapping],
    )
