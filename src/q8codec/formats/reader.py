"""A block as a format's decode steps see it: fields to load by name, and a place for its values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from q8codec.formats.floats import (
    FP16_INFINITY,
    FP16_MAGNITUDE,
    INTEGER_OF_SIZE,
    float_bits,
    from_fp16,
    magnitude_bits,
)
from q8codec.jit.program import Address, Program
from q8codec.jit.vector import Kind, Vec, bits_of

_FP16_LARGEST = 65504.0


@dataclass
class BlockReader:
    """What the decode kernel hands to a format's steps, while the kernel is built."""

    program: Program
    start: Address
    dtype: np.dtype[Any]
    put: Callable[[Vec | int, Vec], None]  # gives float32 values, from this position in the block
    stop_if: Callable[[Vec], None]  # ends the kernel at this block
    scale_limit: float | None  # a scale of this magnitude or more ends the kernel

    def load(self, name: str, kind: Kind = None) -> Vec:
        """All of a field, as integers of its own width or as items of `kind`."""
        fields: Any = self.dtype.fields
        field, offset = fields[name]
        kind = kind or INTEGER_OF_SIZE[field.base.itemsize]
        return (self.start + int(offset)).load(kind, 8 * field.itemsize // bits_of(kind))

    def scale(self, name: str = "scale") -> Vec:
        """An fp16 field that values are multiplied by or offset by, as a float32."""
        return self.fp16_scale(self.load(name))

    def fp16_scale(self, bits: Vec) -> Vec:
        if self.scale_limit is not None:
            fits = self.scale_limit <= _FP16_LARGEST
            limit = int(np.float16(self.scale_limit).view("u2")) if fits else FP16_INFINITY
            self.stop_if(bits & FP16_MAGNITUDE >= limit)
        return from_fp16(self.program, bits)

    def float32_scale(self, scale: Vec) -> Vec:
        if self.scale_limit is not None:
            self.stop_if(magnitude_bits(scale) >= float_bits(self.scale_limit))
        return scale
