"""The steps of spec/q8_0.md, shared by the kernels that encode, decode and check."""

from q8codec.formats.floats import (
    FP32_INFINITY,
    Float,
    float_bits,
    from_fp16,
    load_floats,
    magnitude_bits,
    to_fp16,
)
from q8codec.formats.q8_0.layout import (
    BLOCK_BYTES,
    BLOCK_VALUES,
    CODE_REACH,
    CODES_OFFSET,
    MAGNITUDE_LIMIT,
    MAX_CODE,
    SCALE_OFFSET,
)
from q8codec.jit.packing import to_bytes
from q8codec.jit.program import Address, Group, Program, Stream
from q8codec.jit.shuffles import maximum_of_each
from q8codec.jit.vector import F32, I8, I16, I32, I64, Vec, joined

GROUP = 16  # blocks taken together, so that one vector holds all their scales
PREFETCH_BYTES = 8192


def block_streams(
    values: Address, packed: Address, form: Float, *, written: bool, past_cache: bool = False
) -> tuple[Stream, Stream]:
    """The values and their blocks, a block to an item. `written` is about the blocks."""
    return Stream(values, BLOCK_VALUES * form.size), Stream(
        packed, BLOCK_BYTES, written, past_cache
    )


def load_block(program: Program, values: Address, form: Float, block: Vec | int) -> Vec:
    return load_floats(program, values + block * (BLOCK_VALUES * form.size), form, BLOCK_VALUES)


def largest_magnitudes(program: Program, group: Group, form: Float) -> Vec:
    """max |x| of each block of the group's first stream. Refuses if a scale would overflow."""
    values = group.addresses[0]

    def folded(block: int) -> Vec:
        return Vec.maximum(*magnitude_bits(load_block(program, values, form, block)).halves())

    largest = maximum_of_each(folded, GROUP)
    with program.when((largest >= float_bits(MAGNITUDE_LIMIT)).any()):
        program.refuse(group.first * BLOCK_VALUES)
    return largest.view(F32)


def prefetch_block(values: Address, form: Float, block: Vec) -> None:
    size = BLOCK_VALUES * form.size
    (values + block * size + PREFETCH_BYTES).prefetch(size)


def prefetch_packed(packed: Address, block: Vec) -> None:
    (packed + block * BLOCK_BYTES + PREFETCH_BYTES // 2).prefetch(BLOCK_BYTES)


def reference_scales(program: Program, largest: Vec) -> tuple[Vec, Vec]:
    """The fp16 bits to store, and the multipliers that choose the codes."""
    step = largest / MAX_CODE
    inverse = 1 / step
    return to_fp16(program, step), (inverse.view(I32) < FP32_INFINITY).where(inverse, 0)


def least_scale(program: Program, largest: Vec) -> Vec:
    """The bits of the least fp16 scale with which no value passes the last code."""
    nearest = to_fp16(program, largest / CODE_REACH)
    return (from_fp16(program, nearest) * CODE_REACH > largest).where(nearest, nearest + 1)


def rounded(scaled: Vec) -> Vec:
    """Round to int32, halves away from zero.

    A half's last bit is clear, so setting that bit moves halves outward, and nothing past one.
    """
    return (scaled.view(I32) | 1).view(F32).nearest_integer()


def round_to_codes(program: Program, scaled: Vec) -> Vec:
    return to_bytes(program, rounded(scaled))


def store_block(packed: Address, block: Vec, scale_bits: Vec, codes: Vec) -> None:
    start = packed + block * BLOCK_BYTES
    (start + SCALE_OFFSET).store(scale_bits)
    (start + CODES_OFFSET).store(codes)


def load_scale_bits(packed: Address, block: Vec) -> Vec:
    return (packed + block * BLOCK_BYTES + SCALE_OFFSET).load(I16)


def load_group_scales(program: Program, packed: Address) -> Vec:
    return joined([load_scale_bits(packed, program.constant(I64, i)) for i in range(GROUP)])


def load_codes(packed: Address, block: Vec) -> Vec:
    return (packed + block * BLOCK_BYTES + CODES_OFFSET).load(I8, BLOCK_VALUES)


def decoded(program: Program, scale_bits: Vec, codes: Vec) -> Vec:
    return codes.to(F32) * from_fp16(program, scale_bits)
