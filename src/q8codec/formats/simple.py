"""The types with one scale for the whole block: Q1_0, Q2_0, Q4_0, Q4_1, Q5_0 and Q5_1."""

from construct import Byte, Float16l, Int32ul, Struct

from q8codec.formats.format import Levels, block_format
from q8codec.formats.reader import BlockReader
from q8codec.formats.steps import put_scaled, unpack
from q8codec.jit.vector import BOOL, Vec

Q1_0 = Struct("scale" / Float16l, "codes" / Byte[16])
Q2_0 = Struct("scale" / Float16l, "codes" / Byte[16])
Q4_0 = Struct("scale" / Float16l, "codes" / Byte[16])
Q4_1 = Struct("scale" / Float16l, "minimum" / Float16l, "codes" / Byte[16])
Q5_0 = Struct("scale" / Float16l, "high_bits" / Int32ul, "codes" / Byte[16])
Q5_1 = Struct("scale" / Float16l, "minimum" / Float16l, "high_bits" / Int32ul, "codes" / Byte[16])


def _four_bit_codes(block: BlockReader) -> Vec:
    return unpack(block.load("codes"), bits=4, span=16)


def _five_bit_codes(block: BlockReader) -> Vec:
    low = _four_bit_codes(block)
    return low | block.load("high_bits").view(BOOL).where(low.like(16), 0)


@block_format(values=128, schema=Q1_0)
def q1_0(block: BlockReader) -> None:
    scale = block.scale()
    put_scaled(block, (unpack(block.load("codes"), bits=1, span=1) << 1) - 1, scale)


@block_format(values=64, schema=Q2_0)
def q2_0(block: BlockReader) -> None:
    scale = block.scale()
    put_scaled(block, unpack(block.load("codes"), bits=2, span=1) - 1, scale)


@block_format(values=32, schema=Q4_0, levels=Levels(bits=4), lost_group=32)
def q4_0(block: BlockReader) -> None:
    scale = block.scale()
    put_scaled(block, _four_bit_codes(block) - 8, scale)


@block_format(values=32, schema=Q4_1, levels=Levels(bits=4, minimum_bytes=2))
def q4_1(block: BlockReader) -> None:
    scale, minimum = block.scale(), block.scale("minimum")
    put_scaled(block, _four_bit_codes(block), scale, minimum)


@block_format(values=32, schema=Q5_0, levels=Levels(bits=5), lost_group=32)
def q5_0(block: BlockReader) -> None:
    scale = block.scale()
    put_scaled(block, _five_bit_codes(block) - 16, scale)


@block_format(values=32, schema=Q5_1, levels=Levels(bits=5, minimum_bytes=2))
def q5_1(block: BlockReader) -> None:
    scale, minimum = block.scale(), block.scale("minimum")
    put_scaled(block, _five_bit_codes(block), scale, minimum)
