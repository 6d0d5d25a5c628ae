"""The search for a scale and a minimum, where the levels run from 0 to `top`."""

from collections.abc import Callable
from typing import NamedTuple

from q8codec.formats.encoders.rounding import (
    ROUNDING_REACH,
    least_and_greatest,
    nearest_between,
    quick_level,
    zero_unless_finite,
    zero_where,
)
from q8codec.jit.strands import Strands
from q8codec.jit.vector import F32, Vec


class Sweep(NamedTuple):
    """The greatest value is tried at `top + first + step * k`, for each k below `trials`."""

    first: float
    step: float
    trials: int
    penalty: Callable[[Vec], Vec] = lambda error: error * error


WEIGHTED_SWEEP = Sweep(-0.9, 0.05, 37)


class Line(NamedTuple):
    """value = scale * level + minimum"""

    scale: Vec
    minimum: Vec


def search_line(x: Strands, weights: Strands, top: int, sweep: Sweep, codes: Strands) -> Line:
    """ggml's make_qkx2_quants and make_qkx3_quants. Leaves the levels in `codes`."""
    program, levels = x.program, x.another()
    least, greatest = least_and_greatest(x)
    sum_w = x.total(lambda i: weights[i])
    sum_x = x.total(lambda i: weights[i] * x[i], start=-0.0)  # which keeps the first term's sign

    def error_of(line: Line) -> Vec:
        return x.total(
            lambda i: weights[i] * sweep.penalty(line.scale * levels[i] + line.minimum - x[i])
        )

    def fit(multiplier: Vec, origin: Vec) -> tuple[Line, Vec]:
        """The best line through the levels that these give, and the lanes that have one."""

        def place(level_at: Callable[[Vec], Vec], times: int) -> None:
            for i in x.unrolled(times):
                levels[i] = level_at(multiplier * (x[i] - origin))

        # A line through a few close values can put the least so far off that ggml's rounding wraps.
        wraps = (abs(multiplier * (least - origin)) > ROUNDING_REACH).any()
        with program.either(wraps) as (rarely, usually):
            with rarely:
                place(lambda position: nearest_between(position, 0, top).to(F32), 1)
            with usually:
                place(lambda position: quick_level(program, position, 0, top), 2)
        # A loop of their own leaves the sums in registers.
        sums = [x.variable() for _ in range(3)]
        for i in x.unrolled(2):
            weighted = weights[i] * levels[i]
            terms = weighted, weighted * levels[i], weighted * x[i]
            for total, term in zip(sums, terms, strict=True):
                total.value += term
        sum_l, sum_ll, sum_lx = (total.value for total in sums)
        determinant = sum_w * sum_ll - sum_l * sum_l
        scale = (sum_w * sum_lx - sum_x * sum_l) / determinant
        minimum = (sum_ll * sum_x - sum_l * sum_lx) / determinant
        above = minimum > 0
        line = Line(above.where(sum_lx / sum_ll, scale), zero_where(above, minimum))
        return line, determinant > 0

    # An infinite multiplier gives every value the level 0, as a multiplier of 0 does.
    origin = zero_where(least > 0, least)
    multiplier = top / (greatest - origin)
    line, multiplier = Line(1 / multiplier, origin), zero_unless_finite(multiplier)
    levels.fill(lambda i: quick_level(program, multiplier * (x[i] - origin), 0, top))
    best = [program.variable(kept) for kept in (error_of(line), *line, multiplier, origin)]
    least_error, scale, minimum, best_multiplier, best_origin = best

    with program.loop(sweep.trials) as k:
        origin = minimum.value
        span = k.to(F32) * sweep.step + sweep.first + top
        multiplier = zero_unless_finite(origin.like(span) / (greatest - origin))
        line, exists = fit(multiplier, origin)
        error = error_of(line)
        better = exists & (error < least_error.value)
        for variable, kept in zip(best, (error, *line, multiplier, origin), strict=True):
            variable.value = better.where(kept, variable.value)

    codes.fill(
        lambda i: nearest_between(best_multiplier.value * (x[i] - best_origin.value), 0, top)
    )
    return Line(scale.value, minimum.value)
