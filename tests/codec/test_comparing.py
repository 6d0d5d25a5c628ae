import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

from q8codec.codec.arrays import form_of
from q8codec.codec.comparing import ErrorSums, FloatRun, compare_runs
from support import normal


def run(values):
    return FloatRun(values, form_of(values.dtype))


@pytest.mark.parametrize("dtype", ["f4", ">f2", bfloat16])
@pytest.mark.parametrize(("count", "block"), [(0, 32), (5, 32), (96, 32), (1000, 256), (512, 256)])
def test_the_sums_are_numpys(dtype, count, block):
    x, y = normal(count, dtype=dtype), normal(count, seed=1)
    errors, found = x.astype("f4") - y, compare_runs(run(x), run(y), block)
    for sums, values in [(found.signal, x), (found.noise, errors)]:
        squares = values.astype(float) ** 2
        expected = [squares[start : start + block].sum() for start in range(0, count, block)]
        np.testing.assert_allclose(sums, expected, rtol=1e-6)
    assert (found.total.count, found.total.max_error) == (count, np.abs(errors).max(initial=0))
    assert found.total.noise == pytest.approx(found.noise.sum())


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_squares_neither_vanish_nor_overflow(size):
    x = np.full(64, size, "f4")
    figures = compare_runs(run(x), run(x / 2), 32).total.figures()
    assert (figures.rmse, figures.snr_db) == pytest.approx((size / 2, 6.0206), rel=1e-4, abs=0)


def test_a_nan_is_an_infinite_error():
    sums = ErrorSums()
    for stored in (np.nan, 1):
        sums.add(compare_runs(run(np.ones(3, "f4")), run(np.full(3, stored, "f4")), 32).total)
    assert (sums.count, *vars(sums.figures()).values()) == (6, math.inf, math.inf, -math.inf)


@pytest.mark.parametrize(
    ("other", "block"),
    [(normal(63), 32), (normal(128)[::2], 32), (normal(64), 16), (normal(64), 48)],
)
def test_wrong_buffers_never_reach_the_kernel(other, block):
    with pytest.raises(ValueError, match="must be"):
        compare_runs(run(normal(64)), run(other), block)


def test_equal_runs_have_no_error():
    total = compare_runs(run(normal(70)), run(normal(70)), 32).total
    assert (total.noise, total.max_error, total.figures().snr_db) == (0, 0, math.inf)
