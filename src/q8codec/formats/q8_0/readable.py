"""Q8_0 one block at a time, step for step as spec/q8_0.md states it.

This is the kernels' one deliberate twin: tests and `q8 selftest` hold them against it.
Nothing falls back to it.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from q8codec.errors import DataError
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_VALUES, MAGNITUDE_LIMIT, MAX_CODE, Block


def round_half_away(value: float) -> int:
    # Exact: a float32 plus one half fits a Python float.
    return int(math.copysign(math.floor(abs(value) + 0.5), value))


def encode_block(values: NDArray[np.float32]) -> Block:
    largest = np.abs(values).max()
    if not largest < MAGNITUDE_LIMIT:
        raise DataError(f"a block with magnitude {largest} has no finite scale")
    with np.errstate(all="ignore"):
        step = largest / np.float32(MAX_CODE)
        inverse = np.float32(1) / step
        if np.isinf(inverse):
            inverse = np.float32(0)
        codes = tuple(round_half_away(float(value * inverse)) for value in values)
        return Block(float(np.float16(step)), codes)


def encode(values: ArrayLike) -> bytes:
    rows = np.asarray(values, np.float32).reshape(-1, BLOCK_VALUES)
    return b"".join(encode_block(row).build() for row in rows)


def decode(data: bytes) -> NDArray[Any]:
    starts = range(0, len(data), BLOCK_BYTES)
    blocks = [Block.parse(data[start : start + BLOCK_BYTES]) for start in starts]
    return np.array([block.values for block in blocks], np.float32).reshape(-1)
