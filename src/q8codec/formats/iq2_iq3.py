"""The types that store rows of a codebook of magnitudes, and a sign for each value."""

import numpy as np
from construct import Byte, Float16l, Int16ul, Int32ul, Struct

from q8codec.formats.codebooks import codebook
from q8codec.formats.format import block_format
from q8codec.formats.reader import BlockReader
from q8codec.formats.steps import odd_multiples, split_words, unpack
from q8codec.jit.lookup import look_up_row
from q8codec.jit.shuffles import concatenated
from q8codec.jit.vector import F32, I8, I16, I32, Vec

IQ2_XXS = Struct(
    "scale" / Float16l, "groups" / Struct("indices" / Byte[4], "signs_and_scale" / Int32ul)[8]
)
IQ2_XS = Struct("scale" / Float16l, "indices_and_signs" / Int16ul[32], "group_scales" / Byte[8])
IQ2_S = Struct(
    "scale" / Float16l,
    "indices" / Byte[32],
    "signs" / Byte[32],
    "high_bits" / Byte[8],
    "group_scales" / Byte[8],
)
IQ3_XXS = Struct("scale" / Float16l, "indices" / Byte[64], "signs_and_scales" / Int32ul[8])
IQ3_S = Struct(
    "scale" / Float16l,
    "indices" / Byte[64],
    "high_bits" / Byte[8],
    "signs" / Byte[32],
    "group_scales" / Byte[4],
)

_SIGNED_TOGETHER = 8
_BITS = np.arange(256)[:, None] >> np.arange(_SIGNED_TOGETHER) & 1
# For each byte of signs, eight factors of 1 or -1.
_EIGHT_SIGNS = (1 - 2 * _BITS).astype("<f4")
# Where only seven signs are stored, the eighth makes the number of minus signs even.
_SEVEN_SIGNS = np.column_stack([_EIGHT_SIGNS[:128, :7], _EIGHT_SIGNS[:128].prod(axis=1)])


def _put_signed_rows(
    block: BlockReader, name: str, indices: Vec, signs: Vec, sign_table: bytes, scales: Vec
) -> None:
    """value = level * scale * sign, with levels from the rows of a codebook."""
    program, book = block.program, codebook(name)
    width = book.shape[1]
    rows_signed_together = _SIGNED_TOGETHER // width
    stored_indices, stored_signs, stored_scales = map(program.spill, (indices, signs, scales))
    steps_in_group = signs.lanes // scales.lanes
    with program.loop(scales.lanes) as group:
        scale = stored_scales.at(group)
        for step in (group * steps_in_group + i for i in range(steps_in_group)):
            rows = (step * rows_signed_together + i for i in range(rows_signed_together))
            levels = concatenated(
                *(
                    look_up_row(program, book.tobytes(), stored_indices.at(r), I8, width)
                    for r in rows
                )
            )
            sign = look_up_row(program, sign_table, stored_signs.at(step), F32, _SIGNED_TOGETHER)
            block.put(step * _SIGNED_TOGETHER, levels.to(F32) * scale * sign)


def _nibble_factors(block: BlockReader) -> Vec:
    return unpack(block.load("group_scales"), bits=4, span=1)


@block_format(values=256, schema=IQ2_XXS, lost_group=32)
def iq2_xxs(block: BlockReader) -> None:
    scale, groups = block.scale(), block.load("groups", I32)
    indices, words = groups.shuffle(range(0, 16, 2)).view(I8), groups.shuffle(range(1, 16, 2))
    signs, scales = split_words(words, bits=7, count=4), odd_multiples(words >> 28, scale / 8)
    _put_signed_rows(block, "iq2_xxs", indices, signs, _SEVEN_SIGNS.tobytes(), scales)


@block_format(values=256, schema=IQ2_XS, lost_group=16)
def iq2_xs(block: BlockReader) -> None:
    scale, words = block.scale(), block.load("indices_and_signs")
    scales = odd_multiples(_nibble_factors(block), scale / 8)
    _put_signed_rows(block, "iq2_xs", words & 511, words >> 9, _SEVEN_SIGNS.tobytes(), scales)


@block_format(values=256, schema=IQ2_S, lost_group=16)
def iq2_s(block: BlockReader) -> None:
    scale = block.scale()
    indices = block.load("indices").zero_extend(I16)
    indices |= unpack(block.load("high_bits"), bits=2, span=1).zero_extend(I16) << 8
    scales = odd_multiples(_nibble_factors(block), scale / 8)
    _put_signed_rows(block, "iq2_s", indices, block.load("signs"), _EIGHT_SIGNS.tobytes(), scales)


@block_format(values=256, schema=IQ3_XXS, lost_group=32)
def iq3_xxs(block: BlockReader) -> None:
    scale, words = block.scale(), block.load("signs_and_scales")
    signs, scales = split_words(words, bits=7, count=4), odd_multiples(words >> 28, scale / 4)
    _put_signed_rows(block, "iq3_xxs", block.load("indices"), signs, _SEVEN_SIGNS.tobytes(), scales)


@block_format(values=256, schema=IQ3_S)
def iq3_s(block: BlockReader) -> None:
    scale = block.scale()
    indices = block.load("indices").zero_extend(I16)
    indices |= unpack(block.load("high_bits"), bits=1, span=1).zero_extend(I16) << 8
    scales = odd_multiples(_nibble_factors(block), scale)
    _put_signed_rows(block, "iq3_s", indices, block.load("signs"), _EIGHT_SIGNS.tobytes(), scales)
