"""One pass over values and their blocks: the errors, the bound, and the reference's bytes."""

import numpy as np

from q8codec.formats.compare import SUM_LANES, squares
from q8codec.formats.floats import (
    FP16_INFINITY,
    FP16_LEAST_NORMAL,
    FP16_MAGNITUDE,
    FP32_INFINITY,
    Float,
    float_bits,
    from_fp16,
    magnitude_bits,
)
from q8codec.formats.q8_0 import steps
from q8codec.formats.q8_0.layout import BLOCK_BYTES, MAX_CODE
from q8codec.jit.kernel import kernel
from q8codec.jit.program import Address, Group, Program, Stream
from q8codec.jit.vector import F32, F64, I32, I64, Int64, Vec

_LISTED, _NUMBER_BYTES = 64, 8
# What the kernel writes. Blocks are numbered from its first; -1 stands for none.
TOTALS = np.dtype(
    [
        ("signal", np.float64, (SUM_LANES,)),
        ("noise", np.float64, (SUM_LANES,)),
        ("max_error", np.float32),
        ("worst_block", np.int64),
        ("violations", np.int64),
        ("first_violation", np.int64),
        ("differing_blocks", np.int64),
        ("differences", np.int64, (_LISTED,)),  # as many of those blocks as there is room for
    ]
)


def _bound(scale: Vec) -> Vec:
    """How far a soundly encoded value can be from its original. spec/q8_0.md derives it."""
    power_of_two = (scale.view(I32) & FP32_INFINITY).maximum(float_bits(FP16_LEAST_NORMAL))
    spacing = power_of_two.view(F32) * 2.0**-10
    return scale * 0.5 + spacing * 63.75 + scale * 2.0**-15


def _allowed_error(program: Program, stored_bits: Vec, largest: Vec) -> Vec:
    """The bound of the stored scale, unless that is coarser than the source block justifies."""
    stored = abs(from_fp16(program, stored_bits))
    coarsest = from_fp16(program, steps.least_scale(program, largest)) * 2
    # A stored NaN or infinity gives way to `coarsest`, and its errors are above every bound.
    return _bound((stored < coarsest).where(stored, coarsest))


@kernel
def check_blocks(
    program: Program,
    values: Address,
    packed: Address,
    totals: Address,
    blocks: Int64,
    *,
    form: Float,
) -> None:
    """Fills one record of TOTALS. Stops at or before a value that `encode` refuses."""

    def prepare(group: Group) -> tuple[Vec, ...]:
        largest = steps.largest_magnitudes(program, group, form)
        stored = steps.load_group_scales(program, group.addresses[1])
        limits = _allowed_error(program, stored, largest)
        scale, inverse = steps.reference_scales(program, largest)
        step = scale.differs(0).where(largest / MAX_CODE, 0)
        return scale, inverse, step, limits.view(I32)

    signal, noise = (program.variable(program.constant(F64, 0, SUM_LANES)) for _ in range(2))
    max_error = program.variable(program.constant(I32, 0))
    counters = [program.variable(program.constant(I64, start)) for start in (0, 0, -1, 0)]
    worst_block, violations, first_violation, differing = counters

    *offsets, list_offset = (field[1] for field in (TOTALS.fields or {}).values())

    streams = steps.block_streams(values, packed, form, written=False)
    with program.groups(blocks, steps.GROUP, *streams, prepare=prepare) as (group, tables):
        values, packed = group.addresses
        with program.loop(steps.GROUP) as block:
            number = group.first + block
            scale, inverse, step, limit = (table.at(block) for table in tables)
            steps.prefetch_block(values, form, block)
            steps.prefetch_packed(packed, block)
            x = steps.load_block(program, values, form, block)
            stored, codes = steps.load_scale_bits(packed, block), steps.load_codes(packed, block)
            scaled = x * inverse
            other_codes = codes.to(I32).differs(steps.rounded(scaled)).any()
            with program.when(other_codes | stored.differs(scale)):
                slot = differing.value.minimum(_LISTED - 1)
                (totals + list_offset + slot * _NUMBER_BYTES).store(number)
                differing.value += 1

            error = x - steps.decoded(program, stored, codes)
            # Counted in steps, the values are safe to square in float32, which is faster.
            signal.value += squares(scaled, F32).to(F64) * (step.to(F64) * step.to(F64))
            with program.when(scale.equals(0)):  # too small a block to have a step
                signal.value += squares(x, F64)
            noise.value += squares(error, F64)
            size = magnitude_bits(error)
            with program.when((size > limit.minimum(max_error.value)).any()):
                with program.when((size > limit).any()):
                    beyond = (size > limit).zero_extend(I32).reduce("add").to(I64)
                    violations.value += beyond
                    is_first = first_violation.value < 0
                    first_violation.value = is_first.where(number, first_violation.value)
                with program.when((size > max_error.value).any()):
                    max_error.value, worst_block.value = size.reduce("smax"), number

    for offset, total in zip(offsets, [signal, noise, max_error, *counters], strict=True):
        (totals + offset).store(total.value)


@kernel
def bound_blocks(program: Program, packed: Address, bounds: Address, blocks: Int64) -> None:
    """A float32 for each block. Stops at or before a scale that is not finite."""
    streams = Stream(packed, BLOCK_BYTES), Stream(bounds, 4, written=True)
    with program.groups(blocks, steps.GROUP, *streams) as (group, _):
        packed, bounds = group.addresses
        stored = steps.load_group_scales(program, packed)
        with program.when((stored & FP16_MAGNITUDE >= FP16_INFINITY).any()):
            program.refuse(group.first)
        bounds.store(_bound(abs(from_fp16(program, stored))))
