"""Widens a matrix and scales its rows and columns, in one pass where NumPy would take three."""

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.runs import require_buffers
from q8codec.formats.floats import FLOAT32, Float
from q8codec.formats.scale import scale_matrix


def scale_run(run: Array, form: Float, of_rows: Array, of_columns: Array, out: Array) -> None:
    """Fill the float32 matrix `out` with each value times its column's factor, then its row's."""
    count = require_buffers(run, form.size, out, FLOAT32.size)
    if (count, (of_rows.size, of_columns.size)) != (out.size, out.shape):
        raise ValueError("the values and the factors must have the shape of the output")
    factors = (np.ascontiguousarray(each, np.float32) for each in (of_rows, of_columns))
    scale_matrix.variant(form=form)(run, *factors, out, *out.shape)
