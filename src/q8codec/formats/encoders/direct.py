"""Q4_0, Q4_1, Q5_0 and Q5_1 without importances, which search nothing and add nothing up.

So their values need no tile: only each block's extremes go into lanes, as in Q8_0.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import reduce
from typing import NamedTuple

from q8codec.formats.encoder import Encoder
from q8codec.formats.encoders.rounding import inverse, is_finite, zero_unless_finite
from q8codec.formats.floats import (
    FP16_INFINITY,
    FP16_MAGNITUDE,
    FP32_INFINITY,
    Float,
    load_floats,
    magnitude_bits,
    to_fp16,
)
from q8codec.formats.format import BlockFormat
from q8codec.formats.q8_0.steps import GROUP, load_block, prefetch_block
from q8codec.formats.writer import BlockWriter
from q8codec.jit.kernel import kernel
from q8codec.jit.packing import to_bytes
from q8codec.jit.program import Address, Group, Program, Stream
from q8codec.jit.shuffles import concatenated, maximum_of_each
from q8codec.jit.vector import I32, I64, Int64, Vec, lane_numbers

_VALUES = 32  # in a block


class Direct(NamedTuple):
    format: BlockFormat
    pack: Callable[[BlockWriter, Vec], None]


def _extreme(
    program: Program, values: Address, form: Float, pick: Callable[[Vec, Vec], Vec]
) -> Vec:
    def folded(block: int) -> Vec:
        return pick(*load_block(program, values, form, block).halves())

    return maximum_of_each(folded, GROUP, pick=pick)


def _has_nan(program: Program, values: Address, form: Float) -> Vec:
    """The extremes pass over a NaN, but a sum does not. Values that overflow it are refused too."""
    total = reduce(Vec.__add__, (load_block(program, values, form, i) for i in range(GROUP)))
    return (magnitude_bits(total) >= FP32_INFINITY).any()


def _first_alike(program: Program, values: Address, form: Float, found: Vec, tied: Vec) -> Vec:
    """In the `tied` blocks, the first value as large as `found`: ggml takes that one's sign."""
    signed, is_tied = program.table(found), program.table(tied.to(I32))
    with (
        program.when(tied.any()),
        program.loop(GROUP) as block,
        program.when(is_tied.at(block).differs(0)),
    ):
        alike = abs(load_block(program, values, form, block)).equals(abs(signed.at(block)))
        numbers = lane_numbers(program.builder, _VALUES)
        first = alike.where(numbers, _VALUES - 1).reduce("smin").to(I64)
        address = values + (block * _VALUES + first) * form.size
        signed.put(block, load_floats(program, address, form, 1))
    return signed.at(0, GROUP)


@kernel
def encode_directly(
    program: Program,
    values: Address,
    packed: Address,
    blocks: Int64,
    *,
    direct: Direct,
    form: Float,
    fused: bool,
) -> None:
    """Stops at or before a block that it refuses."""
    format, levels = direct.format, direct.format.levels
    assert levels
    top, reach = (1 << levels.bits) - 1, 1 << levels.bits - 1
    fields = ["scale", "minimum"] if levels.minimum_bytes else ["scale"]

    def prepare(group: Group) -> list[Vec]:
        """For each block its multiplier, its minimum or what to add to a code, and its fields."""
        start = group.addresses[0]
        least, greatest = (_extreme(program, start, form, p) for p in (Vec.at_most, Vec.at_least))
        if levels.minimum_bytes:
            term = _first_alike(program, start, form, least, least.equals(0))
            scales = [(greatest - least + 0) / top, term]
            multiplier = 1 / scales[0]
        else:
            peak = (greatest > -least).where(greatest, least)
            scales = [
                (_first_alike(program, start, form, peak, greatest.equals(-least)) + 0) / -reach
            ]
            multiplier = inverse(scales[0])
            # Where the inverse overflows, every code is 0.
            term = is_finite(multiplier).where(peak.like(reach + 0.5), 0)
        stored = [to_fp16(program, scale) for scale in scales]
        overflows = (bits & FP16_MAGNITUDE >= FP16_INFINITY for bits in stored)
        with program.when(concatenated(*overflows).any() | _has_nan(program, start, form)):
            program.refuse(group.first * _VALUES)
        return [zero_unless_finite(multiplier), term, *stored]

    streams = Stream(values, _VALUES * form.size), Stream(packed, format.block_bytes, written=True)
    with (
        program.fusing() if fused else nullcontext(),
        program.groups(blocks, GROUP, *streams, prepare=prepare) as (group, tables),
        program.loop(GROUP) as number,
    ):
        source, target = group.addresses
        multiplier, term, *stored = (table.at(number) for table in tables)
        prefetch_block(source, form, number)
        x = load_block(program, source, form, number)
        position = (x - term) * multiplier + 0.5 if levels.minimum_bytes else x * multiplier + term
        block = BlockWriter(target + number * format.block_bytes, format.dtype)
        for name, bits in zip(fields, stored, strict=True):
            block.store(name, bits)
        direct.pack(block, to_bytes(program, position.truncated()).minimum(top))


def direct_encoder(format: BlockFormat, pack: Callable[[BlockWriter, Vec], None]) -> Encoder:
    direct = Direct(format, pack)
    return Encoder(
        lambda form, stream: encode_directly.variant(direct, form, False),
        cost=2,
        compile_fused=lambda form, stream: encode_directly.variant(direct, form, True),
    )
