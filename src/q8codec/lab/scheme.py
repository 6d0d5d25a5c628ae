"""`Scheme`: the choices that make one uniform quantizer."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, TypeAlias, get_args

from q8codec.errors import DataError
from q8codec.formats.q8_0.layout import BLOCK_VALUES
from q8codec.lab.numbers import LARGEST, Number, exactly, whole

Mapping: TypeAlias = Literal["symmetric", "offset", "zero-point"]
Granularity: TypeAlias = Literal["tensor", "row", "column", "block"]
Ties: TypeAlias = Literal["even", "away", "up"]

BITS = (2, 3, 4, 5, 6, 7, 8, 16)
MAPPINGS: tuple[Mapping, ...] = get_args(Mapping)
GRANULARITIES: tuple[Granularity, ...] = get_args(Granularity)


@dataclass(frozen=True, kw_only=True)
class Scheme:
    bits: int = 8
    mapping: Mapping = "symmetric"
    granularity: Granularity = "tensor"
    block_size: int = BLOCK_VALUES
    ties: Ties = "even"
    signed: bool | None = None  # by default, only symmetric codes are
    clamp_zero_point: bool = True
    range: tuple[Number, Number] | None = None  # by default, each group's own
    percentile: float | None = None
    scale_bits: int = 16  # counts towards storage; the arithmetic does not round scales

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
        for name in ("bits", "block_size", "scale_bits"):
            size = whole(getattr(self, name), name.replace("_", " "), 1)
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
            low, high = self.exact_range
            if 0 < high - low < 1 / LARGEST:
                raise DataError(f"the range must be at least {1 / LARGEST:g} wide")
            if low >= high:
                raise DataError(f"the range's min {float(low)} must be below its max {float(high)}")

    @property
    def exact_range(self) -> tuple[Fraction, Fraction]:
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
        group = f"block of {self.block_size}" if self.granularity == "block" else self.granularity
        parts = [f"{self.bits}-bit {self.mapping} per {group}"]
        if self.signed is not None:
            parts.append("signed" if self.signed else "unsigned")
        if self.mapping == "zero-point" and not self.clamp_zero_point:
            parts.append("free z")
        if self.range is not None:
            parts.append("{:g} to {:g}".format(*map(float, self.exact_range)))
        if self.percentile is not None:
            parts.append(f"percentile {self.percentile:g}")
        if self.ties != "even":
            parts.append(f"ties {self.ties}")
        return ", ".join(parts)
