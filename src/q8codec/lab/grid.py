"""The one uniform quantizer behind every scheme, and real Q8_0 in the same form.

    code = clamp(round((x - origin) / scale) + zero)
    back = origin + scale * (code - zero)

It runs on float64 arrays, and on arrays of Fractions where typed decimals must be exact.
"""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.decoding import blocks, decode
from q8codec.codec.encoding import encode
from q8codec.formats.q8_0.layout import BLOCK_VALUES, MAX_CODE
from q8codec.lab.inputs import exactly
from q8codec.lab.scheme import Scheme, Ties

_round_fractions = np.frompyfunc(round, 1, 1)


def round_ties(x: Array, ties: Ties) -> Array:
    """It may overwrite `x`."""
    if ties == "even" and x.dtype != object:
        return np.rint(x, out=x)
    nearest: Array = _round_fractions(x) if x.dtype == object else np.rint(x)
    if ties == "even":
        return nearest
    halfway = abs(x - nearest) == 0.5
    downward = (x < 0) if ties == "away" else False
    return np.where(halfway, np.floor(x) + 1 - downward, nearest)


class Rounded(NamedTuple):
    """What became of each value."""

    codes: Array
    back: Array
    clamped: Array

    @classmethod
    def room_for(cls, x: Array) -> Self:
        return cls(np.empty_like(x), np.empty_like(x), np.empty(x.shape, bool))


class Grid(NamedTuple):
    """The levels of some groups. Each array has an item for each group, or broadcasts."""

    scheme: Scheme
    scale: Array
    origin: Array | None  # None stands for 0, and saves two passes over the values
    zero: Array  # the code of the origin

    @classmethod
    def of_groups(cls, scheme: Scheme, low: Array, high: Array) -> Self:
        """In float64, for groups whose values run from `low` to `high`."""
        if scheme.range is None:
            return cls._spanning(scheme, low.astype(float), high.astype(float))
        return cls.exact(scheme).map(lambda exact: np.full(low.shape, float(exact.item())))

    @classmethod
    def exact(cls, scheme: Scheme, *ends: Array) -> Self:
        """In Fractions, for the scheme's given range or else for one group with these ends."""
        numbers = scheme.range or [end.item() for end in ends]
        grid = cls._spanning(scheme, *(np.array([exactly(n, "a range")]) for n in numbers))
        return grid._replace(scale=grid.scale * Fraction(1))  # a group of zeros has the int 1

    @classmethod
    def _spanning(cls, scheme: Scheme, low: Array, high: Array) -> Self:
        least, greatest = scheme.code_range
        if scheme.mapping == "zero-point" and scheme.clamp_zero_point and scheme.range is None:
            # Zero must have a code, so the levels must reach from it to the farthest value.
            low, high = np.minimum(low, 0), np.maximum(high, 0)
        magnitude = np.maximum(abs(low), abs(high))
        width = 2 * magnitude if scheme.mapping == "symmetric" else high - low
        scale = width / (greatest - least)
        if scale.dtype != object:  # a subnormal quotient is too coarse to round down
            coarse = scale < np.finfo(float).tiny
            scale = np.where(coarse, np.nextafter(scale, 1), scale) if coarse.any() else scale
        # A constant group: one step from zero reaches its value.
        scale = np.where(width > 0, scale, np.where(magnitude > 0, magnitude, 1))
        if scheme.mapping == "zero-point":
            zero = round_ties(-low / scale, scheme.ties) + least
            clamped = np.clip(zero, least, greatest)
            return cls(scheme, scale, None, clamped if scheme.clamp_zero_point else zero)
        if scheme.mapping == "offset":
            return cls(scheme, scale, low, np.array(least))
        return cls(scheme, scale, None, np.array((least + greatest) // 2))

    @property
    def code_range(self) -> tuple[int, int]:
        return self.scheme.code_range

    def map(self, change: Callable[[Array], Any]) -> Self:
        """Change each array that varies between groups."""
        fields = self._asdict().items()
        varying = {name: array for name, array in fields if getattr(array, "ndim", 0)}
        return self._replace(**{name: change(array) for name, array in varying.items()})

    def position(self, x: Array, out: Array | None = None) -> Array:
        """In steps from the origin, before rounding."""
        distance = x if self.origin is None else np.subtract(x, self.origin, out=out)
        return np.asarray(np.divide(distance, self.scale, out=out))

    def raw_codes(self, x: Array, scratch: Array | None = None) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):  # infinitely far out still clamps
            raw = round_ties(self.position(x, scratch), self.scheme.ties)
        raw += self.zero
        return raw

    def quantize(self, x: Array, out: Rounded | None = None) -> Rounded:
        """Pass `out` to use its arrays again: new memory costs as much time as the arithmetic."""
        codes, back, clamped = out = out or Rounded.room_for(x)
        raw = self.raw_codes(x, back)
        np.clip(raw, *self.code_range, out=codes)
        np.not_equal(raw, codes, out=clamped)
        steps = np.subtract(codes, self.zero, out=back) if self.zero.any() else codes
        np.multiply(steps, self.scale, out=back)
        if self.origin is not None:
            back += self.origin
        return out


class Q8Grid(NamedTuple):
    """The levels of a Q8_0 block whose largest magnitude is `largest`, as the codec finds them."""

    largest: float
    code_range: tuple[int, int] = (-MAX_CODE, MAX_CODE)

    def encode_each(self, x: Array) -> Array:
        """A block for each value, which holds that value first."""
        values = np.zeros((x.size, BLOCK_VALUES), np.float32)
        values[:, 0], values[:, 1] = x, self.largest
        return encode(values)

    @property
    def scale(self) -> Array:
        return np.ravel(blocks(self.encode_each(np.zeros(1)))["scale"]).astype(float)

    def quantize(self, x: Array) -> Rounded:
        packed = self.encode_each(x)
        codes, back = blocks(packed)["codes"][:, 0, 0], decode(packed)[:, 0].astype(float)
        return Rounded(codes, back, np.zeros(x.size, bool))
