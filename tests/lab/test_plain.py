import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from q8codec import DataError
from q8codec.lab import (
    dequantize,
    dequantize_blocked,
    pack_nibbles,
    quantize,
    quantize_blocked,
    unpack_nibbles,
)

VALUES = st.lists(st.floats(-1e100, 1e100), min_size=1, max_size=40)
SIZES = st.integers(1, 50)


def test_stated_results():
    assert quantize([1.0, -1.0, 0.5]) == ([127, -127, 64], 1 / 127)
    assert quantize([127, 0.5, 1.5, 2.5]) == ([127, 0, 2, 2], 1.0)
    assert quantize([0.0, 0.0]) == ([0, 0], 1.0)
    assert quantize([]) == ([], 1.0)
    assert quantize_blocked([], 4) == ([], [])
    assert dequantize([2, -1], 0.5) == [1.0, -0.5]
    assert quantize_blocked([127, 1, 254], 2) == ([127, 1, 127], [1.0, 2.0])


@given(VALUES, SIZES)
def test_every_value_comes_back_within_half_its_scale(values, size):
    codes, scales = quantize_blocked(values, size)
    errors = np.abs(np.subtract(dequantize_blocked(codes, scales, size), values))
    assert (2 * errors <= np.repeat(scales, size)[: len(values)] * (1 + 1e-12)).all()
    assert max(map(abs, codes)) <= 127


@given(VALUES, st.integers(0, 10**30))
def test_one_block_equals_the_whole(values, extra):
    codes, scale = quantize(values)
    assert quantize_blocked(values, len(values) + extra) == (codes, [scale])


@given(VALUES, SIZES)
def test_an_outlier_stays_in_its_block(values, size):
    (codes, scales), (others, other_scales) = (
        quantize_blocked(v, size) for v in (values, [1e120, *values[1:]])
    )
    assert (codes[size:], scales[1:]) == (others[size:], other_scales[1:])


def test_the_first_nibble_is_the_high_one():
    assert pack_nibbles([11, 6]) == b"\xb6"
    assert pack_nibbles([-1, 2, -8], signed=True) == b"\xf2\x80"


@pytest.mark.parametrize("kind", [bytes, bytearray, list, np.array, lambda x: memoryview(bytes(x))])
def test_bytes_of_any_type_unpack_by_their_values(kind):
    assert unpack_nibbles(kind([0xB6])) == [11, 6]


@given(st.lists(st.integers(0, 15)), st.booleans())
def test_packing_round_trips(codes, signed):
    codes = [code - 8 * signed for code in codes]
    assert unpack_nibbles(pack_nibbles(codes, signed=signed), len(codes), signed=signed) == codes


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: quantize([1, float("nan")]), "NaN at index 1"),
        (lambda: quantize(["a"]), "real numbers"),
        (lambda: quantize_blocked([1], 0), "block size"),
        (lambda: dequantize_blocked([1], [1], 0), "block size"),
        (lambda: dequantize_blocked([1, 2, 3], [1], 2), "need 2 scales"),
        (lambda: dequantize([127], 1e308), "below 1e"),
        (lambda: pack_nibbles([1, 16]), "code 16 at index 1"),
        (lambda: unpack_nibbles(np.array([1, 256])), "byte 256 at index 1"),
        (lambda: unpack_nibbles([0.5]), "byte 0.5"),
        (lambda: unpack_nibbles(b"a", 1.5), "whole number"),
        (lambda: unpack_nibbles(b"a", 3), "do not hold 3"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(DataError, match=words):
        call()
