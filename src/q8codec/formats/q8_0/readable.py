"""Q8_0 in NumPy, step for step as spec/q8_0.md states it.

This is the kernels' one deliberate twin: tests and `q8 selftest` hold them against it, and nothing
falls back to it. The encoder is a table of steps, so that codec/mistakes.py can state a wrong
encoder as a step that differs.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from q8codec.errors import DataError
from q8codec.formats.q8_0.layout import BLOCK_DTYPE, BLOCK_VALUES, MAGNITUDE_LIMIT, MAX_CODE

Numbers: TypeAlias = NDArray[Any]


class Work(SimpleNamespace):
    """What the steps have computed so far, by the spec's names, with a row for each block."""

    values: Numbers
    x: Numbers
    m: Numbers
    divisor: Numbers
    d: Numbers
    scale: Numbers
    r: Numbers
    scaled: Numbers
    rounded: Numbers
    codes: Numbers


Step: TypeAlias = Callable[[Work], Numbers]


def round_half_away(x: Numbers) -> Numbers:
    # Not trunc(x + 0.5): that sum is rounded, and takes 0.49999997 to 1.
    whole = np.trunc(x)
    rounded: Numbers = whole + np.copysign(np.abs(x - whole) >= 0.5, x)
    return rounded


def zero_unless_finite(x: Numbers) -> Numbers:
    return np.where(np.isfinite(x), x, 0)


# In order. Each operation is one float32 operation.
STEPS: dict[str, Step] = {
    "x": lambda work: work.values,
    "m": lambda work: np.abs(work.x).max(axis=1, keepdims=True),
    "divisor": lambda work: np.full_like(work.m, MAX_CODE),
    "d": lambda work: work.m / work.divisor,
    "scale": lambda work: work.d.astype(np.float16),
    "r": lambda work: zero_unless_finite(1 / work.d),
    "scaled": lambda work: work.x * work.r,
    "rounded": lambda work: round_half_away(work.scaled),
    "codes": lambda work: work.rounded.astype(np.int8),
}


def work_through(values: ArrayLike) -> Work:
    """The result of every step, for whole blocks of values."""
    work = Work(values=np.asarray(values, np.float32).reshape(-1, BLOCK_VALUES))
    with np.errstate(all="ignore"):
        for name, step in STEPS.items():
            setattr(work, name, step(work))
        if not (work.m < MAGNITUDE_LIMIT).all():
            raise DataError(f"a block with magnitude {work.m.max()} has no finite scale")
    return work


def has_undefined_codes(work: Work) -> NDArray[np.bool_]:
    """For each block, whether 1 / d overflows, so that C converts an infinity to an integer."""
    undefined: NDArray[np.bool_] = ((work.d != 0) & (work.r == 0))[:, 0]
    return undefined


def pack(work: Work) -> bytes:
    blocks = np.empty(len(work.codes), BLOCK_DTYPE)
    blocks["scale"], blocks["codes"] = work.scale[:, 0], work.codes
    return blocks.tobytes()


def encode(values: ArrayLike) -> bytes:
    return pack(work_through(values))


def decode(data: bytes) -> NDArray[np.float32]:
    blocks = np.frombuffer(data, BLOCK_DTYPE)
    values: NDArray[np.float32] = blocks["scale"].astype(np.float32)[:, None] * blocks["codes"]
    return values.reshape(-1)
