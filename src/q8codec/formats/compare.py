"""The error of floats, or of packed blocks, against a run of floats, summed over each block."""

import math
from functools import reduce

from q8codec.formats.floats import FLOAT32, Float, load_floats, magnitude_bits
from q8codec.formats.format import BlockFormat
from q8codec.formats.reader import BlockReader
from q8codec.jit.kernel import kernel
from q8codec.jit.program import Address, Program, Stream
from q8codec.jit.vector import F32, F64, I32, Int64, Kind, Vec

LANES = 32
SUM_LANES = 8
GROUP = 1024  # values taken together: few enough to add in float32
_SUM_BYTES = 8


def squares(x: Vec, kind: Kind) -> Vec:
    """The squares of LANES values, added into SUM_LANES lanes of F32 or F64.

    In F64 the square of a float32 is exact, and can neither overflow nor underflow.
    """
    parts = [quarter for half in x.halves() for quarter in half.halves()]
    if kind != x.kind:
        parts = [part.to(kind) for part in parts]
    total = parts[0] * parts[0]
    for part in parts[1:]:
        total = part.exact_product_plus(part, total) if kind == F64 else total + part * part
    return total


def _fold(x: Vec) -> Vec:
    return Vec.__add__(*x.halves())


def _plus_square(total: Vec, x: Vec) -> Vec:
    return x.product_plus(x, total)


def _both_sums(a: Vec, b: Vec) -> Vec:
    """Two lanes: the sum of a's lanes, and of b's."""
    a, b = _fold(a), _fold(b)
    return _fold(a.shuffle([0, 4, 2, 6], b) + a.shuffle([1, 5, 3, 7], b))


@kernel
def sum_errors(
    program: Program,
    source: Address,
    stored: Address,
    sums: Address,
    max_error: Address,
    count: Int64,
    *,
    source_form: Float,
    stored_form: Float,
    wide: bool,
) -> None:
    """Two float64 sums for each group: the squares of the source, and those of the errors.

    `max_error` gets one float32. Unless `wide`, a group is summed in float32, which is faster.
    """
    kind = F64 if wide else F32
    nothing = program.constant(kind, 0, SUM_LANES)
    signal, noise = program.variable(nothing), program.variable(nothing)
    largest = program.variable(program.constant(I32, 0, SUM_LANES))
    filled = program.variable(count.like(0))  # bytes of `sums`

    streams = Stream(source, source_form.size), Stream(stored, stored_form.size)
    with program.groups(count, GROUP, *streams) as (group, _):
        signal.value = noise.value = nothing
        with program.loop(GROUP, LANES) as offset:
            x, y = (
                load_floats(program, run + offset * form.size, form, LANES)
                for run, form in zip(group.addresses, (source_form, stored_form), strict=True)
            )
            error = x - y
            signal.value += squares(x, kind)
            noise.value += squares(error, kind)
            half = Vec.maximum(*magnitude_bits(error).halves())
            largest.value = largest.value.maximum(Vec.maximum(*half.halves()))
        both = _both_sums(signal.value, noise.value)
        (sums + filled.value).store(both if wide else both.to(F64))
        filled.value += 2 * _SUM_BYTES
    max_error.store(largest.value.reduce("smax"))


@kernel
def sum_block_errors(
    program: Program,
    source: Address,
    packed: Address,
    figures: Address,
    decoded_squares: Address,
    blocks: Int64,
    *,
    format: BlockFormat,
    form: Float,
    with_squares: bool,
) -> None:
    """Three rows of float32 with an item for each block: its signal, noise and largest error.

    Here a block is what the decoder takes at once, and its values never leave the registers. One
    that does not decode has a noise that is not finite. `decoded_squares` gets one sum,
    which is 0 unless `with_squares`.
    """
    values, size = (n * format.blocks_at_once for n in (format.block_values, format.block_bytes))
    nothing = program.constant(F32, 0, SUM_LANES)
    stored = program.variable(nothing)
    with program.loop(blocks) as block:
        signal, noise = program.variable(nothing), program.variable(nothing)
        largest = program.variable(nothing.view(I32))

        def put(first: Vec | int, decoded: Vec) -> None:
            start = source + (block * values + first) * form.size
            x = load_floats(program, start, form, decoded.lanes)
            error, parts = x - decoded, decoded.lanes // SUM_LANES
            for total, terms in [(signal, x), (noise, error), *[(stored, decoded)] * with_squares]:
                total.value = reduce(_plus_square, terms.parts(parts), total.value)
            largest.value = reduce(Vec.maximum, magnitude_bits(error).parts(parts), largest.value)

        def spoil_if(is_nan: Vec) -> None:
            with program.when(is_nan):
                noise.value = nothing + math.inf

        start = packed + block * size
        format.decode(BlockReader(program, start, format.dtype, put, spoil_if, None))
        both = program.table(_both_sums(signal.value, noise.value))
        for row, figure in enumerate([both.at(0), both.at(1), largest.value.reduce("smax")]):
            (figures + (blocks * row + block) * FLOAT32.size).store(figure)
    decoded_squares.store(program.table(_both_sums(stored.value, nothing)).at(0))


@kernel
def list_scales(
    program: Program, packed: Address, scales: Address, blocks: Int64, *, format: BlockFormat
) -> None:
    """Each block's largest scale, as a float32 magnitude. It is 0 in a type of 8-bit scales."""
    with program.loop(blocks) as block:
        largest = program.variable(program.constant(I32, 0))

        class ScaleReader(BlockReader):
            def fp16_scale(self, bits: Vec) -> Vec:
                return self.float32_scale(super().fp16_scale(bits))

            def float32_scale(self, scale: Vec) -> Vec:
                largest.value = largest.value.maximum(magnitude_bits(scale))
                return scale

        start = packed + block * (format.block_bytes * format.blocks_at_once)
        format.decode(
            ScaleReader(program, start, format.dtype, lambda *_: None, lambda _: None, None)
        )
        (scales + block * FLOAT32.size).store(largest.value)
