"""Values to blocks with less error: search scales, and round against the one stored.

Without weights, the candidates are spread just above the least scale. With weights, a scale that
happens to suit the heavy columns is worth a much wider search, so a cheap survey in 16-bit integers
first finds where to put the candidates. spec/q8_0.md states both, and why their guarantees hold.
"""

import functools

from q8codec.formats.floats import FP16_INFINITY, Float, from_fp16, to_fp16
from q8codec.formats.q8_0 import steps
from q8codec.formats.q8_0.layout import BLOCK_VALUES
from q8codec.jit.kernel import kernel
from q8codec.jit.program import Address, Group, Program, Table
from q8codec.jit.vector import F32, I16, I32, Int64, Vec, constants, lane_numbers

CANDIDATES = 32
STRIDE = 3  # neighbouring fp16 scales give much the same errors, so the search skips some
HEAD_START = 1 - 2.0**-10  # for the reference's scale; more than the costs' rounding errors

# The survey tries the scales `least * 256 / n`, which reach 1.33 times the least.
SURVEY_UNIT = 256
SURVEY_DIVISORS = range(SURVEY_UNIT, 192, -1)
WEIGHTED_CANDIDATES = 8  # the reference's scale, and seven around the survey's choice
WEIGHT_TOTAL = 0x7FFF  # the most that a block's int16 weights add up to, so no cost overflows

_WEIGHT_BYTES = BLOCK_VALUES * 2
_SURVEY_LANES = 32
_UNROLL = 4


def _survey(program: Program, x: Vec, weights: Table, least: Vec) -> Vec:
    """The bits of a scale near which the weighted error is lowest.

    In steps of the scale `least * 256 / n`, a value is `(256 * x / least) * n / 65536`. A 16-bit
    product wraps at 65536, so what is left of it is the distance to the nearest code.
    """
    least_scale = from_fp16(program, least)
    positions = program.table((x * (SURVEY_UNIT / least_scale)).nearest_integer().to(I16))
    parts = [
        SURVEY_DIVISORS[start : start + _SURVEY_LANES]
        for start in range(0, len(SURVEY_DIVISORS), _SURVEY_LANES)
    ]
    divisors = [constants(program.builder, I16, part) for part in parts]
    totals = [program.variable(part.like(0)) for part in divisors]
    with program.loop(BLOCK_VALUES, _UNROLL) as start:
        for column in (start + i for i in range(_UNROLL)):
            position = divisors[0].like(positions.at(column))
            error = position * divisors[0]
            for total in totals:
                total.value += error.high_product(error).high_product(weights.at(column))
                error -= position * _SURVEY_LANES

    # The errors were in steps, and a step is longer under a smaller divisor.
    ranked = []
    for total, part, divisor in zip(totals, parts, divisors, strict=True):
        cost = total.value.to(I32) * constants(program.builder, I32, (2**32 // n**2 for n in part))
        ranked.append(cost & -SURVEY_UNIT | (SURVEY_UNIT - divisor).to(I32))
    best = SURVEY_UNIT - (functools.reduce(Vec.minimum, ranked).reduce("smin") & SURVEY_UNIT - 1)
    return to_fp16(program, least_scale * SURVEY_UNIT / best.to(F32))


def _spread_candidates(program: Program, least: Vec) -> Vec:
    lane = lane_numbers(program.builder, CANDIDATES).to(I16)
    return (lane - 1) * STRIDE + least


def _nearby_candidates(program: Program, least: Vec, centre: Vec) -> Vec:
    """Kept within twice the least scale, which a few steps can pass when scales are subnormal."""
    lane = lane_numbers(program.builder, WEIGHTED_CANDIDATES).to(I16)
    twice_least = to_fp16(program, from_fp16(program, least) * 2)
    return (lane - WEIGHTED_CANDIDATES // 2 + centre).maximum(least).minimum(twice_least)


def _best_scale(program: Program, x: Vec, weights: Vec | None, reference: Vec, others: Vec) -> Vec:
    """Each lane tries one scale on the whole block. Lane 0 has the reference's."""
    values = program.table(x)
    factors = None if weights is None else program.table(weights.to(F32))
    lane = lane_numbers(program.builder, others.lanes)
    candidates = (lane > 0).where(others.minimum(FP16_INFINITY - 1), reference)
    scale = from_fp16(program, candidates)
    inverse = 1 / scale
    cost = program.variable(scale.like(0))
    with program.loop(BLOCK_VALUES, _UNROLL) as start:
        for column in (start + i for i in range(_UNROLL)):
            value = scale.like(values.at(column))
            code = (value * inverse).nearest_integer().to(F32)
            error = (-code).exact_product_plus(scale, value)
            cost.value += error * error if factors is None else error * error * factors.at(column)
    ranked = (lane > 0).where(cost.value, cost.value * HEAD_START)
    # With the lane's number in a cost's last bits, one minimum finds both.
    winner = (ranked.view(I32) & -CANDIDATES | lane).reduce("smin") & CANDIDATES - 1
    return program.table(candidates).at(winner)


@kernel
def encode_refined(
    program: Program,
    values: Address,
    packed: Address,
    blocks: Int64,
    row_weights: Address,
    row_blocks: Int64,
    first_block: Int64,
    *,
    form: Float,
    stream: bool,
    weighted: bool,
) -> None:
    """Stops at or before a value that it refuses.

    If `weighted`, `row_weights` has an int16 for each column of a row of `row_blocks` blocks, and
    the values start `first_block` blocks after the start of a row. Otherwise the three are unused.
    """

    def prepare(group: Group) -> tuple[Vec, Vec, Vec]:
        largest = steps.largest_magnitudes(program, group, form)
        least = steps.least_scale(program, largest)
        return largest, least, steps.reference_scales(program, largest)[0].maximum(least)

    def weights_of(block: Vec) -> Address:
        return row_weights + (first_block + block) % row_blocks * _WEIGHT_BYTES

    streams = steps.block_streams(values, packed, form, written=True, past_cache=stream)
    with program.groups(blocks, steps.GROUP, *streams, prepare=prepare) as (group, tables):
        values, packed = group.addresses
        largest, least, reference = tables
        if weighted:
            # A loop of its own, so that the CPU can overlap the blocks' long chains of steps.
            centres = program.table(program.constant(I16, 0, steps.GROUP))
            with program.loop(steps.GROUP) as block:
                x = steps.load_block(program, values, form, block)
                table = Table(weights_of(group.first + block), I16)
                centres.put(block, _survey(program, x, table, least.at(block)))
        with program.loop(steps.GROUP) as block:
            steps.prefetch_block(values, form, block)
            x = steps.load_block(program, values, form, block)
            if weighted:
                weights = weights_of(group.first + block).load(I16, BLOCK_VALUES)
                others = _nearby_candidates(program, least.at(block), centres.at(block))
            else:
                weights, others = None, _spread_candidates(program, least.at(block))
            best = _best_scale(program, x, weights, reference.at(block), others)
            codes = steps.round_to_codes(program, x / from_fp16(program, best))
            steps.store_block(packed, block, (largest.at(block) > 0).where(best, 0), codes)
