"""Adds the product of two thin matrices to a third, with the same bits on every CPU.

NumPy's `@` would not do: BLAS chooses the order of its sums by the CPU and the number of threads.
"""

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.comparing import FloatRun
from q8codec.codec.low_rank_kernels import PANEL, add_product, sum_squares
from q8codec.codec.runs import require_buffers
from q8codec.formats.floats import FLOAT32


def _padded(matrix: Array) -> Array:
    return np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % PANEL)])


def as_panels(right: Array) -> Array:
    """A right factor, in the order in which `add_low_rank` reads it."""
    panels = _padded(right).reshape(len(right), -1, PANEL).swapaxes(0, 1)
    return np.ascontiguousarray(panels, np.float32)


def add_low_rank(base: FloatRun, left: Array, panels: Array, scale: float, out: Array) -> None:
    """Fill the float32 matrix `out` with base + (left @ right) * scale."""
    (rows, columns), (run, form) = out.shape, base
    left, rank = np.ascontiguousarray(left, np.float32), left.shape[1]
    if columns % PANEL:
        wide = np.empty((rows, len(panels) * PANEL), np.float32)
        add_low_rank(FloatRun(_padded(run.reshape(rows, columns)), form), left, panels, scale, wide)
        out[...] = wide[:, :columns]
        return
    count = require_buffers(run, form.size, out, FLOAT32.size)
    if (count, len(left), panels.shape) != (out.size, rows, (columns // PANEL, rank, PANEL)):
        raise ValueError("the factors and the base must have the shape of the output")
    add_product.variant(form=form)(
        run,
        left,
        np.ascontiguousarray(panels, np.float32),
        np.array([scale], np.float32),
        out,
        rows,
        columns,
        rank,
    )


def squared_norms(matrix: Array) -> Array:
    """Of each row, as float64."""
    matrix, norms = np.ascontiguousarray(matrix, np.float32), np.empty(len(matrix), np.float64)
    sum_squares.variant()(matrix, norms, *matrix.shape)
    return norms
