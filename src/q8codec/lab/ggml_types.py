"""The GGML types beside Q8_0, as the lab looks into them.

Their levels and codes are learnt from the real decoder, so the lab knows no type's arithmetic or
order of bits: a block in which every code is k decodes to level k of each of its groups.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.decoding import decode
from q8codec.codec.encoding import encode
from q8codec.errors import DataError
from q8codec.formats.format import BlockFormat
from q8codec.formats.registry import ENCODED_FORMATS, format_named
from q8codec.lab.grid import Rounded

_CODE_FIELDS = "codes", "high_bits"  # from the lowest bits of a code to its highest
_USABLE_SCALE_BYTE = 0x31  # repeated, it makes every type's scales finite and not zero


class GgmlType(NamedTuple):
    """A format's name and its `Levels`. Methods take whole blocks of this type, in rows."""

    name: str
    bits: int
    group_values: int
    minimum_bytes: int

    @property
    def format(self) -> BlockFormat:
        return format_named(self.name)

    def encode(self, values: Array) -> Array:
        if values.shape[-1] % self.format.block_values:
            raise DataError(
                f"rows of {values.shape[-1]:,} values are not whole blocks of"
                f" {self.format.block_values}"
            )
        return encode(values, type=self.name).view(np.uint8)

    def decode(self, packed: Array) -> Array:
        return decode(packed, type=self.name, threads=1)

    def _code_fields(self, packed: Array) -> list[Array]:
        """Views of the bytes that hold codes, with a row for each block."""
        blocks, fields = packed.reshape(-1, self.format.block_bytes), self.format.dtype.fields
        assert fields
        places = (fields[name][:2] for name in _CODE_FIELDS if name in fields)
        return [blocks[:, start : start + dtype.itemsize] for dtype, start in places]

    def levels(self, packed: Array, code: int) -> Array:
        """What `code` stands for in each group, in the shape (rows, groups, 1)."""
        alike = packed.copy()
        for field in self._code_fields(alike):
            bits = field.shape[1] * 8 // self.format.block_values
            code, part = divmod(code, 1 << bits)
            field[:] = part * 0xFF // ((1 << bits) - 1)  # `part`, repeated to fill a byte
        return self.in_groups(self.decode(alike))[..., :1].astype(float)

    def all_levels(self, packed: Array) -> Array:
        """In the shape (rows, groups, codes)."""
        return np.concatenate([self.levels(packed, code) for code in range(1 << self.bits)], -1)

    def in_groups(self, values: Array) -> Array:
        return values.reshape(len(values), -1, self.group_values)

    def codes(self, packed: Array) -> Array:
        """The stored code of each value, as an unsigned number."""
        ruler = np.full_like(packed, _USABLE_SCALE_BYTE)  # under a zero scale all codes look alike
        for field, stored in zip(self._code_fields(ruler), self._code_fields(packed), strict=True):
            field[:] = stored
        matches = (
            self.in_groups(self.decode(ruler))[..., None] == self.all_levels(ruler)[:, :, None]
        )
        return np.asarray(matches.argmax(-1)).reshape(len(packed), -1)

    def clamped(self, values: Array, packed: Array) -> Array:
        """Whether each value lies more than half a step beyond an end level of its group."""
        top = (1 << self.bits) - 1
        first, second, next_to_last, last = (self.levels(packed, c) for c in (0, 1, top - 1, top))
        limits = first + (first - second) / 2, last + (last - next_to_last) / 2
        groups = self.in_groups(values)
        beyond: Array = (groups < np.minimum(*limits)) | (groups > np.maximum(*limits))
        return beyond.reshape(values.shape)

    def quantize(self, values: Array) -> tuple[Rounded, Array]:
        """What becomes of each value, and the levels of its group along a last axis."""
        packed = self.encode(values)
        back, clamped = self.decode(packed).astype(float), self.clamped(values, packed)
        levels = self.all_levels(packed).repeat(self.group_values, axis=1)
        return Rounded(self.codes(packed), back, clamped), levels


_TYPES = [GgmlType(f.name, *f.levels) for f in map(format_named, ENCODED_FORMATS) if f.levels]
TYPES = {type.name: type for type in sorted(_TYPES, key=lambda type: type.bits)}


def types_named(names: Iterable[str]) -> list[GgmlType]:
    """Each once. Q8_0 is in every comparison, so naming it adds nothing."""
    wanted = dict.fromkeys(
        str(name).upper() for name in ([names] if isinstance(names, str) else names)
    )
    wanted.pop("Q8_0", None)
    if unknown := [name for name in wanted if name not in TYPES]:
        raise DataError(
            f"the lab cannot show {unknown[0]!r}: its types are Q8_0, {', '.join(TYPES)}"
        )
    return [TYPES[name] for name in wanted]


def mean_step(levels: Array) -> Array:
    """The distance between the levels along the last axis. Only IQ4's are not evenly spaced."""
    return np.asarray(np.ptp(levels, axis=-1) / (levels.shape[-1] - 1))


class StoredGroup(NamedTuple):
    """One group as a GGML type stores it. Its levels come from a search, not a formula."""

    values: Array  # in ascending order
    rounded: Rounded  # what became of them
    levels: Array  # for each code

    @property
    def scale(self) -> Array:
        return mean_step(self.levels)

    def steps(self) -> tuple[Array, Array]:
        """The distinct levels in ascending order, and the code of each."""
        levels, codes = np.unique(self.levels, return_index=True)
        return levels, codes if levels.size > 1 else self.rounded.codes[:1]
