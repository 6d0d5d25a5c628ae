"""`Scheme`: the choices that make one uniform quantizer."""

import math
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Literal, TypeAlias, get_args

from q8codec.errors import DataError
from q8codec.formats.q8_0.layout import BLOCK_VALUES
from q8codec.lab.inputs import LARGEST, Number, exactly, whole

Mapping: TypeAlias = Literal["symmetric", "offset", "zero-point"]
Granularity: TypeAlias = Literal["tensor", "row", "column", "block"]
Ties: TypeAlias = Literal["even", "away", "up"]

BITS = (2, 3, 4, 5, 6, 7, 8, 16)
MAPPINGS: tuple[Mapping, ...] = get_args(Mapping)
GRANULARITIES: tuple[Granularity, ...] = get_args(Granularity)


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """The choices that make one uniform quantizer. spec/schemes.md has the formulas.

    Attributes:
        bits: The width of a code: 2 to 8, or 16.
        mapping: "symmetric" about zero, "offset" from the minimum, or with a "zero-point".
        granularity: Which values share a scale: the "tensor", a "row", a "column" or a "block".
        block_size: The number of values in a block, along a row.
        ties: Where halves go: to the "even" code, "away" from zero, or "up".
        signed: Whether codes are signed. By default, only symmetric ones are.
        clamp_zero_point: Whether the zero point must be one of the codes. If so, a group's own
            range is widened to hold 0.
        range: The minimum and maximum for every group. By default, each group has its own.
        percentile: The share of each group's values, in percent, that its range must hold.
        scale_bits: What a scale costs to store, from 1 to 64. Scales are not rounded to it.

    Raises:
        DataError: A choice is not allowed, or both `range` and `percentile` are given.

    Example:
        >>> scheme = q8codec.lab.Scheme(bits=4, granularity="row")
        >>> scheme, scheme.name, scheme.code_range
        (Scheme(bits=4, granularity='row'), '4-bit symmetric per row', (-7, 7))
    """

    bits: int = 8
    mapping: Mapping = "symmetric"
    granularity: Granularity = "tensor"
    block_size: int = BLOCK_VALUES
    ties: Ties = "even"
    signed: bool | None = None
    clamp_zero_point: bool = True
    range: tuple[Number, Number] | None = None
    percentile: float | None = None
    scale_bits: int = 16

    def __repr__(self) -> str:
        chosen = (
            field.name for field in fields(self) if getattr(self, field.name) != field.default
        )
        return f"Scheme({', '.join(f'{name}={getattr(self, name)!r}' for name in chosen)})"

    def __post_init__(self) -> None:
        choices = {
            "bits": BITS,
            "mapping": MAPPINGS,
            "granularity": GRANULARITIES,
            "ties": get_args(Ties),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                listed = ", ".join(map(str, allowed))
                raise DataError(f"{name} must be one of {listed}, not {getattr(self, name)!r}")
        for name, most in {"bits": max(BITS), "block_size": math.inf, "scale_bits": 64}.items():
            size = whole(getattr(self, name), name.replace("_", " "), 1, most)
            object.__setattr__(self, name, size)  # NumPy's small integers would overflow
        if self.percentile is not None and not 0 < self.percentile <= 100:
            raise DataError(
                f"the percentile must be above 0 and at most 100, not {self.percentile}"
            )
        if self.range is not None:
            if self.percentile is not None:
                raise DataError("give a range or a percentile, not both")
            if len(self.range) != 2:
                raise DataError(f"the range must be a min and a max, not {self.range!r}")
            object.__setattr__(self, "range", tuple(self.range))
            low, high = self._exact_range
            if 0 < high - low < 1 / LARGEST:
                raise DataError(f"the range must be at least {1 / LARGEST:g} wide")
            if low >= high:
                raise DataError(f"the range's min {float(low)} must be below its max {float(high)}")

    @property
    def _exact_range(self) -> tuple[Fraction, Fraction]:
        assert self.range is not None
        return exactly(self.range[0], "the range's min"), exactly(self.range[1], "the range's max")

    @property
    def code_range(self) -> tuple[int, int]:
        """The least and the greatest code. Symmetric schemes leave the lowest pattern unused."""
        symmetric = self.mapping == "symmetric"
        signed = symmetric if self.signed is None else self.signed
        lowest = -(1 << self.bits - 1) if signed else 0
        return lowest + symmetric, lowest + (1 << self.bits) - 1

    @property
    def name(self) -> str:
        """The scheme in words, as tables show it."""
        group = f"block of {self.block_size}" if self.granularity == "block" else self.granularity
        parts = [f"{self.bits}-bit {self.mapping} per {group}"]
        if self.signed is not None:
            parts.append("signed" if self.signed else "unsigned")
        if self.mapping == "zero-point" and not self.clamp_zero_point:
            parts.append("free z")
        if self.range is not None:
            parts.append("{:g} to {:g}".format(*map(float, self._exact_range)))
        if self.percentile is not None:
            parts.append(f"percentile {self.percentile:.12g}")
        if self.ties != "even":
            parts.append(f"ties {self.ties}")
        return ", ".join(parts)
