"""One float format to another, rounding to nearest."""

from q8codec.formats.floats import (
    FP32_INFINITY,
    Float,
    keeping_nan,
    load_floats,
    magnitude_bits,
    narrow,
)
from q8codec.jit.kernel import kernel
from q8codec.jit.program import Address, Program, Stream
from q8codec.jit.vector import Int64

_LANES = 32


@kernel
def recast_floats(
    program: Program, source: Address, target: Address, count: Int64, *, old: Float, new: Float
) -> None:
    """Stops at or before a finite value too large for `new`."""
    streams = Stream(source, old.size), Stream(target, new.size, written=True)
    with program.groups(count, _LANES, *streams) as (group, _):
        old_values, new_values = group.addresses
        x = load_floats(program, old_values, old, _LANES)
        size = magnitude_bits(x)
        with program.when(((size >= new.overflow) & (size < FP32_INFINITY)).any()):
            program.refuse(group.first)
        new_values.store(narrow(program, keeping_nan(x), new))
