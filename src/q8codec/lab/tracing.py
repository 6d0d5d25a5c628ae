"""The arithmetic of single values, step by step."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.decoding import blocks, decode
from q8codec.codec.encoding import encode
from q8codec.errors import DataError
from q8codec.formats.q8_0.layout import BLOCK_VALUES, MAGNITUDE_LIMIT, MAX_CODE
from q8codec.lab.grid import Grid
from q8codec.lab.groups import ranges_of
from q8codec.lab.numbers import Number, as_matrix, exactly
from q8codec.lab.scheme import Scheme


class Steps(NamedTuple):
    """Each step, for an array of values."""

    value: Array
    scale: Array
    zero: Array  # the code of the grid's origin
    position: Array  # x/s, or (x - min)/s
    offset: Array  # the position, rounded
    raw_code: Array
    code: Array
    back: Array
    error: Array  # back - value
    low: Array  # from here to `high`, inputs share the code
    high: Array


class Trace(NamedTuple):
    """`Steps` for one value. At the end codes, the interval is infinite."""

    value: float
    scale: float
    zero: int
    position: float
    offset: int
    raw_code: int
    code: int
    back: float
    error: float
    low: float
    high: float
    includes_low: bool
    includes_high: bool

    @property
    def interval(self) -> str:
        left, right = (
            "<=" if closed else "<" for closed in (self.includes_low, self.includes_high)
        )
        return f"{self.low:.6g} {left} x {right} {self.high:.6g}"


def steps_on(grid: Grid, x: Array) -> Steps:
    least, greatest = grid.scheme.code_range
    raw = grid.raw_codes(x)
    code = grid.clamp(raw)
    back, half = grid.back(code), grid.scale / 2
    low = np.where(code > least, back - half, -math.inf)
    high = np.where(code < greatest, back + half, math.inf)
    fields = x, grid.scale, grid.zero, grid.position(x), raw - grid.zero, raw, code, back, back - x
    return Steps(*np.broadcast_arrays(*fields, low, high))


def q8_0_steps(largest: Array | float, x: Array) -> Steps:
    """The codec's work on each value, in a block that also holds the magnitude `largest`."""
    block = np.zeros((*x.shape, BLOCK_VALUES))
    block[..., 0], block[..., 1] = x, largest
    packed = encode(block)
    stored, back = blocks(packed)[..., 0], decode(packed)[..., 0].astype(float)
    code, step = stored["codes"][..., 0], np.maximum(abs(x), largest) / MAX_CODE
    position = np.divide(x, step, out=np.zeros(x.shape), where=step > 0)
    low, high = (step * np.clip(code + side, -MAX_CODE, MAX_CODE) for side in (-0.5, 0.5))
    scale, zero = stored["scale"].astype(float), np.zeros(x.shape, int)
    return Steps(x, scale, zero, position, code, code, code, back, back - x, low, high)


def _single(steps: Steps, closed: list[bool]) -> Trace:
    kinds = Trace.__annotations__
    try:
        fields = {name: kinds[name](array.item()) for name, array in steps._asdict().items()}
    except OverflowError:
        raise DataError("the value to trace is more steps away than a float can count") from None
    return Trace(**fields, includes_low=closed[0], includes_high=closed[1])


def trace(value: Number, scheme: Scheme, group: Any = None) -> Trace:
    """Follow one value, in exact arithmetic, so that a typed decimal on a tie is a tie.

    A scheme without a given range takes its range from the values of `group`.
    """
    if scheme.range is not None:
        grid = Grid.of_given_range(scheme)
    elif group is None:
        raise DataError("a trace needs a scheme with a range, or the values of a group")
    else:
        ends = ranges_of(as_matrix(group)[None, :, None], scheme)
        grid = Grid.spanning(scheme, *(np.array([[exactly(e.item(), "")]], object) for e in ends))
    grid = grid._replace(scale=grid.scale * Fraction(1))
    steps = steps_on(grid, np.array([[exactly(value, "the value to trace")]], object))
    closed = [
        isinstance(end.item(), Fraction) and bool(steps_on(grid, end).code == steps.code)
        for end in (steps.low, steps.high)
    ]
    return _single(steps, closed)


def trace_q8_0(value: Number, block: Array) -> Trace:
    x = np.array([float(exactly(value, "the value to trace"))])
    if not abs(x.item()) < MAGNITUDE_LIMIT - 0.25:  # float32 rounds the rest up to the limit
        raise DataError(f"cannot trace {value}: Q8_0 holds magnitudes below {MAGNITUDE_LIMIT:,.0f}")
    steps = q8_0_steps(float(abs(block).max()), x)
    code = int(steps.code.item())  # ties go away from zero
    return _single(steps, [code > 0 or code == -MAX_CODE, code < 0 or code == MAX_CODE])
