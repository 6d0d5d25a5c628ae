"""Kernels for merging an adapter. They round in a fixed order, the same on every CPU."""

from q8codec.formats.floats import FLOAT32, Float, load_floats
from q8codec.jit.kernel import kernel
from q8codec.jit.program import Address, Program, Stream
from q8codec.jit.vector import F32, F64, Int64

PANEL = 16  # columns whose sums are made together
_ROWS = 4  # with a panel, eight of AVX2's sixteen registers
_BAND = 32 * PANEL  # columns of the right factor that stay in the cache while the rows pass


@kernel
def add_product(
    program: Program,
    base: Address,
    left: Address,
    panels: Address,
    scale: Address,
    out: Address,
    rows: Int64,
    columns: Int64,
    rank: Int64,
    *,
    form: Float,
) -> None:
    """out = base + (left @ right) * scale, with each sum taken in order and nothing fused.

    `panels` is the right factor as (columns / PANEL, rank, PANEL). `out` must not overlap `base`.
    """
    size = FLOAT32.size
    with program.loop(columns, _BAND) as band, program.loop(rows, _ROWS) as top:
        # Past the end, the last row is made again.
        numbers = [(top + i).minimum(rows - 1) for i in range(_ROWS)]
        factors = [left + row * rank * size for row in numbers]
        with program.loop((columns - band).minimum(_BAND), PANEL) as within:
            column = band + within
            panel = panels + column * rank * size
            sums = [program.variable(program.constant(F32, 0, PANEL)) for _ in numbers]
            with program.loop(rank * size, size) as term:
                right = (panel + term * PANEL).load(F32, PANEL)
                for total, factor in zip(sums, factors, strict=True):
                    total.value += right * (factor + term).load(F32)
            for total, row in zip(sums, numbers, strict=True):
                position = row * columns + column
                old = load_floats(program, base + position * form.size, form, PANEL)
                program.store_in_order(out + position * size, old + total.value * scale.load(F32))


@kernel
def sum_squares(
    program: Program, values: Address, out: Address, rows: Int64, columns: Int64
) -> None:
    """The sum of the squares of each row of float32 values, as float64."""
    with program.loop(rows) as row:
        sums = program.variable(program.constant(F64, 0, PANEL))
        stream = Stream(values + row * columns * FLOAT32.size, FLOAT32.size)
        with program.groups(columns, PANEL, stream) as (group, _):
            wide = group.addresses[0].load(F32, PANEL).to(F64)
            sums.value += wide * wide
        total = sums.value
        while total.lanes > 1:
            low, high = total.halves()
            total = low + high
        (out + row * 8).store(total)
