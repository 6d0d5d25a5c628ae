"""The real GGML types among the lab's schemes."""

import gguf
import numpy as np
import pytest

from q8codec import blocks, encode
from q8codec.formats.registry import ENCODED_FORMATS
from q8codec.lab import Scheme, compare, groups
from q8codec.lab.focus import Focus
from q8codec.lab.ggml_types import TYPES
from support import normal

X = normal(6, 512)
X[1, 300], X[2, :256], X[3, 32:64] = 9, 0, 5
EACH_TYPE = pytest.mark.parametrize("type", TYPES.values(), ids=TYPES)


def test_the_lab_has_the_encoded_types_whose_levels_rise_with_their_codes():
    assert {"Q2_K", "Q4_0", "IQ4_XS"} < set(TYPES) < set(ENCODED_FORMATS)


@EACH_TYPE
def test_figures_are_those_of_the_bytes_as_gguf_py_reads_them(type, monkeypatch):
    monkeypatch.setattr(groups, "_TILE_VALUES", 256)
    packed = encode(X, type=type.name).view(np.uint8)
    errors = gguf.quants.dequantize(packed, gguf.GGMLQuantizationType[type.name]) - X.astype(float)
    result, _ = compare(X, [], types=[type.name])
    assert result.max_error == abs(errors).max()
    assert result.rmse == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert result.storage.total_bytes == packed.size
    assert result.storage.payload_bytes == X.size * type.bits // 8


@EACH_TYPE
def test_each_value_decodes_to_the_level_of_its_code(type):
    (codes, back, _), levels = type.quantize(X)
    np.testing.assert_array_equal(np.take_along_axis(levels, codes[..., None], -1)[..., 0], back)
    assert set(codes.flat) == set(range(1 << type.bits))


def test_codes_are_the_stored_ones_even_under_a_scale_of_zero():
    pairs = blocks(encode(X, type="Q4_0"))["codes"]
    stored = np.concatenate([pairs & 15, pairs >> 4], axis=-1).reshape(X.shape)
    np.testing.assert_array_equal(TYPES["Q4_0"].quantize(X)[0].codes, stored)


def test_q4_0_clamps_the_side_that_has_one_level_less():
    x = np.float32([-8, 7.4, 7.6, 8 - 1e-3] + [0] * 28)
    assert compare(x, [], types=["Q4_0"])[0].clamped == 2


def test_q4_1_is_the_4_bit_offset_scheme_with_rounded_scales():
    scheme = Scheme(bits=4, mapping="offset", granularity="block")
    ideal, real, _ = compare(normal(64, 64), [scheme], types=["Q4_1"])
    assert real.rmse == pytest.approx(ideal.rmse, rel=1e-3)
    assert real.storage == ideal.storage


@EACH_TYPE
def test_the_largest_value_is_traced_to_what_it_decodes_to(type):
    focus = Focus(X, [type])
    steps = focus.trace(9, type)
    assert steps.back == type.decode(type.encode(X))[1, 300]
    assert steps.low <= 9 < steps.high
    assert sum(found.distinct for found in focus.figures(type).collisions) == type.group_values


@EACH_TYPE
def test_a_trace_is_clamped_where_the_table_counts_it_so(type):
    focus, packed = Focus(X, [type]), type.encode(X)
    levels, _ = focus.stored[type].steps()
    ends, outward = levels[[0, -1]], levels[[0, -1]] - levels[[1, -2]]
    for share, expected in [(-1, False), (0.49, False), (0.51, True), (40, True)]:
        for value in ends + share * outward:
            steps = focus.trace(float(value), type)
            counted = type.clamped(np.full(X.shape, value), packed)[1, 300]
            assert (steps.raw_code != steps.code, counted) == (expected, expected)
            assert abs(steps.position - steps.raw_code) <= 0.5
