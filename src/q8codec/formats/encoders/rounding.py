"""How ggml rounds, and finds a group's extremes."""

from q8codec.formats.floats import FP32_INFINITY, float_bits, magnitude_bits
from q8codec.jit.program import Program
from q8codec.jit.strands import Strands
from q8codec.jit.vector import F32, I32, Vec

NEGLIGIBLE = 1e-15  # a group whose magnitudes are all under this counts as zeros
ROUNDING_REACH = 2.0**22 - 1
_ROUNDER = 1.5 * 2.0**23  # a float32 of this size has no fraction, so adding it rounds


def nearest(x: Vec) -> Vec:
    """The nearest int32, ties to even. Past ROUNDING_REACH it wraps, exactly as ggml's does."""
    return ((x + _ROUNDER).view(I32) & 0x7FFFFF) - 0x400000


def nearest_between(x: Vec, low: int, high: int) -> Vec:
    return nearest(x).maximum(low).minimum(high)


def nearest_odd(x: Vec, top: int) -> Vec:
    """The k from 0 to `top` whose 2 * k + 1 is nearest."""
    return nearest_between((x - 1) * 0.5, 0, top)


def quick_level(program: Program, x: Vec, low: int, high: int) -> Vec:
    """`nearest_between` as a float, in half the instructions, for x within ROUNDING_REACH.

    `low` may not be positive.
    """
    if program.fuses:  # then the sum that rounds must come straight after the product, as ggml's
        return nearest_between(x, low, high).to(F32)
    # The bits of floats order as their magnitudes do, and more of a CPU's units compare integers.
    bits = x.view(I32).minimum(float_bits(high))
    x = (bits.unsigned_minimum(float_bits(low)) if low < 0 else bits.maximum(0)).view(F32)
    return x.whole() if program.target.rounds_floats else x + _ROUNDER - _ROUNDER


def is_finite(x: Vec) -> Vec:
    return magnitude_bits(x) < FP32_INFINITY


def zero_unless_finite(x: Vec) -> Vec:
    return is_finite(x).where(x, 0)


def zero_where(condition: Vec, x: Vec) -> Vec:
    return condition.where(x.like(0), x)


def inverse(x: Vec) -> Vec:
    """1 / x, or 0 for 0."""
    return zero_where(x.equals(0), 1 / x)


def largest_magnitude(x: Strands) -> Vec:
    """NaN if there is one among the items."""
    largest = x.program.variable(x.program.constant(I32, 0, x.lanes))
    with x.loop() as i:
        largest.value = largest.value.maximum(magnitude_bits(x[i]))
    return largest.value.view(F32)


def peak(x: Strands) -> Vec:
    """The first item of the greatest magnitude, with its sign."""
    least, greatest = least_and_greatest(x)
    magnitude = greatest.at_least(-least)
    found = x.program.variable((greatest > -least).where(greatest, least))
    with x.program.when(greatest.equals(-least).any()), x.loop() as before:
        item = x[x.length - 1 - before]
        found.value = abs(item).equals(magnitude).where(item, found.value)
    return found.value + 0  # never -0


def least_and_greatest(x: Strands) -> tuple[Vec, Vec]:
    least, greatest = x.program.variable(x[0]), x.program.variable(x[0])
    with x.loop() as i:
        least.value = x[i].at_most(least.value)
        greatest.value = x[i].at_least(greatest.value)
    return least.value, greatest.value
