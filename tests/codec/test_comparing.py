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
@pytest.mark.parametrize("count", [0, 5, 96, 1024, 3000])
def test_the_sums_are_numpys(dtype, count):
    x, y = normal(count, dtype=dtype), normal(count, seed=1)
    errors, found = x.astype("f4") - y, compare_runs(run(x), run(y))
    expected = [np.square(values.astype(float)).sum() for values in (x, errors)]
    assert [found.signal, found.noise] == pytest.approx(expected)
    assert (found.count, found.max_error) == (count, np.abs(errors).max(initial=0))


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_squares_neither_vanish_nor_overflow(size):
    x = np.full(64, size, "f4")
    figures = compare_runs(run(x), run(x / 2)).figures()
    assert (figures.rmse, figures.snr_db) == pytest.approx((size / 2, 6.0206), rel=1e-4, abs=0)


def test_a_nan_is_an_infinite_error():
    sums = ErrorSums()
    for stored in (np.nan, 1):
        sums.add(compare_runs(run(np.ones(3, "f4")), run(np.full(3, stored, "f4"))))
    assert (sums.count, *vars(sums.figures()).values()) == (6, math.inf, math.inf, -math.inf)


@pytest.mark.parametrize("other", [normal(63), normal(128)[::2]])
def test_wrong_buffers_never_reach_the_kernel(other):
    with pytest.raises(ValueError, match="must be"):
        compare_runs(run(normal(64)), run(other))


def test_equal_runs_have_no_error():
    total = compare_runs(run(normal(70)), run(normal(70)))
    assert (total.noise, total.max_error, total.figures().snr_db) == (0, 0, math.inf)
