"""The types that store rows of a codebook of -1, 0 and 1, shifted by an eighth: IQ1_S and IQ1_M."""

from construct import Byte, Float16l, Int16ul, Struct

from q8codec.formats.codebooks import codebook
from q8codec.formats.format import block_format
from q8codec.formats.reader import BlockReader
from q8codec.formats.steps import odd_multiples, split_words, unpack
from q8codec.jit.lookup import look_up_row
from q8codec.jit.vector import F32, I8, I16, Vec, constants

IQ1_S = Struct("scale" / Float16l, "indices" / Byte[32], "groups" / Int16ul[8])
IQ1_M = Struct("indices" / Byte[32], "high_bits" / Byte[16], "scales" / Int16ul[4])

_ROW = 8
_SHIFT = 0.125


def _put_shifted_rows(block: BlockReader, high_bits: Vec, downward: Vec, scales: Vec) -> None:
    """value = (level + shift) * scale. `high_bits` go above the byte that starts each index."""
    program, book = block.program, codebook("iq1_s").tobytes()
    indices = block.load("indices").zero_extend(I16) | high_bits << 8
    shifts = downward.where(program.constant(F32, -_SHIFT, downward.lanes), _SHIFT)
    stored_indices, stored_shifts, stored_scales = map(program.spill, (indices, shifts, scales))
    rows_in_group = indices.lanes // scales.lanes
    with program.loop(scales.lanes) as group:
        scale = stored_scales.at(group)
        for row in (group * rows_in_group + i for i in range(rows_in_group)):
            levels = look_up_row(program, book, stored_indices.at(row), I8, _ROW)
            shift = stored_shifts.at(row if shifts.lanes == indices.lanes else group)
            block.put(row * _ROW, (levels.to(F32) + shift) * scale)


@block_format(values=256, schema=IQ1_S, lost_group=32)
def iq1_s(block: BlockReader) -> None:
    scale, groups = block.scale(), block.load("groups")
    scales = odd_multiples(groups >> 12 & 7, scale)
    _put_shifted_rows(block, split_words(groups, bits=3, count=4), groups < 0, scales)


@block_format(values=256, schema=IQ1_M, lost_group=16)
def iq1_m(block: BlockReader) -> None:
    words = block.load("scales")
    # The block's fp16 scale is scattered over the top nibbles of the four words.
    nibbles = words >> 12 << constants(words.builder, I16, [0, 4, 8, 12])
    scale = block.fp16_scale(nibbles.reduce("or"))
    scales = odd_multiples(split_words(words, bits=3, count=4), scale)
    high = unpack(block.load("high_bits"), bits=4, span=1)
    _put_shifted_rows(block, (high & 7).zero_extend(I16), high > 7, scales)
