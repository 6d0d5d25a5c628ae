"""What is special to the encoders of IQ1 to IQ3. test_encoders.py has what all types share."""

import ctypes

import numpy as np
import pytest
from ml_dtypes import bfloat16

import llama_cpp
from q8codec import DataError, check, decode, encode
from q8codec.formats.encoders.neighbours import COUNT_BITS, INDEX_MASK, Book, neighbours_in
from q8codec.formats.floats import FLOAT32
from q8codec.formats.registry import encoders_of
from q8codec.jit.program import DONE
from support import normal

TYPES = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
each_type = pytest.mark.parametrize("name", TYPES)


def assert_llama_cpps(name, x, importance):
    """Of the kernel itself, which `encode` would give other importances for a group of zeros."""
    x, importance = x.astype("f4"), importance.astype("f4")
    expected = llama_cpp.encode(llama_cpp.without_lost_groups(x, name), name, importance)
    found, kernel = np.empty_like(expected), encoders_of(name)[-1].compile(FLOAT32, False)
    assert kernel(x, found, x.size // 256, importance, x.shape[1] // 256, 0) == DONE
    assert np.flatnonzero((found != expected).any(axis=1)).tolist() == []


@pytest.mark.parametrize(
    "book", [Book("iq1_s", 8, 3, 3), Book("iq2_xs", 8, 3, 2), Book("iq3_s", 4, 8, 3)], ids=str
)
def test_the_lists_are_those_of_the_spec(book):
    codes, (rows, spans) = book.codes(), neighbours_in(book)

    def listed(number):
        start, count = divmod(spans[number], 2**COUNT_BITS)
        return (rows[start : start + max(count, 1)] >> 16 & INDEX_MASK).tolist()

    for number in range(0, book.patterns, 37):
        pattern = number // book.base ** np.arange(book.width) % book.base
        distances = ((codes - pattern) ** 2).sum(axis=1)
        reach = np.unique(distances)[book.shells - 1] if distances.min() else 0
        full = [k for k in np.argsort(distances, kind="stable") if distances[k] <= reach]
        assert listed(number) == full
        low, high = (f(codes[full], pattern)[:, None] for f in (np.minimum, np.maximum))
        on_the_way = ((low <= codes[full]) & (codes[full] <= high)).all(axis=2).sum(axis=1)
        assert listed(book.patterns + number) == np.compress(on_the_way == 1, full).tolist()


@pytest.mark.llama
@each_type
def test_values_halfway_between_levels_and_equal_values(name):
    """There a row behind a nearer one can win by a rounding error, and the order of ties shows."""
    random = np.random.RandomState(1)
    reach = random.choice([4, 5, 10, 14, 15, 25], (400, 1))
    x = np.rint(random.uniform(-1, 1, (400, 512)) * reach) * random.uniform(1, 2, (400, 1))
    assert_llama_cpps(name, x, np.exp(normal(512) * 3))


@pytest.mark.llama
@each_type
def test_roundings_that_wrap(name):
    """A value that gets the wrong sign can be millions of steps below its group's levels."""
    x, is_large = normal(200, 256), np.arange(256) % 8 == 3
    x = np.where(is_large, -np.abs(x), np.ldexp(np.abs(x), -(np.arange(200) % 34)[:, None]))
    assert_llama_cpps(name, x, np.where(is_large, 0, 1))


@pytest.mark.llama
@each_type
@pytest.mark.parametrize("size", [0, 1e-44, 1e-36, 1e-22, 1e14])
def test_sums_that_underflow_or_whose_squares_overflow(name, size):
    x = np.ldexp(normal(64, 512), np.arange(-52, 12)[:, None])
    assert_llama_cpps(name, x, np.exp(normal(512, seed=1)) * size)


@pytest.mark.llama
@each_type
def test_groups_of_zeros_anywhere_in_a_block(name):
    kept = np.arange(256)[:, None] >> np.arange(8) & 1
    assert_llama_cpps(name, normal(256, 256) * kept.repeat(32, axis=1), np.ones(256))


def after_zeros():
    x = normal(64, 256)
    x[:, 32:64] = 0
    return x


def error_after_zeros(packed):
    x = after_zeros()
    return np.linalg.norm((decode(packed, type="IQ3_S") - x)[:, 64:]) / np.linalg.norm(x[:, 64:])


def test_iq3_s_keeps_the_values_after_a_group_of_zeros():
    assert error_after_zeros(encode(after_zeros(), type="IQ3_S")) < 0.2


@pytest.mark.llama
def test_ggml_loses_those_values_and_check_says_so():
    theirs = llama_cpp.encode(after_zeros(), "IQ3_S")
    assert error_after_zeros(theirs) > 1
    assert not check(after_zeros(), theirs, type="IQ3_S").ok
    last = after_zeros()[:, np.r_[:32, 64:256, 32:64]]  # with nothing after the zeros, we agree
    assert encode(last, type="IQ3_S").tobytes() == llama_cpp.encode(last, "IQ3_S").tobytes()


@pytest.mark.llama
def test_the_newer_iq1_m_differs_in_few_blocks_and_is_no_better():
    """It adds up a split's sums in another order, which decides between tied splits."""
    x, library = normal(4096, 256).astype(bfloat16).astype("f4"), llama_cpp.unfused_library()
    ours = encode(x, type="IQ1_M").view(np.uint8)
    newer = np.zeros_like(ours)
    sizes = map(ctypes.c_int64, (0, *x.shape))
    library.ggml_quantize_chunk(29, x.ctypes, newer.ctypes, *sizes, None)
    assert 0 < (ours != newer).any(axis=1).mean() < 0.01
    errors = [np.linalg.norm(decode(found, type="IQ1_M") - x) for found in (ours, newer)]
    assert errors[0] == pytest.approx(errors[1], rel=1e-3)


@each_type
@pytest.mark.parametrize("importance", [1e30, 3e38, 1e300])
def test_importances_that_could_overflow_the_sums_are_refused(name, importance):
    with pytest.raises(DataError, match="importances"):
        encode(normal(2, 256), type=name, importance=np.full(256, importance))


@pytest.mark.parametrize("name", ["IQ1_S", "IQ2_XXS", "IQ2_XS"])
def test_three_types_need_importances(name):
    with pytest.raises(DataError, match=f"{name} cannot be encoded without importances"):
        encode(normal(256), type=name)
