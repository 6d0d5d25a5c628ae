"""Values to blocks with less error: search scales, and round against the one stored.

Without weights, the candidates are spread just above the least scale. With weights, a scale that
happens to suit the heavy columns is worth a much wider search, so a cheap survey in 16-bit integers
first finds where to put the candidates. spec/q8_0.md states both, and why their guarantees hold.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from q8codec.formats.floats import FP16_INFINITY, Float, from_fp16, to_fp16
from q8codec.formats.q8_0 import steps
from q8codec.formats.q8_0.layout import BLOCK_VALUES
from q8codec.jit.kernel import kernel
from q8codec.jit.program import Address, Group, Program, Table
from q8codec.jit.vector import F32, I16, I32, I64, Int64, Kind, Vec, constants, lane_numbers

CANDIDATES = 32
STRIDE = 3  # neighbouring fp16 scales give much the same errors, so the search skips some
HEAD_START = 1 - 2.0**-10  # for the reference's scale; more than the costs' rounding errors

# The survey tries the scales `least * 256 / n`, which reach 1.33 times the least.
SURVEY_UNIT = 256
SURVEY_DIVISORS = range(SURVEY_UNIT, 192, -1)
WEIGHTED_CANDIDATES = 8  # the reference's scale, and seven around the survey's choice
WEIGHT_TOTAL = 0x7FFF  # the most that a block's int16 weights add up to, so no cost overflows
# Each column of a block gets this much whatever its importance, 3% of the total between them.
# A column that the calibration never excited may still matter to other input.
LEAST_WEIGHT = 32

_RESOLUTION = 1 << 24
_WEIGHT_BYTES = BLOCK_VALUES * 2
_SURVEY_LANES = 32
_UNROLL = 4

_OfBlock: TypeAlias = Callable[[Vec], Vec]  # given the number of a block within its group


def block_weights(importance: NDArray[Any]) -> NDArray[Any]:
    """One row of importances as int16 of shape (blocks, 32), by the rule in spec/q8_0.md.

    Sums are of integers, so that the order in which a CPU adds them cannot change a byte.
    """
    blocks = importance.astype(np.float64).reshape(-1, BLOCK_VALUES)
    largest = blocks.max(axis=1, keepdims=True)
    relative = np.divide(blocks, largest, out=np.ones_like(blocks), where=largest > 0)
    shares = (relative * _RESOLUTION).astype(np.int64)
    to_share = WEIGHT_TOTAL - BLOCK_VALUES * LEAST_WEIGHT
    weights = shares * to_share // shares.sum(axis=1, keepdims=True) + LEAST_WEIGHT
    return np.asarray(weights, np.int16)


class _Weights(NamedTuple):
    row: Address
    places: Table  # of a group's blocks within their rows

    def of(self, block: Vec) -> Table:
        return Table(self.row + self.places.at(block) * _WEIGHT_BYTES, I16)


def _for_each_block(program: Program, kind: Kind, work: _OfBlock) -> Table:
    """One stage of the search. With a loop for each, the CPU can overlap neighbouring blocks."""
    results = program.table(program.constant(kind, 0, steps.GROUP))
    with program.loop(steps.GROUP) as block:
        results.put(block, work(block))
    return results


def _survey(program: Program, scaled: Vec, weights: Table) -> Vec:
    """The divisor n whose scale has the least weighted error. `scaled` is `256 * x / least`.

    In steps of the scale `least * 256 / n`, a value is `scaled * n / 65536`. A 16-bit product wraps
    at 65536, so what is left of it is the distance to the nearest code.
    """
    positions = program.table(scaled.nearest_integer().to(I16))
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
    return SURVEY_UNIT - (functools.reduce(Vec.minimum, ranked).reduce("smin") & SURVEY_UNIT - 1)


def _spread_candidates(program: Program, least: Table) -> _OfBlock:
    lane = lane_numbers(program.builder, CANDIDATES).to(I16)
    return lambda block: (lane - 1) * STRIDE + least.at(block)


def _nearby_candidates(
    program: Program, values_of: _OfBlock, weights: _Weights, least: Table
) -> _OfBlock:
    """Survey a group's blocks, and give the candidates around each block's choice."""
    least_scales = from_fp16(program, least.at(0, steps.GROUP))
    units = program.table(SURVEY_UNIT / least_scales)

    def survey(block: Vec) -> Vec:
        return _survey(program, values_of(block) * units.at(block), weights.of(block))

    divisors = _for_each_block(program, I32, survey).at(0, steps.GROUP).to(F32)
    centres = program.table(to_fp16(program, least_scales * SURVEY_UNIT / divisors))
    # Subnormal scales are so far apart that three steps could pass the bound of `check`.
    most = program.table(to_fp16(program, least_scales * 2))
    lane = lane_numbers(program.builder, WEIGHTED_CANDIDATES).to(I16)

    def candidates(block: Vec) -> Vec:
        nearby = lane - WEIGHTED_CANDIDATES // 2 + centres.at(block)
        return nearby.maximum(least.at(block)).minimum(most.at(block))

    return candidates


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

    streams = steps.block_streams(values, packed, form, written=True, past_cache=stream)
    with program.groups(blocks, steps.GROUP, *streams, prepare=prepare) as (group, tables):
        values, packed = group.addresses
        largest, least, reference = tables

        def values_of(block: Vec) -> Vec:
            return steps.load_block(program, values, form, block)

        if weighted:
            first = first_block + group.first
            places = _for_each_block(program, I64, lambda block: (first + block) % row_blocks)
            weights = _Weights(row_weights, places)
            others = _nearby_candidates(program, values_of, weights, least)
        else:
            weights, others = None, _spread_candidates(program, least)

        def search(block: Vec) -> Vec:
            steps.prefetch_block(values, form, block)
            factors = weights.of(block).at(0, BLOCK_VALUES) if weights else None
            return _best_scale(
                program, values_of(block), factors, reference.at(block), others(block)
            )

        best = _for_each_block(program, I16, search)
        with program.loop(steps.GROUP) as block:
            scale = best.at(block)
            codes = steps.round_to_codes(program, values_of(block) / from_fp16(program, scale))
            steps.store_block(packed, block, (largest.at(block) > 0).where(scale, 0), codes)
