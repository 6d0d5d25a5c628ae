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
from q8codec.jit.program import Program, Stream

_LANES = 32


@kernel(arrays=2)
def recast_floats(program: Program, old: Float, new: Float) -> None:
    """(old values, new values, values). Stops at or before a finite value too large for `new`."""
    streams = Stream(program.arrays[0], old.size), Stream(program.arrays[1], new.size, written=True)
    with program.groups(_LANES, *streams) as (group, _):
        source, target = group.addresses
        x = load_floats(program, source, old, _LANES)
        size = magnitude_bits(x)
        with program.when(((size >= new.overflow) & (size < FP32_INFINITY)).any()):
            program.refuse(group.first)
        target.store(narrow(program, keeping_nan(x), new))
