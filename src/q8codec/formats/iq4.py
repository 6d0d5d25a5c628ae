"""The types whose 4-bit codes choose among sixteen uneven levels: IQ4_NL and IQ4_XS."""

from construct import Byte, Float16l, Int16ul, Struct

from q8codec.formats.codebooks import codebook
from q8codec.formats.format import Levels, block_format
from q8codec.formats.reader import BlockReader
from q8codec.formats.steps import put_scaled, split_words, unpack
from q8codec.jit.lookup import look_up_bytes
from q8codec.jit.vector import F32, I32, Vec

IQ4_NL = Struct("scale" / Float16l, "codes" / Byte[16])
IQ4_XS = Struct(
    "scale" / Float16l, "group_scales_high" / Int16ul, "group_scales" / Byte[4], "codes" / Byte[128]
)


def _levels(block: BlockReader) -> Vec:
    codes = unpack(block.load("codes"), bits=4, span=16)
    return look_up_bytes(block.program, codebook("iq4_nl").tobytes(), codes)


@block_format(values=32, schema=IQ4_NL, levels=Levels(bits=4), lost_group=32)
def iq4_nl(block: BlockReader) -> None:
    scale = block.scale()
    put_scaled(block, _levels(block), scale)


@block_format(values=256, schema=IQ4_XS, levels=Levels(bits=4), lost_group=32)
def iq4_xs(block: BlockReader) -> None:
    scale = block.scale()
    factors = split_words(block.load("group_scales", I32), bits=4, count=8)
    factors |= split_words(block.load("group_scales_high").zero_extend(I32), bits=2, count=8) << 4
    put_scaled(block, _levels(block), (factors - 32).to(F32) * scale)
