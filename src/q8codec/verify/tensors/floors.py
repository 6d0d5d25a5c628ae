"""How near a quantized tensor must be to its source, for the types that we do not encode.

benchmarks/floors.py measures what the floors rest on, and docs/verify.md states the rules.
"""

from typing import NamedTuple

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.comparing import BlockErrors, FloatRun
from q8codec.codec.runs import widened

LEAST_REGION, WEIGHTED_REGION = 32, 256  # values
# Below this no region passes, however it follows its source: a damaged scale keeps every sign.
HOPELESS_DB = -20.0
# How far above chance signs or values must agree, in standard deviations.
_SIGN_DEVIATIONS, _VALUE_DEVIATIONS = 3.5, 5.0


class Floor(NamedTuple):
    tensor_db: float  # the least SNR of a whole tensor
    region_db: float  # and of each of its regions
    resolution: float  # an RMS error that always passes, as the type's scales go no finer
    clips: bool = False  # its quantizer gives up on outliers, even without an imatrix

    def allows(self, db: float, signal: Array | float, noise: Array | float, count: int) -> Array:
        return np.asarray(noise <= signal * 10 ** (-db / 10) + count * self.resolution**2)


# A one-bit or ternary block can keep as little as 1/128 of its signal, which is 0.034 dB.
_BARELY = 0.02
FLOORS = {
    "Q8_K": Floor(30, 2, 2.0**-60),
    "F8_E4M3": Floor(20, 2, 2.0**-10),
    "MXFP4": Floor(10, 2, 2.0**-60),
    "NVFP4": Floor(12, 2, 2.0**-8),
    "IQ3_S": Floor(2, 2, 2.0**-16, clips=True),
    "IQ3_XXS": Floor(2, 2, 2.0**-16, clips=True),
    "IQ2_S": Floor(0, 2, 2.0**-17, clips=True),
    "IQ2_XS": Floor(0, 2, 2.0**-17, clips=True),
    "IQ2_XXS": Floor(-1, 2, 2.0**-17, clips=True),
    "IQ1_S": Floor(0, 2, 2.0**-20, clips=True),
    "IQ1_M": Floor(-3, 2, 2.0**-20, clips=True),
    "Q2_0": Floor(_BARELY, _BARELY, 2.0**-23),
    "TQ2_0": Floor(_BARELY, _BARELY, 2.0**-23),
    "TQ1_0": Floor(_BARELY, _BARELY, 2.0**-23),
    "Q1_0": Floor(_BARELY, _BARELY, 2.0**-20),
}


def _correlation(a: Array, b: Array) -> Array:
    """Of each pair of rows. Between unrelated ones, its deviation is 1 / sqrt(values)."""
    lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return np.asarray((a * b).sum(axis=1) / np.where(lengths, lengths, 1))


def _follows(source: Array, stored: Array, counts: Array) -> Array:
    """For each row, whether its signs or its values agree more than chance explains.

    Giving up an outlier leaves the signs. Keeping one flattens the rest, but leaves the values.
    """
    votes = np.sign(source) * np.sign(stored)
    by_signs = votes.sum(axis=1) > _SIGN_DEVIATIONS * np.sqrt(np.abs(votes).sum(axis=1))
    by_values = _correlation(source, stored) * np.sqrt(counts) > _VALUE_DEVIATIONS
    return np.asarray(by_signs | by_values)


class RegionRule:
    """Finds the regions of a tensor that no longer resemble their source.

    A region is one block. But a quantizer that follows an imatrix, or that clips, may give up a
    block's largest value, and with it the block's SNR. There a region is 256 values, and one that
    is below the floor still passes if it follows its source.
    """

    def __init__(self, floor: Floor, block_values: int, *, weighted: bool) -> None:
        self.floor, self._is_lenient = floor, weighted or floor.clips
        self.size = WEIGHTED_REGION if self._is_lenient else max(block_values, LEAST_REGION)

    def failing(self, errors: BlockErrors, source: FloatRun, stored: FloatRun) -> Array:
        """The numbers of the regions that fail, in one piece."""
        floor, signal, noise = self.floor, errors.signal, errors.noise
        low = np.flatnonzero(~floor.allows(floor.region_db, signal, noise, self.size))
        if not (low.size and self._is_lenient):
            return low
        positions = low[:, None] * self.size + np.arange(self.size)
        x, y = (widened(run.take(positions, mode="clip"), form) for run, form in (source, stored))
        inside = positions < source.values.size  # the last region may be short
        follows = _follows(x * inside, y * inside, inside.sum(axis=1))
        has_hope = floor.allows(HOPELESS_DB, signal[low], noise[low], self.size)
        return np.asarray(low[~(has_hope & follows)])
