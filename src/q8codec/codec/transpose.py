"""Copies a column-major matrix into rows a square at a time; NumPy goes value by value."""

from q8codec.formats.floats import INTEGER_OF_SIZE
from q8codec.jit.kernel import kernel
from q8codec.jit.program import Program
from q8codec.jit.vector import I64, transposed

SQUARE = 16
_COLUMNS_AHEAD = 2 * SQUARE


@kernel(arrays=3)
def transpose_matrix(program: Program, size: int) -> None:
    """(source, target, [columns, source's column stride, target's row stride], rows).

    Items are `size` bytes, and both sides are at least SQUARE.
    """
    source, target, geometry = program.arrays
    columns, column_stride, row_stride = ((geometry + 8 * i).load(I64) for i in range(3))
    with program.loop(columns, SQUARE) as left, program.loop(program.count, SQUARE) as top:
        # The last square on each side moves back to overlap its neighbour.
        column, row = left.minimum(columns - SQUARE), top.minimum(program.count - SQUARE)
        starts = [source + (column + i) * column_stride + row * size for i in range(SQUARE)]
        for start in starts:
            (start + column_stride * _COLUMNS_AHEAD).prefetch(SQUARE * size)
        square = transposed([start.load(INTEGER_OF_SIZE[size], SQUARE) for start in starts])
        for i, vector in enumerate(square):
            (target + (row + i) * row_stride + column * size).store(vector)
