"""What a scheme costs to store."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from q8codec.lab.groups import group_shape
from q8codec.lab.numbers import whole
from q8codec.lab.scheme import Scheme

_ZERO_POINT_BITS = 8


class Storage(NamedTuple):
    payload_bytes: int
    scale_bytes: int
    zero_point_bytes: int  # or those of the offset mapping's minimums
    total_bytes: int
    bits_per_weight: float
    ratio: float  # float32's size over this one

    @classmethod
    def of(cls, values: int, payload_bits: int, scale_bits: int, zero_point_bits: int) -> Self:
        payload, scales, zeros = (-(-n // 8) for n in (payload_bits, scale_bits, zero_point_bits))
        total = payload + scales + zeros
        return cls(payload, scales, zeros, total, total * 8 / values, values * 4 / total)


def storage(shape: int | Sequence[int], scheme: Scheme) -> Storage:
    *leading, columns = [whole(size, "each size", 1) for size in np.ravel(shape)] or [1]
    rows = math.prod(leading)
    height, width = group_shape(scheme, (rows, columns))
    groups, values = rows // height * -(-columns // width), rows * columns
    second = {"symmetric": 0, "offset": scheme.scale_bits, "zero-point": _ZERO_POINT_BITS}
    return Storage.of(
        values, values * scheme.bits, groups * scheme.scale_bits, groups * second[scheme.mapping]
    )
