"""A block as a format's packing steps see it: fields to store by name."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from q8codec.jit.program import Address
from q8codec.jit.vector import Vec, bits_of


@dataclass
class BlockWriter:
    """The mirror of `BlockReader`, which an encoder's kernel hands to the packing steps."""

    start: Address
    dtype: np.dtype[Any]

    def store(self, name: str, value: Vec) -> None:
        """All of a field."""
        fields: Any = self.dtype.fields
        field, offset = fields[name]
        assert value.lanes * bits_of(value.kind) == 8 * field.itemsize, name
        (self.start + int(offset)).store(value)


def pack(codes: Vec, bits: int, span: int, lowest: int = 0) -> Vec:
    """Join `bits` bits of each byte, from its bit `lowest` up, so that `unpack` gives them back."""
    per_byte, mask = 8 // bits, (1 << bits) - 1
    firsts = [lane for lane in range(codes.lanes) if lane // span % per_byte == 0]

    def placed(k: int) -> Vec:
        return (codes.shuffle(lane + k * span for lane in firsts) >> lowest & mask) << k * bits

    return functools.reduce(operator.or_, map(placed, range(per_byte)))


def join_words(fields: Vec, bits: int, count: int) -> Vec:
    """Join the lowest `bits` bits of each `count` lanes, so that `split_words` gives them back."""

    def placed(k: int) -> Vec:
        return (fields.shuffle(range(k, fields.lanes, count)) & (1 << bits) - 1) << k * bits

    return functools.reduce(operator.or_, map(placed, range(count)))
