"""The one uniform quantizer behind every scheme.

    code = clamp(round((x - origin) / scale) + zero)
    back = origin + scale * (code - zero)

It runs on float64 arrays, and on arrays of Fractions where typed decimals must be exact.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.lab.scheme import Scheme, Ties

_round_fractions = np.frompyfunc(round, 1, 1)


def rounded(x: Array, ties: Ties) -> Array:
    nearest: Array = _round_fractions(x) if x.dtype == object else np.rint(x)
    if ties == "even":
        return nearest
    halfway = abs(x - nearest) == 0.5
    downward = (x < 0) if ties == "away" else False
    return np.where(halfway, np.floor(x) + 1 - downward, nearest)


class Grid(NamedTuple):
    """The levels of some groups. Each array has an item for each group, or broadcasts."""

    scheme: Scheme
    scale: Array
    origin: Array | None
    zero: Array

    @classmethod
    def spanning(cls, scheme: Scheme, low: Array, high: Array) -> Self:
        least, greatest = scheme.code_range
        magnitude = np.maximum(abs(low), abs(high))
        width = 2 * magnitude if scheme.mapping == "symmetric" else high - low
        scale = width / (greatest - least)
        if scale.dtype != object:  # a subnormal quotient is too coarse to round down
            coarse = scale < np.finfo(float).tiny
            scale = np.where(coarse, np.nextafter(scale, 1), scale) if coarse.any() else scale
        # A constant group: one step from zero reaches its value.
        scale = np.where(width > 0, scale, np.where(magnitude > 0, magnitude, 1))
        if scheme.mapping == "zero-point":
            zero = rounded(-low / scale, scheme.ties) + least
            clamped = np.clip(zero, least, greatest)
            return cls(scheme, scale, None, clamped if scheme.clamp_zero_point else zero)
        if scheme.mapping == "offset":
            return cls(scheme, scale, low, np.array(least))
        return cls(scheme, scale, None, np.array((least + greatest) // 2))

    @classmethod
    def of_given_range(cls, scheme: Scheme) -> Self:
        return cls.spanning(scheme, *(np.array([[end]], object) for end in scheme.exact_range))

    def map(self, change: Callable[[Array], Any]) -> Self:
        """Change each array that varies between groups."""
        fields = self._asdict().items()
        return self._replace(**{k: change(v) for k, v in fields if getattr(v, "ndim", 0)})

    def position(self, x: Array) -> Array:
        """In steps from the origin, before rounding."""
        return (x if self.origin is None else x - self.origin) / self.scale

    def raw_codes(self, x: Array) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):  # infinitely far out still clamps
            raw = rounded(self.position(x), self.scheme.ties)
        raw += self.zero
        return raw

    def clamp(self, raw: Array) -> Array:
        return np.clip(raw, *self.scheme.code_range)

    def back(self, codes: Array) -> Array:
        values: Array = (codes - self.zero) * self.scale
        if self.origin is not None:
            values += self.origin
        return values
