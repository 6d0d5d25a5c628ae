"""The types made of 4-bit and 8-bit floats: MXFP4, NVFP4 and F8_E4M3."""

import numpy as np
from construct import Byte, Struct

from q8codec.formats.floats import from_fp16
from q8codec.formats.format import block_format
from q8codec.formats.reader import BlockReader
from q8codec.formats.steps import put_scaled, unpack
from q8codec.jit.lookup import look_up_bytes, look_up_row
from q8codec.jit.program import Program
from q8codec.jit.vector import F32, I8, I16, Vec

MXFP4 = Struct("exponent" / Byte, "codes" / Byte[16])
NVFP4 = Struct("group_scales" / Byte[4], "codes" / Byte[32])
F8_E4M3 = Struct("code" / Byte)

# Twice the values of E2M1, which makes them integers; the scales are halved to match.
DOUBLED_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)
_HALVED_E8M0 = np.ldexp(0.5, np.arange(256) - 127).astype("<f4")
_E4M3_NAN = 0x7F  # also the mask of all but the sign
_E4M3_AT_ONCE = 128


def _doubled_e2m1(block: BlockReader, span: int) -> Vec:
    codes = unpack(block.load("codes"), bits=4, span=span)
    return look_up_bytes(block.program, DOUBLED_E2M1.tobytes(), codes)


def from_e4m3(program: Program, codes: Vec) -> Vec:
    """In fp16's places, the fields give the value over 256, subnormals too. NaN is not kept."""
    sign_copied_to_exponent = 0x4000
    return from_fp16(program, codes.to(I16) << 7 & ~sign_copied_to_exponent) * 256


@block_format(values=32, schema=MXFP4)
def mxfp4(block: BlockReader) -> None:
    power = look_up_row(block.program, _HALVED_E8M0.tobytes(), block.load("exponent"), F32, 1)
    scale = block.float32_scale(power)
    put_scaled(block, _doubled_e2m1(block, span=16), scale)


@block_format(values=64, schema=NVFP4)
def nvfp4(block: BlockReader) -> None:
    stored = block.load("group_scales")
    # As ggml does, read NaN as zero and ignore the sign.
    scales = from_e4m3(block.program, stored.differs(_E4M3_NAN).where(stored & _E4M3_NAN, 0))
    put_scaled(block, _doubled_e2m1(block, span=8), scales * 0.5)


@block_format(values=1, schema=F8_E4M3, blocks_at_once=_E4M3_AT_ONCE)
def f8_e4m3(block: BlockReader) -> None:
    block.stop_if((block.start.load(I8, _E4M3_AT_ONCE) & _E4M3_NAN).equals(_E4M3_NAN).any())
    for first in range(0, _E4M3_AT_ONCE, 16):
        block.put(first, from_e4m3(block.program, (block.start + first).load(I8, 16)))
