"""The searches for a scale, where the levels run from -reach to reach - 1.

Each returns the scale, and leaves in `codes` each level plus `reach`.
"""

from collections.abc import Callable
from typing import NamedTuple

from q8codec.formats.encoders.rounding import (
    NEGLIGIBLE,
    is_finite,
    nearest_between,
    peak,
    quick_level,
    zero_where,
)
from q8codec.jit.strands import Strands
from q8codec.jit.vector import BOOL, F32, I32, Vec

_TENTHS = 9  # the peak is tried at levels up to this many tenths either side of -reach
_PASSES = 5


class Sums(NamedTuple):
    """Over a group: weight * value * level, and weight * level * level."""

    cross: Vec
    square: Vec

    def scale(self) -> Vec:
        """The scale with the least weighted error for these levels, or NaN after an overflow."""
        scale = (self.square > 0).where(self.cross / self.square, 0)
        return is_finite(self.square).where(scale, float("nan"))


class BestScale:
    """The best of the levels tried so far. A greater merit means a smaller error."""

    def __init__(self, x: Strands) -> None:
        self.scale, self._merit = x.variable(), x.variable()

    def consider(self, sums: Sums, is_first: Vec | None = None) -> Vec:
        """Keep these levels' scale in the lanes where they are better, and say which those are."""
        better = (sums.square > 0) & (sums.cross * sums.cross > self._merit.value * sums.square)
        if is_first is None:  # then a square that is 0 or has overflowed is never better
            scale = sums.cross / sums.square
        else:
            better, scale = better | is_first, sums.scale()
        self.scale.value = better.where(scale, self.scale.value)
        self._merit.value = better.where(scale * sums.cross, self._merit.value)
        return better


def level_sums(weights: Strands, weighted: Strands, level_of: Callable[[Vec], Vec]) -> Sums:
    """`weighted` holds each weight times its value."""
    cross, square = weights.variable(), weights.variable()
    with weights.loop() as i:
        level = level_of(i)
        cross.value += weighted[i] * level
        square.value += weights[i] * level * level
    return Sums(cross.value, square.value)


def tenths_tried(trial: Vec, most: int) -> Vec:
    """Trial by trial: 0, then from -most tenths up to +most tenths without it."""
    tenths = (trial > most).where(trial, trial - 1) - most
    return zero_where(trial.equals(0), tenths).to(F32) * 0.1


def search_scale(x: Strands, weights: Strands, reach: int, codes: Strands) -> Vec:
    """ggml's make_qx_quants: try nineteen multipliers."""
    program, top = x.program, peak(x)
    weighted = x.another().fill(lambda i: weights[i] * x[i])
    # The divisions stand in loops of their own, so that no sum waits for one.
    multipliers, crosses, squares = (x.another(length=2 * _TENTHS + 1) for _ in range(3))
    multipliers.fill(lambda trial: top.like(-(tenths_tried(trial, _TENTHS) + reach)) / top)
    with multipliers.loop() as trial:
        multiplier = multipliers[trial]
        crosses[trial], squares[trial] = level_sums(
            weights, weighted, lambda i: quick_level(program, multiplier * x[i], -reach, reach - 1)
        )
    best, best_multiplier = BestScale(x), program.variable(multipliers[0])
    best.consider(Sums(crosses[0], squares[0]), is_first=program.constant(BOOL, 1, x.lanes))
    with program.loop(2 * _TENTHS) as before:
        better = best.consider(Sums(crosses[before + 1], squares[before + 1]))
        best_multiplier.value = better.where(multipliers[before + 1], best_multiplier.value)
    return _unless_negligible(
        top,
        best.scale.value,
        codes,
        lambda i: nearest_between(best_multiplier.value * x[i], -reach, reach - 1) + reach,
    )


def _unless_negligible(top: Vec, scale: Vec, codes: Strands, code: Callable[[Vec], Vec]) -> Vec:
    negligible = abs(top) < NEGLIGIBLE
    kept = zero_where(negligible, top.view(I32).like(-1))
    codes.fill(lambda i: code(i) & kept)
    return zero_where(negligible, scale)


def descend(
    x: Strands,
    weights: Strands,
    levels: Strands,
    start: Sums,
    level_near: Callable[[Vec], Vec],
    may_move: Callable[[Sums, Sums], Vec],
    as_stored: Callable[[Vec], Vec] = lambda level: level,
) -> Vec:
    """Move one level at a time to where the others' scale puts it, if that helps. Gives the scale.

    `may_move` is given the sums without the value, and with it at its new level.
    """
    program = x.program
    cross, square = program.variable(start.cross), program.variable(start.square)
    moving = program.variable(program.constant(BOOL, 1))
    # A lane that a pass leaves alone stays so, and can wait for the others.
    with program.loop(_PASSES), program.when(moving.value, rarely=False):
        moves = x.variable()
        with x.loop() as i:
            weight, old, now = weights[i], levels[i], Sums(cross.value, square.value)
            weighted = weight * x[i]
            rest = Sums(now.cross - weighted * old, now.square - weight * old * old)
            new = level_near(x[i] * rest.square / rest.cross)
            moved = Sums(rest.cross + weighted * new, rest.square + weight * new * new)
            helps = moved.cross * moved.cross * now.square > now.cross * now.cross * moved.square
            move = (rest.cross > 0) & may_move(rest, moved) & new.differs(old) & helps
            levels[i] = move.where(as_stored(new), old)
            cross.value = move.where(moved.cross, now.cross)
            square.value = move.where(moved.square, now.square)
            moves.value = move.where(old.like(1), moves.value)
        moving.value = (moves.value > 0).any()
    return Sums(cross.value, square.value).scale()


def descend_to_scale(x: Strands, reach: int, codes: Strands) -> Vec:
    """ggml's make_q3_quants: put the peak at -reach, then move single levels."""
    top, weights = peak(x), x.map(lambda value: value * value)
    multiplier = -reach / top
    levels = x.map(lambda value: quick_level(x.program, multiplier * value, -reach, reach - 1))
    weighted = x.another().fill(lambda i: weights[i] * x[i])
    scale = descend(
        x,
        weights,
        levels,
        level_sums(weights, weighted, lambda i: levels[i]),
        level_near=lambda position: nearest_between(position, -reach, reach - 1).to(F32),
        may_move=lambda rest, moved: moved.square > 0,
    )
    return _unless_negligible(top, scale, codes, lambda i: levels[i].truncated() + reach)
