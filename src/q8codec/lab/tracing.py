"""The arithmetic of single values, step by step. assets/trace.js repeats it for the page."""

import bisect
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from q8codec.codec.array_types import Values
from q8codec.codec.arrays import Array
from q8codec.errors import DataError
from q8codec.formats.q8_0.layout import MAGNITUDE_LIMIT, MAX_CODE
from q8codec.lab.ggml_types import StoredGroup
from q8codec.lab.grid import Grid, Q8Grid
from q8codec.lab.groups import range_of_groups
from q8codec.lab.inputs import Number, as_matrix, exactly
from q8codec.lab.scheme import Scheme

# float32 rounds anything larger up to the limit.
LARGEST_Q8_0_TRACE = MAGNITUDE_LIMIT - 0.25


class Trace(NamedTuple):
    """Each step that one value takes to its code and back.

    Attributes:
        value: The value, x.
        scale: The step between levels, s.
        zero: The code of the origin, z. The origin is 0, or the minimum under the offset mapping.
        position: (x - origin) / s.
        offset: The position, rounded.
        raw_code: The offset plus z.
        code: The raw code, clamped.
        back: The value that the code stands for.
        error: back - x.
        low: The lower end of the inputs that share the code, or minus infinity at the least code.
        high: Their upper end, or infinity at the greatest code.
        includes_low: Whether `low` itself has this code, which the tie rule decides.
        includes_high: Whether `high` itself has this code.

    Example:
        >>> q8codec.lab.trace("0.05", q8codec.lab.Scheme(range=(-12.7, 12.7)))
        <Trace of 0.05: code 0, back 0, error -0.05, shared by -0.05 <= x <= 0.05>
    """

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
    def digits(self) -> int:
        """The significant digits that tell this level from its neighbours, and at least 6."""
        steps_from_zero = abs(self.back) / self.scale if self.scale else 0
        return min(17, max(6, len(str(int(steps_from_zero))) + 3))

    @property
    def interval(self) -> str:
        """The inputs that share the code, such as "0.05 <= x < 0.07"."""
        left, right = ("<=" if end else "<" for end in (self.includes_low, self.includes_high))
        return f"{self.low:.{self.digits}g} {left} x {right} {self.high:.{self.digits}g}"

    def __repr__(self) -> str:
        outcome = f"code {self.code}, back {self.back:.{self.digits}g}, error {self.error:+.3g}"
        return f"<Trace of {self.value!r}: {outcome}, shared by {self.interval}>"


def trace(value: Number, scheme: Scheme, group: Values | None = None) -> Trace:
    """Follow one value in exact arithmetic, so that a typed decimal on a tie is a tie.

    Args:
        value: A number, or its decimal text. A float stands for its shortest decimal.
        scheme: The quantizer. Its granularity plays no part.
        group: The values whose range sets the scale, if the scheme has no given range.

    Returns:
        Each step from the value to its code and back.

    Raises:
        DataError: The value is not a finite number, or there is neither a range nor a group.

    Example:
        >>> scheme = q8codec.lab.Scheme(bits=4, mapping="zero-point", range=(-0.15, 0.15))
        >>> steps = q8codec.lab.trace("0.053", scheme)
        >>> steps.position, steps.code, steps.back
        (2.65, 11, 0.06)
    """
    if scheme.range is not None:
        return trace_on(Grid.exact(scheme), value)
    if group is None:
        raise DataError("a trace needs a scheme with a range, or the values of a group")
    ends = range_of_groups(as_matrix(group)[None, :, None], scheme)
    return trace_on(Grid.exact(scheme, *ends), value)


def trace_on(exact_grid: Grid, value: Number) -> Trace:
    def code_of(number: Fraction) -> int:
        return int(exact_grid.quantize(np.array([number])).codes.item())

    x = np.array([exactly(value, "the value to trace")])
    least, greatest = exact_grid.code_range
    scale, zero = exact_grid.scale.item(), int(exact_grid.zero.item())
    raw_code, code = int(exact_grid.raw_codes(x).item()), code_of(x.item())
    back = exact_grid.quantize(x).back.item()
    low, high = back - scale / 2, back + scale / 2
    try:
        position = float(exact_grid.position(x).item())
    except OverflowError:
        raise DataError("the value to trace is too far from the levels") from None
    return Trace(
        value=float(x.item()),
        scale=float(scale),
        zero=zero,
        position=position,
        offset=raw_code - zero,
        raw_code=raw_code,
        code=code,
        back=float(back),
        error=float(back - x.item()),
        low=float(low) if code > least else -math.inf,
        high=float(high) if code < greatest else math.inf,
        includes_low=code > least and code_of(low) == code,
        includes_high=code < greatest and code_of(high) == code,
    )


def trace_q8_0(grid: Q8Grid, value: Number) -> Trace:
    """Q8_0 never clamps: a value beyond the block's largest raises the block's scale."""
    x = float(exactly(value, "the value to trace"))
    if not abs(x) < LARGEST_Q8_0_TRACE:
        raise DataError(f"cannot trace {value}: Q8_0 holds magnitudes below {MAGNITUDE_LIMIT:,.0f}")
    grid = Q8Grid(max(abs(x), grid.largest))
    rounded, step = grid.quantize(np.array([x])), grid.largest / MAX_CODE
    code, back = int(rounded.codes.item()), rounded.back.item()
    return Trace(
        value=x,
        scale=grid.scale.item(),  # `step`, rounded to fp16
        zero=0,
        position=x / step if step else 0.0,
        offset=code,
        raw_code=code,
        code=code,
        back=back,
        error=back - x,
        low=step * max(code - 0.5, -MAX_CODE),
        high=step * min(code + 0.5, MAX_CODE),
        includes_low=code > 0 or code == -MAX_CODE,  # ties go away from zero
        includes_high=code < 0 or code == MAX_CODE,
    )


def _beyond_the_levels(x: float, levels: Array, codes: Array) -> float:
    """How many codes x lies beyond the nearer end level, if the last step were repeated."""
    if levels.size == 1:
        return float(np.sign(x - levels[0]))
    if levels[0] <= x <= levels[-1]:
        return 0.0
    end, inner = (0, 1) if x < levels[0] else (-1, -2)
    steps = (x - levels[end]) / (levels[end] - levels[inner])
    return math.copysign(steps, codes[end] - codes[inner])


def trace_stored(group: StoredGroup, value: Number) -> Trace:
    """The value goes to the nearest stored level, and its position is its place among the codes."""
    x = float(exactly(value, "the value to trace"))
    levels, codes = group.steps()
    edges = [-math.inf, *((levels[:-1] + levels[1:]) / 2).tolist(), math.inf]
    place = bisect.bisect_right(edges, x) - 1
    code, back = int(codes[place]), float(levels[place])
    beyond = _beyond_the_levels(x, levels, codes)
    raw_code = code + int(math.copysign(math.ceil(abs(beyond) - 0.5), beyond))
    return Trace(
        value=x,
        scale=group.scale.item(),
        zero=0,
        position=float(np.interp(x, levels, codes)) + beyond,
        offset=raw_code,
        raw_code=raw_code,
        code=code,
        back=back,
        error=back - x,
        low=edges[place],
        high=edges[place + 1],
        includes_low=place > 0,
        includes_high=False,
    )
