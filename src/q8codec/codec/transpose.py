"""Copies a column-major matrix into rows a square at a time; NumPy goes value by value."""

from q8codec.formats.floats import INTEGER_OF_SIZE
from q8codec.jit.kernel import kernel
from q8codec.jit.program import Address, Program
from q8codec.jit.shuffles import transposed
from q8codec.jit.vector import Int64

SQUARE = 16
_COLUMNS_AHEAD = 2 * SQUARE


@kernel
def transpose_matrix(
    program: Program,
    source: Address,
    target: Address,
    rows: Int64,
    columns: Int64,
    column_stride: Int64,
    row_stride: Int64,
    *,
    size: int,
) -> None:
    """`column_stride` is the source's and `row_stride` the target's, both in bytes.

    Items are `size` bytes, and both sides are at least SQUARE.
    """
    with program.loop(columns, SQUARE) as left, program.loop(rows, SQUARE) as top:
        # The last square on each side moves back to overlap its neighbour.
        column, row = left.minimum(columns - SQUARE), top.minimum(rows - SQUARE)
        starts = [source + (column + i) * column_stride + row * size for i in range(SQUARE)]
        for start in starts:
            (start + column_stride * _COLUMNS_AHEAD).prefetch(SQUARE * size)
        square = transposed([start.load(INTEGER_OF_SIZE[size], SQUARE) for start in starts])
        for i, vector in enumerate(square):
            (target + (row + i) * row_stride + column * size).store(vector)
