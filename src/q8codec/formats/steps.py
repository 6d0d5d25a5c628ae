"""The decode steps that formats share. spec/types.md uses the same words.

A format may multiply in another order than ggml does, or fuse a product with a sum, only because
those products are exact in float32. That is also why ggml's own bits do not depend on its compiler.
"""

from q8codec.formats.reader import BlockReader
from q8codec.jit.shuffles import interleaved
from q8codec.jit.vector import F32, Vec, constants

_LANES = 16  # values scaled at a time: the smallest group that has a scale of its own


def unpack(packed: Vec, bits: int, span: int) -> Vec:
    """Split bytes into codes of `bits` bits, one to a byte.

    Each `span` bytes give their lowest bits first, then their next lowest, and so on.
    """
    width = 8
    while width > bits:
        width //= 2
        packed = interleaved(packed & (1 << width) - 1, packed >> width, span)
    return packed


def put_scaled(block: BlockReader, codes: Vec, scales: Vec, offsets: Vec | None = None) -> None:
    """value = code * scale + offset, for signed bytes in equal groups, one for each scale."""
    program, group_size = block.program, codes.lanes // scales.lanes
    stored_codes = program.spill(codes)
    stored_scales = program.spill(scales) if scales.lanes > 1 else None
    stored_offsets = program.spill(offsets) if offsets is not None and offsets.lanes > 1 else None
    for first in range(0, codes.lanes, _LANES):
        x = stored_codes.at(first, _LANES).to(F32)
        scale = stored_scales.at(first // group_size) if stored_scales else scales
        if offsets is None:
            block.put(first, x * scale)
        else:
            offset = stored_offsets.at(first // group_size) if stored_offsets else offsets
            block.put(first, x.exact_product_plus(scale, offset))


def split_words(words: Vec, bits: int, count: int) -> Vec:
    """The first `count` fields of `bits` bits in each word, lowest first, one to a lane."""
    shifts = [bits * field for field in range(count)] * words.lanes
    return words.repeat(count) >> constants(words.builder, words.kind, shifts) & (1 << bits) - 1


def odd_multiples(factors: Vec, scale: Vec) -> Vec:
    """The scales of the groups in most IQ types: (2 * factor + 1) * scale."""
    return (factors + factors + 1).to(F32) * scale
