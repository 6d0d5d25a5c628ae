"""Values to blocks with less error: search scales, and round against the one stored.

spec/q8_0.md states the search and why its guarantees hold.
"""

from q8codec.formats.floats import (
    FP16_INFINITY,
    Float,
    from_fp16,
)
from q8codec.formats.q8_0 import steps
from q8codec.formats.q8_0.layout import BLOCK_VALUES
from q8codec.jit.kernel import kernel
from q8codec.jit.program import Address, Group, Program, Table
from q8codec.jit.vector import F32, I16, I32, Int64, Vec, lane_numbers

CANDIDATES = 32
STRIDE = 3  # neighbouring fp16 scales give much the same errors, so the search skips some
HEAD_START = 1 - 2.0**-10  # for the reference's scale; more than the costs' rounding errors
_UNROLL = 4


def _best_scale(program: Program, values: Table, least: Vec, reference: Vec) -> Vec:
    """Each lane tries one scale on the whole block. Lane 0 has the reference's."""
    lane = lane_numbers(program.builder, CANDIDATES)
    others = ((lane.to(I16) - 1) * STRIDE + least).minimum(FP16_INFINITY - 1)
    candidates = (lane > 0).where(others, reference.maximum(least))
    scale = from_fp16(program, candidates)
    inverse = 1 / scale
    cost = program.variable(scale.like(0))
    with program.loop(BLOCK_VALUES, _UNROLL) as start:
        for i in range(_UNROLL):
            x = scale.like(values.at(start + i))
            error = (-(x * inverse).nearest_integer().to(F32)).exact_product_plus(scale, x)
            cost.value += error * error
    weighted = (lane > 0).where(cost.value, cost.value * HEAD_START)
    # With the lane's number in a cost's last bits, one minimum finds both.
    winner = (weighted.view(I32) & -CANDIDATES | lane).reduce("smin") & CANDIDATES - 1
    return program.table(candidates).at(winner)


@kernel
def encode_refined(
    program: Program, values: Address, packed: Address, blocks: Int64, *, form: Float, stream: bool
) -> None:
    """Stops at or before a value that it refuses."""

    def prepare(group: Group) -> tuple[Vec, Vec, Vec]:
        largest = steps.largest_magnitudes(program, group, form)
        return (
            largest,
            steps.least_scale(program, largest),
            steps.reference_scales(program, largest)[0],
        )

    streams = steps.block_streams(values, packed, form, written=True, past_cache=stream)
    with program.groups(blocks, steps.GROUP, *streams, prepare=prepare) as (group, tables):
        values, packed = group.addresses
        with program.loop(steps.GROUP) as block:
            largest, least, reference = (table.at(block) for table in tables)
            steps.prefetch_block(values, form, block)
            x = steps.load_block(program, values, form, block)
            best = _best_scale(program, program.table(x), least, reference)
            codes = steps.round_to_codes(x / from_fp16(program, best))
            steps.store_block(packed, block, (largest > 0).where(best, 0), codes)
