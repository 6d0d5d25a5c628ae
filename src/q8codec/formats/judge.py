"""Whether each block of a type beside Q8_0 is a rounding of its values. See spec/roundings.md.

A value's position is where it lies among its group's levels: (value - offset) / scale.
"""

from enum import IntFlag
from typing import NamedTuple

from q8codec.formats.codebooks import codebook
from q8codec.formats.floats import FP16_LEAST, Float, load_floats, magnitude_bits
from q8codec.formats.format import BlockFormat
from q8codec.formats.reader import BlockReader
from q8codec.jit.kernel import kernel
from q8codec.jit.program import Address, Program, Variable
from q8codec.jit.vector import F32, I8, I32, Int64, Vec

_FLOAT32_SLACK, _FP16_SLACK = 2.0**-20, 2.0**-10  # relative, each a little over a rounding error
_FLAT_ERROR = 0.25  # of the block's largest magnitude
_FAR = 0.25  # of the levels' reach: a position that is this far off, or may be, says nothing
_MOST_FLAT_GROUPS = 2  # in a block that follows importances


class Flaw(IntFlag):
    """What can be wrong with a group. A block has the flaws of all its groups."""

    NOT_NEAREST = 1  # another level is nearer to one of its values
    OUT_OF_ORDER = 2  # a larger value decodes to a smaller one
    MISFIT = 4  # no weights would make a fit give this scale
    FLAT_GROUP = 8  # it decodes to about one number, far from its values
    FLAT_BLOCK = 16  # so do several of the block's groups, or its only one
    NOT_FINITE = 32  # a scale is not; the caller looks for this


class Grid(NamedTuple):
    """A type's levels, and the scale under which ggml chooses among them."""

    lowest: int
    highest: int
    largest_factor: int = 1
    is_uneven: bool = False  # only IQ4's sixteen levels exist
    before_fp16: bool = False  # it chooses before it rounds the scale to fp16
    # What sound blocks can have if they follow importances. Four types choose the levels first and
    # then fit another scale to them, and Q2_K can give up a group that matters little.
    excused: int = 0

    @property
    def reach(self) -> int:
        return max(-self.lowest, self.highest)


GRIDS = {
    "Q4_0": Grid(-8, 7, before_fp16=True, excused=Flaw.NOT_NEAREST),
    "Q4_1": Grid(0, 15, before_fp16=True, excused=Flaw.NOT_NEAREST),
    "Q5_0": Grid(-16, 15, before_fp16=True, excused=Flaw.NOT_NEAREST),
    "Q5_1": Grid(0, 31, before_fp16=True, excused=Flaw.NOT_NEAREST),
    "Q2_K": Grid(0, 3, 15, excused=Flaw.FLAT_GROUP),
    "Q3_K": Grid(-4, 3, 32),
    "Q4_K": Grid(0, 15, 63),
    "Q5_K": Grid(0, 31, 63),
    "Q6_K": Grid(-32, 31, 128),
    "IQ4_NL": Grid(-127, 113, is_uneven=True, before_fp16=True),
    "IQ4_XS": Grid(-127, 113, 32, is_uneven=True, before_fp16=True),
}


class _Group(NamedTuple):
    levels: Vec
    positions: Vec
    slack: Vec  # how far rounding errors may have moved each position


def _slack(grid: Grid, block: BlockReader, positions: Vec, scale: Vec, offset: Vec) -> Vec:
    if not grid.before_fp16:
        return (abs(positions) + 1) * _FLOAT32_SLACK
    of_scale = FP16_LEAST / abs(block.scale()) + _FP16_SLACK
    of_offset = (abs(offset) * _FP16_SLACK + FP16_LEAST) / abs(scale)
    return (abs(positions).at_most(grid.reach) + 1) * of_scale + of_offset


def _has_nearer_level(grid: Grid, group: _Group) -> Vec:
    levels, positions, slack = group
    if not grid.is_uneven:
        within = positions.at_least(grid.lowest).at_most(grid.highest)
        return (abs(within - levels) > slack + 0.5).any()
    least = distance = abs(positions - levels)
    for level in codebook("iq4_nl").ravel().tolist():
        least = abs(positions - float(level)).at_most(least)
    return (distance > least + slack + slack).any()


