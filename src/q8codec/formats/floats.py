"""The float formats of arrays, widened to float32 as they load and narrowed as they store."""

import struct
from typing import NamedTuple

from q8codec.formats.q8_0.layout import FP16_OVERFLOW
from q8codec.jit.program import Address, Program
from q8codec.jit.vector import F16, F32, F64, I8, I16, I32, I64, Vec

FP32_INFINITY = 0x7F800000
FP16_INFINITY = 0x7C00
FP16_MAGNITUDE = 0x7FFF
FP16_LEAST_NORMAL = 2.0**-14
FP16_LEAST = 2.0**-24
_REBIAS = (127 - 15) << 23  # between the exponents of fp16 and float32


def float_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


class Float(NamedTuple):
    name: str
    size: int
    overflow: int  # float32 bits of the least magnitude that this format stores as infinity
    swapped: bool = False


FLOAT64 = Float("float64", 8, FP32_INFINITY)
FLOAT32 = Float("float32", 4, FP32_INFINITY)
FLOAT16 = Float("float16", 2, float_bits(FP16_OVERFLOW))
BFLOAT16 = Float("bfloat16", 2, 0x7F7F8000)
INTEGER_OF_SIZE = {1: I8, 2: I16, 4: I32, 8: I64}


def magnitude_bits(x: Vec) -> Vec:
    """|x| as an integer. These order as the floats do, with NaN above infinity."""
    return x.view(I32) & 0x7FFFFFFF


def from_fp16(program: Program, bits: Vec) -> Vec:
    if program.target.converts_fp16:
        return bits.view(F16).to(F32)
    wide = bits.zero_extend(I32)
    magnitude = wide & FP16_MAGNITUDE
    normal = (magnitude << 13) + _REBIAS
    subnormal = (magnitude.to(F32) * FP16_LEAST).view(I32)
    finite = (magnitude < 0x400).where(subnormal, normal)
    unsigned = (magnitude < FP16_INFINITY).where(finite, normal | FP32_INFINITY)
    return (unsigned | (wide >> 15 << 31)).view(F32)


def drop_bits(bits: Vec, count: int) -> Vec:
    """Shift right, rounding to nearest with ties to even."""
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def to_fp16(program: Program, x: Vec) -> Vec:
    if program.target.converts_fp16:
        return x.to(F16).view(I16)
    magnitude = magnitude_bits(x)
    normal = drop_bits(magnitude - _REBIAS, 13).minimum(FP16_INFINITY)
    # Between 0.5 and 1 a float32 is spaced as fp16's subnormals are, so the sum rounds for us.
    subnormal = (abs(x) + 0.5).view(I32) - float_bits(0.5)
    number = (magnitude < float_bits(FP16_LEAST_NORMAL)).where(subnormal, normal)
    unsigned = (magnitude <= FP32_INFINITY).where(number, FP16_INFINITY | 0x200)
    return (unsigned | (x.view(I32) >> 31 << 15)).to(I16)


def load_floats(program: Program, source: Address, form: Float, lanes: int) -> Vec:
    bits = source.load(INTEGER_OF_SIZE[form.size], lanes)
    if form.swapped:
        bits = bits.byteswap()
    if form.name == FLOAT16.name:
        return from_fp16(program, bits)
    if form.name == BFLOAT16.name:
        return (bits.zero_extend(I32) << 16).view(F32)
    return bits.view(F64).to(F32) if form.name == FLOAT64.name else bits.view(F32)


def narrow(program: Program, x: Vec, form: Float) -> Vec:
    """What to store for float32 values, rounded to nearest. NaN needs `keeping_nan` first."""
    if form == FLOAT16:
        return to_fp16(program, x)
    return drop_bits(x.view(I32), 16).to(I16) if form == BFLOAT16 else x


def keeping_nan(x: Vec) -> Vec:
    """Replace each NaN by one that rounding cannot carry into another value."""
    return x.equals(x).where(x, float("nan"))
