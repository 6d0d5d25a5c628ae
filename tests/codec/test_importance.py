"""`encode(importance=)`: which weights reach which values. test_kernels.py has the arithmetic."""

import ml_dtypes
import numpy as np
import pytest

from q8codec import DataError, check, decode, encode
from support import normal


def uneven(*shape):
    return np.exp(2 * normal(*shape, seed=1))


def test_the_product_with_uneven_inputs_has_under_half_the_error():
    weights, sizes = normal(256, 512), uneven(512) ** 0.5
    inputs = normal(100, 512, seed=2) * sizes

    def error(**options):
        return np.square(inputs @ (decode(encode(weights, **options)) - weights).T).sum()

    assert error(importance=sizes**2) < 0.5 * error() < error(method="refined")


def test_only_the_ratios_within_a_block_matter():
    x, importance = normal(40, 64), uneven(64).astype(float)
    rescaled = importance * np.repeat([2.0**-900, 2.0**900], 32)
    np.testing.assert_array_equal(encode(x, importance=rescaled), encode(x, importance=importance))


def test_a_block_that_was_never_active_is_weighted_evenly():
    x = normal(40, 64)
    even = encode(x, importance=np.ones(64))
    np.testing.assert_array_equal(encode(x, importance=[0] * 32 + [7] * 32), even)


def test_idle_columns_still_count_beside_an_active_one():
    x = normal(2000, 32)
    errors = decode(encode(x, importance=np.arange(32) == 0)) - x
    assert np.square(errors[:, 1:]).mean() < 1.1 * np.square(decode(encode(x)) - x).mean()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("order", ["C", "F"])
def test_each_matrix_of_a_stack_has_its_own_weights(threads, order):
    """Large enough for several pieces, which end within rows."""
    x, importance = normal(2, 3, 301, 330), uneven(2, 3, 330)
    packed = encode(np.asarray(x, order=order), importance=importance, pad=True, threads=threads)
    for index in np.ndindex(2, 3):
        alone = encode(x[index], importance=importance[index], pad=True)
        np.testing.assert_array_equal(packed[index], alone)
    shared = encode(x, importance=importance[0, 0], pad=True, threads=threads)
    np.testing.assert_array_equal(
        shared[1, 2, 300], encode(x[1, 2, 300], importance=importance[0, 0], pad=True)
    )


@pytest.mark.parametrize("size", [1e-2, 1e-4, 1e-5, 1e-6, 1e-8, 1e6])
def test_check_accepts_every_magnitude(size):
    x = normal(200, 64) * np.float32(size)
    assert check(x, encode(x, importance=uneven(64))).ok


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "f2", ">f8", "u1", "i8"])
def test_importances_of_any_real_type(dtype):
    x, importance = normal(20, 64), np.arange(64)
    expected = encode(x, importance=importance.astype("f4"))
    np.testing.assert_array_equal(encode(x, importance=importance.astype(dtype)), expected)


@pytest.mark.parametrize(
    ("shape", "given"), [((0, 32), (32,)), ((0, 4, 32), (0, 32)), ((3, 0), (0,))]
)
def test_empty_arrays(shape, given):
    assert encode(np.ones(shape), importance=np.ones(given)).size == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"importance": np.ones(32)}, r"shape \(32,\).*need one for each column: shape \(64,\)$"),
        ({"importance": np.ones((4, 64))}, "one for each column"),
        ({"importance": 1.0}, "one for each column"),
        ({"importance": [1] * 63 + [-1]}, "number 63 is -1"),
        ({"importance": [np.nan] * 64}, "number 0 is nan"),
        ({"importance": [np.inf] * 64}, "number 0 is inf"),
        ({"importance": "imatrix.dat"}, "must be real numbers"),
        ({"importance": np.ones(64), "method": "reference"}, "cannot use importances"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(DataError, match=message):
        encode(normal(4, 64), **options)


def test_a_bad_value_is_named_by_its_index():
    x = normal(3, 4, 64)
    x[2, 1, 40] = np.nan
    with pytest.raises(DataError, match=r"NaN at index \(2, 1, 40\)"):
        encode(x, importance=uneven(3, 64))
