"""From the scales of a block's groups, or their minimums, to unsigned factors of one scale.

Each function returns that scale, and leaves the factors in `factors` as the bytes that ggml has.
A group's scale can be negative, and its byte then exceeds `top`.
"""

from q8codec.formats.encoders.centred import descend, level_sums, tenths_tried
from q8codec.formats.encoders.rounding import NEGLIGIBLE, nearest, nearest_odd, zero_where
from q8codec.jit.strands import Strands
from q8codec.jit.vector import F32, Vec

_TENTHS = 4  # the greatest is tried at factors up to this many tenths either side of `top`


def _greatest(x: Strands) -> Vec:
    greatest = x.variable()
    with x.loop() as i:
        greatest.value = x[i].at_least(greatest.value)
    return greatest.value


def round_factors(x: Strands, top: int, factors: Strands) -> Vec:
    """The greatest gets the factor `top`."""
    greatest = _greatest(x)
    multiplier = (greatest > 0).where(top / greatest, 0)
    factors.fill(lambda i: nearest(multiplier * x[i]) & 255)
    return greatest / top


def odd_factors(x: Strands, top: int, factors: Strands) -> tuple[Vec, Vec]:
    """For scales that are 2 * factor + 1 times the block's. Also gives where all of them are 0."""
    greatest = _greatest(x)
    scale = greatest / (2 * top + 1)
    multiplier = 1 / scale
    factors.fill(lambda i: nearest_odd(multiplier * x[i], top))
    return scale, greatest.equals(0)


def search_factors(x: Strands, weights: Strands, top: int, factors: Strands) -> Vec:
    """ggml's make_qp_quants: try nine multipliers, then move single factors."""
    program, greatest = x.program, _greatest(x)

    def factor_near(position: Vec) -> Vec:
        return nearest(position).minimum(top).to(F32)

    def as_byte(factor: Vec) -> Vec:
        return (factor.truncated() & 255).to(F32)

    least_error, best = x.variable(), x.variable()
    with program.loop(2 * _TENTHS + 1) as trial:
        is_first = trial.equals(0)
        multiplier = greatest.like(tenths_tried(trial, _TENTHS) + top) / greatest
        scale, error = 1 / multiplier, x.variable()
        with x.loop() as i:
            factor = factor_near(multiplier * x[i])
            miss = x[i] - scale * is_first.where(as_byte(factor), factor)
            error.value += weights[i] * miss * miss
        better = (error.value < least_error.value) | is_first
        least_error.value = better.where(error.value, least_error.value)
        best.value = better.where(multiplier, best.value)

    levels = x.map(lambda item: factor_near(best.value * item))
    start = level_sums(weights, x.another().fill(lambda i: weights[i] * x[i]), lambda i: levels[i])
    levels.fill(lambda i: as_byte(levels[i]))
    scale = descend(
        x, weights, levels, start, factor_near, lambda rest, moved: rest.square > 0, as_byte
    )
    negligible = greatest < NEGLIGIBLE
    factors.fill(lambda i: zero_where(negligible, levels[i].truncated()))
    return zero_where(negligible, scale)
