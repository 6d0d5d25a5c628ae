"""Inputs made from a seed, dense where codecs go wrong.

The generator is RandomState, whose streams are the same in every version of NumPy.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from q8codec.formats.floats import FP16_INFINITY, float_bits
from q8codec.formats.format import BlockFormat
from q8codec.formats.q8_0.layout import BLOCK_VALUES, MAGNITUDE_LIMIT, MAX_CODE
from q8codec.formats.q8_0.readable import Numbers

_BLOCKS = 4095  # odd, so that no unrolled loop ends evenly
_DECODED_VALUES = 1 << 21
_FP16_SIGN = 0x8000
# Zero, and the least and greatest subnormal and normal numbers.
_FP16_EDGES = np.array([0, 1, 0x3FF, 0x400, 0x7BFF], np.uint16)


def _nudged(x: Numbers, units: Numbers) -> Numbers:
    """Positive float32 numbers, moved by units in the last place."""
    moved: Numbers = np.maximum(x.view(np.int32) + units, 0)
    return moved.astype(np.int32, copy=False).view(np.float32)


def _signed(random: RandomState, magnitudes: Numbers) -> Numbers:
    return np.copysign(magnitudes, random.randint(-1, 1, magnitudes.shape, np.int8))


def _near_ties(random: RandomState, largest: Numbers) -> Numbers:
    """For each maximum, a block whose other values are within two floats of half a step."""
    m = largest.astype(np.float32)[:, None]
    shape = len(m), BLOCK_VALUES
    halves = random.randint(0, MAX_CODE, shape, np.int8) + np.float32(0.5)
    x = np.minimum(_nudged(halves * (m / MAX_CODE), random.randint(-2, 3, shape, np.int8)), m)
    x[np.arange(len(m)), random.randint(0, BLOCK_VALUES, len(m))] = m[:, 0]
    return _signed(random, x)


def _scale_boundaries() -> Numbers:
    """Each maximum whose d lies halfway between two fp16 numbers, and the floats beside it."""
    scales = np.arange(FP16_INFINITY, dtype=np.uint16).view(np.float16).astype(np.float32)
    halfway = (scales[:-1] + scales[1:]) / 2
    return _nudged((halfway * MAX_CODE)[:, None], np.arange(-1, 2)).reshape(-1)


def _patterns(random: RandomState) -> Numbers:
    """Blocks that are sparse, constant, of one sign or all zero, beside ordinary ones."""
    ordinary = random.standard_normal((8 * BLOCK_VALUES, BLOCK_VALUES))
    alone = np.eye(BLOCK_VALUES) * ordinary[:BLOCK_VALUES]
    kinds = [
        ordinary,
        ordinary * (random.random_sample(ordinary.shape) < 0.2),
        ordinary * 0,
        np.ldexp(ordinary, random.randint(-150, 15, ordinary.shape)),
        np.abs(ordinary),
        ordinary[:, :1].repeat(BLOCK_VALUES, axis=1),
        np.sign(ordinary),
        alone,
        alone * 1e4 + ordinary[-BLOCK_VALUES:],
    ]
    blocks = np.vstack(kinds).astype(np.float32)
    return np.vstack([blocks, -blocks])


def _weights(random: RandomState, blocks: int) -> Numbers:
    """Normal values as float32, float16 and bfloat16. The short types have many exact ties."""
    x = (random.standard_normal((blocks // 3, BLOCK_VALUES)) * 0.02).astype(np.float32)
    return np.vstack([x, x.astype(np.float16), (x.view(np.int32) & -(1 << 16)).view(np.float32)])


def seeded_values(seed: int) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Named arrays for an encoder of Q8_0, with a row for each block."""
    random = RandomState(seed)
    yield "near ties", _near_ties(random, np.exp2(random.uniform(-18, 22, _BLOCKS)))
    # With so short a d, every half step is a float32. With a power of two, x * r is exact too.
    short = np.where(np.arange(4 * _BLOCKS) % 4, 1, random.randint(1, 64, 4 * _BLOCKS))
    exact_steps = np.ldexp(short, random.randint(-24, 10, len(short)))
    yield "exact ties", _near_ties(random, exact_steps * MAX_CODE)
    any_float = random.randint(0, float_bits(MAGNITUDE_LIMIT), _BLOCKS, np.int32).view(np.float32)
    yield "every magnitude", _near_ties(random, any_float)
    yield "patterns", random.permutation(_patterns(random))
    yield "weights", _weights(random, _BLOCKS)
    yield "scale boundaries", _near_ties(random, _scale_boundaries())


def seeded_groups(format: BlockFormat, seed: int) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """The same for an encoder of another type."""
    random, shape = RandomState(seed), (-1, format.block_values)
    yield "weights", _weights(random, 6 * _BLOCKS + 6).reshape(shape)
    # Smaller, so that fp16 holds any minimum. Blocks of one pattern, and then blocks of several.
    patterns = _patterns(random) / np.float32(16)
    yield "patterns", np.vstack([patterns, random.permutation(patterns)]).reshape(shape)
    x = random.standard_normal(_BLOCKS * BLOCK_VALUES + BLOCK_VALUES).astype(np.float32)
    x = x.reshape(shape)
    yield "ties", (np.clip(np.round(x * 8), -16, 16) / 16).astype(np.float32)
    yield "every magnitude", np.ldexp(x, random.randint(-90, 12, (len(x), 1)))


def float_fields(dtype: np.dtype[Any]) -> list[str]:
    """The fields of a block that are scales."""
    return [name for name in dtype.names or () if dtype[name].kind == "f"]


def seeded_blocks(format: BlockFormat, seed: int) -> NDArray[np.uint8]:
    """Arbitrary bytes for a decoder, with finite fp16 scales. Types of 32 values get every one."""
    random = RandomState(seed)
    count = _DECODED_VALUES // max(format.block_values, BLOCK_VALUES) + 1
    packed = random.randint(0, 256, (count, format.block_bytes), np.uint8)
    packed[-256:] = np.arange(256, dtype=np.uint8)[:, None]  # so all codes are alike in some blocks
    finite = np.arange(FP16_INFINITY, dtype=np.uint16)
    for field in float_fields(format.dtype):
        if format.dtype[field] == np.float16:
            edges = np.tile(np.append(_FP16_EDGES, _FP16_EDGES | _FP16_SIGN), 16)
            every = random.permutation(np.append(finite, finite | _FP16_SIGN))
            bits = np.resize(np.append(random.permutation(edges), every), count)
            packed.view(format.dtype)[field][:, 0] = bits.view(np.float16)
    return random.permutation(packed)
