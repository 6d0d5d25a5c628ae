"""Tells whether an encoder's blocks differ from ggml's only as a fusing compiler would make them.

Our own encoder, compiled to fuse, reproduces most such blocks. But compilers do not all fuse the
same products, so a search may also differ wherever its choice hangs on the last bits of a sum.
Those blocks are the ones whose bytes change when the last bits of the values are disturbed.
"""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from q8codec.codec.packer import Packer
from q8codec.codec.threads import MEMORY_BOUND
from q8codec.conform.cases import Rows, importance_of, reference_packer
from q8codec.conform.misreadings import decode_or_nan
from q8codec.formats.floats import FLOAT32
from q8codec.formats.format import BlockFormat
from q8codec.judging.checking import check
from q8codec.judging.diagnosis import Diagnosis
from q8codec.judging.mistakes import Mistake

FUSED = Mistake("fused multiply-add", "every product is rounded before it is added")
_MOST_EXAMINED = 2000  # blocks
_DISTURBANCES = 96
_MOST_BITS = 8  # that a disturbance changes
_LEAST_NORMAL_BITS = 1 << 23
# In a constant or sparse group, a choice can rest on rounding errors alone, and no test is sure.
_UNEXPLAINED_SHARE = 0.1

Mask: TypeAlias = NDArray[np.bool_]  # an item for each block


@dataclass(frozen=True)
class FusingDiagnosis(Diagnosis):
    """`blocks` counts those that differ."""

    text: str

    def __str__(self) -> str:
        return self.text


def _packed(packer: Packer, x: NDArray[np.float32]) -> Rows:
    blocks = np.empty((len(x), packer.format.block_bytes), np.uint8)
    packer.pack(x, FLOAT32, blocks, 0, x.shape)
    return blocks


def _disturbed(x: NDArray[np.float32], random: RandomState) -> NDArray[np.float32]:
    """Equal magnitudes stay equal and zeros stay zero, since fusing cannot part them either."""
    bits = x.view(np.uint32)
    magnitudes = bits & np.uint32(0x7FFFFFFF)
    hashed = magnitudes * np.uint32(2 * random.randint(1 << 30) + 1)
    changes = hashed >> np.uint32(32 - random.randint(1, _MOST_BITS + 1))
    return np.where(magnitudes < _LEAST_NORMAL_BITS, bits, bits + changes).view(np.float32)


def _unexplained(format: BlockFormat, x: NDArray[np.float32], actual: Rows) -> Mask:
    """The blocks that our fused encoder does not give, and that no disturbance changes."""
    unfused = reference_packer(format.name)
    encoder = unfused.encoder
    assert encoder.compile_fused
    fused = unfused._replace(encoder=encoder._replace(compile=encoder.compile_fused))
    left: Mask = (_packed(fused, x) != actual).any(axis=1)
    if encoder.cost > MEMORY_BOUND:  # it searches; the others have only one product to fuse
        for packer in (unfused, fused):
            undisturbed, random = _packed(packer, x), RandomState(0)
            for _ in range(_DISTURBANCES):
                blocks = _packed(packer, _disturbed(x[left], random))
                left[left] = (blocks == undisturbed[left]).all(axis=1)
    return left


def _rounded_otherwise(format: BlockFormat, expected: Rows, actual: Rows) -> Mask:
    """The K-quant blocks with the reference's scales but other values.

    Their codes come from the stored scales by a division, which nothing can be fused with.
    """
    if not format.name.endswith("_K"):
        return np.zeros(len(actual), bool)
    found: Mask = (decode_or_nan(format, expected) != decode_or_nan(format, actual)).any(axis=1)
    right, wrong = expected.view(format.dtype), actual.view(format.dtype)
    for name in format.dtype.names or ():
        if "scale" in name:
            found &= (right[name] == wrong[name]).reshape(len(found), -1).all(axis=1)
    return found


def diagnose_fusing(
    format: BlockFormat, x: NDArray[np.float32], expected: Rows, actual: Rows
) -> tuple[FusingDiagnosis, Mask]:
    """The diagnosis of blocks that all differ from the reference's, and those that bear it out."""

    def real(reason: str, telling: Mask) -> tuple[FusingDiagnosis, Mask]:
        return FusingDiagnosis(len(x), (), f"a real difference: {reason}"), telling

    report = check(x, actual, type=format.name, importance=importance_of(format.name))
    if not report.ok:
        first = np.arange(len(x)) == (report.first_violation or 0)
        return real("the blocks are not as good a rounding as the reference's", first)
    if (rounded := _rounded_otherwise(format, expected, actual)).any():
        share = f"{rounded.sum():,} of the {len(x):,} differing blocks"
        return real(f"in {share}, the scales are the reference's but the values are not", rounded)
    examined = np.arange(len(x)) % -(-len(x) // _MOST_EXAMINED) == 0
    unexplained = examined.copy()
    unexplained[examined] = _unexplained(format, x[examined], actual[examined])
    explained = examined & ~unexplained
    share = f"{explained.sum():,} of the {examined.sum():,} differing blocks examined"
    if unexplained.sum() > _UNEXPLAINED_SHARE * examined.sum():
        return real(f"fusing could explain only {share}", unexplained)
    cure = "compile with -ffp-contract=off, and any difference that remains is real"
    text = f"a difference of fusing, which explains {share}; {cure}"
    return FusingDiagnosis(len(x), ((FUSED,),), text), explained
