"""The K-quants: 256 values in groups, each with an integer factor for the block's scale."""

from construct import Byte, Float16l, Float32l, Int8sl, Int16sl, Struct

from q8codec.formats.format import Levels, block_format
from q8codec.formats.reader import BlockReader
from q8codec.formats.steps import put_scaled, unpack
from q8codec.jit.shuffles import concatenated
from q8codec.jit.vector import F32, Vec

Q2_K = Struct(
    "group_scales" / Byte[16], "codes" / Byte[64], "scale" / Float16l, "minimum_scale" / Float16l
)
Q3_K = Struct(
    "high_bits" / Byte[32], "codes" / Byte[64], "group_scales" / Byte[12], "scale" / Float16l
)
Q4_K = Struct(
    "scale" / Float16l, "minimum_scale" / Float16l, "group_scales" / Byte[12], "codes" / Byte[128]
)
Q5_K = Struct(
    "scale" / Float16l,
    "minimum_scale" / Float16l,
    "group_scales" / Byte[12],
    "high_bits" / Byte[32],
    "codes" / Byte[128],
)
Q6_K = Struct(
    "codes" / Byte[128], "high_bits" / Byte[64], "group_scales" / Int8sl[16], "scale" / Float16l
)
Q8_K = Struct("scale" / Float32l, "codes" / Int8sl[256], "group_sums" / Int16sl[16])


def _scales_and_offsets(block: BlockReader, factors: Vec) -> tuple[Vec, Vec]:
    """`factors` holds each group's factor for the scale, then each group's for the minimum."""
    scale, minimum_scale = block.scale(), block.scale("minimum_scale")
    for_scale, for_minimum = factors.halves()
    return for_scale.to(F32) * scale, for_minimum.to(F32) * -minimum_scale


def _six_bit_factors(block: BlockReader) -> Vec:
    """Q4_K's and Q5_K's sixteen factors. The last four groups borrow spare bits of the first."""
    scales, minimums, rest = block.load("group_scales").parts(3)
    return concatenated(
        scales & 63, rest & 15 | scales >> 6 << 4, minimums & 63, rest >> 4 | minimums >> 6 << 4
    )


@block_format(
    values=256,
    schema=Q2_K,
    levels=Levels(bits=2, group_values=16, minimum_bytes=10),
    lost_group=256,
)
def q2_k(block: BlockReader) -> None:
    factors = unpack(block.load("group_scales"), bits=4, span=16)
    scales, offsets = _scales_and_offsets(block, factors)
    put_scaled(block, unpack(block.load("codes"), bits=2, span=32), scales, offsets)


@block_format(values=256, schema=Q3_K, levels=Levels(bits=3, group_values=16), lost_group=16)
def q3_k(block: BlockReader) -> None:
    scale = block.scale()
    first, second, high = block.load("group_scales").parts(3)
    low = unpack(concatenated(first, second), bits=4, span=8)
    factors = (low | unpack(high, bits=2, span=4) << 4) - 32
    codes = unpack(block.load("codes"), bits=2, span=32)
    codes |= unpack(block.load("high_bits"), bits=1, span=32) << 2
    put_scaled(block, codes - 4, factors.to(F32) * scale)


@block_format(values=256, schema=Q4_K, levels=Levels(bits=4, minimum_bytes=8), lost_group=256)
def q4_k(block: BlockReader) -> None:
    scales, offsets = _scales_and_offsets(block, _six_bit_factors(block))
    put_scaled(block, unpack(block.load("codes"), bits=4, span=32), scales, offsets)


@block_format(values=256, schema=Q5_K, levels=Levels(bits=5, minimum_bytes=8), lost_group=256)
def q5_k(block: BlockReader) -> None:
    scales, offsets = _scales_and_offsets(block, _six_bit_factors(block))
    codes = unpack(block.load("codes"), bits=4, span=32)
    codes |= unpack(block.load("high_bits"), bits=1, span=32) << 4
    put_scaled(block, codes, scales, offsets)


@block_format(values=256, schema=Q6_K, levels=Levels(bits=6, group_values=16), lost_group=16)
def q6_k(block: BlockReader) -> None:
    scale = block.scale()
    codes = unpack(block.load("codes"), bits=4, span=64)
    codes |= unpack(block.load("high_bits"), bits=2, span=32) << 4
    put_scaled(block, codes - 32, block.load("group_scales").to(F32) * scale)


@block_format(values=256, schema=Q8_K)
def q8_k(block: BlockReader) -> None:
    scale = block.float32_scale(block.load("scale", F32))
    put_scaled(block, block.load("codes"), scale)