def _is_out_of_order(program: Program, group: _Group) -> Vec:
    levels, positions = program.spill(group.levels), program.spill(group.positions)
    # For each value, the least of its own position and of those at higher levels.
    least = program.variable(group.positions)
    with program.loop(group.levels.lanes) as other:
        is_higher = group.levels < levels.at(other)
        least.value = is_higher.where(least.value.at_most(positions.at(other)), least.value)
    return (least.value < group.positions).any()


def _is_misfit(grid: Grid, group: _Group) -> Vec:
    """ggml's searches put a group's extreme at the last level or the one before it. They then fit
    a scale, which is a weighted mean of value / level, so some values lie on each side of it.
    """
    levels, positions, slack = group
    reaches_the_end = (abs(levels) >= grid.reach - 1).any()
    beyond = (levels < 0).where(levels - positions, positions - levels)
    counts = levels.differs(0)
    on_each_side = (counts & (beyond >= -slack)).any() & (counts & (beyond <= slack)).any()
    if grid.lowest == 0:  # one heavy value at the offset can leave the scale to rounding errors
        any_far = (abs(beyond) > grid.reach * _FAR).any()
        on_each_side |= (abs(beyond) <= slack).any() & any_far.equals(0)
    return (reaches_the_end & on_each_side).equals(0)


def _note(flaws: Variable, flaw: Flaw, condition: Vec) -> None:
    flaws.value = condition.where(flaws.value | int(flaw), flaws.value)


@kernel
def judge_blocks(
    program: Program,
    values: Address,
    packed: Address,
    flaws: Address,
    blocks: Int64,
    *,
    format: BlockFormat,
    form: Float,
) -> None:
    """A byte of `Flaw`s for each block. The values must be finite."""
    grid = GRIDS[format.name]
    # Values under this may need a scale that is too small for fp16.
    underflow = grid.reach * grid.largest_factor * FP16_LEAST

    def judge(codes: Vec, scales: Vec, offsets: Vec | None) -> None:
        size = codes.lanes // scales.lanes
        all_levels, all_scales = program.spill(codes), program.table(scales)
        all_offsets = program.table(scales.like(0) if offsets is None else offsets)
        first = values + block_number * format.block_values * form.size

        def values_of(group: Vec) -> Vec:
            return load_floats(program, first + group * size * form.size, form, size)

        largest = program.variable(program.constant(I32, 0, size))
        with program.loop(scales.lanes) as number:
            largest.value = largest.value.maximum(magnitude_bits(values_of(number)))
        most_flat_error = largest.value.reduce("smax").view(F32) * _FLAT_ERROR + underflow
        flat_groups = program.variable(program.constant(I32, 0))
        with program.loop(scales.lanes) as number:
            x, levels = values_of(number), all_levels.at(number * size, size).to(F32)
            scale, offset = all_scales.at(number), all_offsets.at(number)
            is_varied = levels.differs(all_levels.at(number * size).to(F32)).any()
            # Under a tiny scale or a huge offset, rounding errors are as large as the levels.
            blur = _slack(grid, block, scale.like(grid.reach), scale, offset)
            is_varied &= scale.differs(0) & (blur < grid.reach * _FAR)
            with program.when(is_varied.equals(0)):
                is_lost = (abs(x - (levels * scale + offset)) > most_flat_error).any()
                flat_groups.value += is_lost.where(flat_groups.value.like(1), 0)
            with program.when(scale.differs(0), rarely=False):
                positions = (x - offset) / scale
                group = _Group(levels, positions, _slack(grid, block, positions, scale, offset))
                with program.when(_has_nearer_level(grid, group), rarely=False):
                    found.value |= int(Flaw.NOT_NEAREST)
                    _note(found, Flaw.OUT_OF_ORDER, _is_out_of_order(program, group))
                    if Flaw.NOT_NEAREST & grid.excused:
                        _note(found, Flaw.MISFIT, _is_misfit(grid, group))
        _note(found, Flaw.FLAT_GROUP, flat_groups.value > 0)
        _note(found, Flaw.FLAT_BLOCK, flat_groups.value > min(_MOST_FLAT_GROUPS, scales.lanes - 1))

    with program.loop(blocks) as block_number:
        found = program.variable(program.constant(I8, 0))
        start = packed + block_number * format.block_bytes
        block = BlockReader.of_levels(program, start, format.dtype, judge)
        format.decode(block)
        (flaws + block_number).store(found.value)
