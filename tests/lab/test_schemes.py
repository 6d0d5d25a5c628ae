from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from q8codec import DataError, check, encode
from q8codec.lab import Scheme, apply, collisions, compare, groups, sorted_group, storage, trace
from q8codec.lab.focus import Focus
from q8codec.lab.scheme import BITS, GRANULARITIES, MAPPINGS
from support import normal

FOUR_BIT = Scheme(bits=4, mapping="zero-point", ties="up", range=(-0.15, 0.15))
SCHEMES = st.builds(
    Scheme,
    bits=st.sampled_from(BITS),
    mapping=st.sampled_from(MAPPINGS),
    granularity=st.sampled_from(GRANULARITIES),
    block_size=st.integers(1, 9),
    ties=st.sampled_from(["even", "away", "up"]),
    signed=st.none() | st.booleans(),
    clamp_zero_point=st.booleans(),
    percentile=st.none() | st.floats(1, 100),
)
MATRICES = arrays(
    "f4", array_shapes(min_dims=2, max_dims=2, max_side=12), elements=st.floats(-1e6, 1e6, width=32)
)


def test_8_bit_offset():
    t = trace(3, Scheme(mapping="offset", range=(-2, 6)))
    assert (round(t.scale, 4), t.code, round(t.back, 3), round(abs(t.error), 3)) == (
        0.0314,
        159,
        2.988,
        0.012,
    )


def test_4_bit_zero_point():
    result = apply(np.linspace(-0.15, 0.15, 301), FOUR_BIT)
    assert (result.scales.item(), result.zero_points.item()) == (0.02, 8)
    assert (result.codes[0] <= 1, result.codes[-1]) == (True, 15)
    assert np.abs(result.values - np.linspace(-0.15, 0.15, 301)).max() == pytest.approx(0.01)
    assert [(t.code, t.back) for t in (trace(x, FOUR_BIT) for x in (-1, 1))] == [
        (0, -0.16),
        (15, 0.14),
    ]


def test_the_trace_of_one_value():
    t = trace("0.053", FOUR_BIT)
    assert (t.position, t.offset, t.raw_code, t.code, t.back, t.error) == (
        2.65,
        3,
        11,
        11,
        0.06,
        0.007,
    )
    assert t.interval == "0.05 <= x < 0.07"
    assert trace(1, FOUR_BIT).interval == "0.13 <= x < inf"


@pytest.mark.parametrize(
    ("ties", "codes"), [("even", [-2, 2, 4]), ("away", [-3, 3, 4]), ("up", [-2, 3, 4])]
)
def test_ties_in_arrays_and_in_typed_decimals(ties, codes):
    assert apply([-2.5, 2.5, 3.5, 127], Scheme(ties=ties)).codes[:3].tolist() == codes
    # In floats 0.35 / 0.1 is under 3.5.
    assert [
        trace(x, Scheme(ties=ties, range=(-12.7, 12.7))).code for x in (-0.25, "0.25", 0.35)
    ] == codes


def test_storage():
    cost = storage(102, Scheme(bits=4, mapping="zero-point", scale_bits=32))
    assert (cost[:4], round(cost.ratio, 2)) == ((51, 4, 1, 56), 7.29)
    bits = [
        round(storage((16, 32), Scheme(granularity=g)).bits_per_weight, 2) for g in GRANULARITIES
    ]
    assert bits == [8.03, 8.5, 9, 8.5]
    assert storage((2, 33), Scheme(mapping="offset", granularity="block"))[:3] == (66, 8, 8)


def test_blocks_of_32_equal_rows_of_32():
    by_row, by_block = (apply(normal(16, 32), Scheme(granularity=g)) for g in ("row", "block"))
    np.testing.assert_array_equal(by_row.values, by_block.values)


def test_numpy_integers_as_sizes():
    assert apply([1.0, -1.0], Scheme(bits=np.uint8(8))).codes.tolist() == [127, -127]
    assert storage(np.array([4, 4]), Scheme()) == storage(np.int8(16), Scheme())


def test_code_ranges():
    choices = [("symmetric", None), ("symmetric", False), ("offset", None), ("zero-point", True)]
    assert [Scheme(mapping=m, signed=s).code_range for m, s in choices] == [
        (-127, 127),
        (1, 255),
        (0, 255),
        (-128, 127),
    ]


@pytest.mark.parametrize("mapping", MAPPINGS)
@pytest.mark.parametrize("value", [0, 3, -3])
def test_a_constant_group_comes_back(mapping, value):
    np.testing.assert_allclose(
        apply([value] * 3, Scheme(mapping=mapping)).values, value, rtol=1e-15
    )


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("choices", [{}, {"signed": True}, {"percentile": 100}])
def test_a_clamped_zero_point_widens_a_groups_range_to_hold_zero(sign, choices):
    x, scheme = sign * np.linspace(1, 2, 256), Scheme(mapping="zero-point", **choices)
    result = compare(x, [scheme])[0]
    assert (round(result.max_error, 3), result.clamped) == (0.004, 0)
    assert trace(sign * 1.5, scheme, x).scale == 2 / 255


def test_a_free_zero_point_and_a_given_range_are_not_widened():
    x, scheme = np.linspace(10, 20, 50), Scheme(mapping="zero-point")
    free = apply(x, replace(scheme, clamp_zero_point=False))
    assert (free.zero_points.item(), free.clamped.any()) == (-255, False)
    assert apply(x, replace(scheme, range=(10, 20))).scales.item() == 10 / 255


def test_onnx_dynamic_quantize_linear_agrees_on_a_one_sided_range():
    x = np.linspace(1, 2, 50, dtype="f4")
    node = helper.make_node("DynamicQuantizeLinear", ["x"], ["y", "s", "z"])
    codes, scale, zero = ReferenceEvaluator(node).run(None, {"x": x})
    ours = apply(x, Scheme(mapping="zero-point"))
    assert (ours.scales.item(), ours.zero_points.item()) == (pytest.approx(scale), zero)
    np.testing.assert_array_equal(ours.codes[1:], codes[1:])  # the first is a tie


@pytest.mark.parametrize(
    ("dtype", "size"), [("f8", 2.0**-565), ("f8", 2.0**-900), ("f4", 2.0**-90)]
)
def test_the_errors_of_tiny_values_do_not_underflow(dtype, size):
    x = normal(4, 64, dtype=dtype)
    (*usual, _), (*tiny, q8_0) = compare(x), compare(x * size)
    assert [r.rmse / size for r in tiny] == pytest.approx([r.rmse for r in usual])
    assert [r.snr_db for r in tiny] == pytest.approx([r.snr_db for r in usual])
    # Q8_0 gives them all back as zero.
    assert q8_0.rmse / size == pytest.approx(np.sqrt(np.mean(x**2)), rel=1e-5)
    assert q8_0.snr_db == pytest.approx(0, abs=1e-4)


def test_an_interval_has_the_digits_to_tell_its_ends_apart():
    steps = trace("1000.0005", Scheme(mapping="offset", range=(1000, "1000.00255")))
    assert steps.interval == "1000.000495 <= x <= 1000.000505"


@given(MATRICES, st.floats(1, 100), st.sampled_from(["symmetric", "offset"]))
def test_percentiles_are_numpys(x, percent, mapping):
    x, tail = x.astype(float), (100 - percent) / 2
    top = np.percentile(abs(x), percent, axis=0)
    low, high = (-top, top) if mapping == "symmetric" else np.percentile(x, [tail, 100 - tail], 0)
    scheme = Scheme(mapping=mapping, granularity="column", percentile=percent)
    widths = apply(x, scheme).scales[0] * np.ptp(scheme.code_range)
    np.testing.assert_allclose(
        widths[low < high - 1e-6], (high - low)[low < high - 1e-6], atol=1e-6
    )


@given(SCHEMES, st.integers(1, 5000), st.sampled_from([0, 1000]), st.integers(1, 4))
def test_a_sorted_group_gives_the_figures_of_every_value(scheme, size, middle, decimals):
    x, scheme = (normal(size) + middle).round(decimals), replace(scheme, granularity="tensor")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sorted_group, "_STRETCH_VALUES", 8)
        patch.setattr(sorted_group, "_STRETCHES_AT_ONCE", 100)
        figures = Focus(x[None]).figures(scheme)
    result = compare(x, [scheme])[0]
    assert figures.rmse == pytest.approx(result.rmse, rel=1e-6, abs=1e-12)
    assert figures.clamped == result.clamped
    assert figures.collisions == collisions(x, apply(x, scheme).codes)


def test_percentiles():
    x = np.arange(-50.0, 51)
    assert apply(x, Scheme(percentile=90)).scales.item() == pytest.approx(45 / 127)
    clipped = apply(x + 100, Scheme(mapping="offset", percentile=90))
    assert (clipped.minimums.item(), clipped.clamped.sum()) == (pytest.approx(55), 10)
    assert not apply([0] * 99 + [5], Scheme(percentile=90)).clamped.any()


@given(MATRICES, SCHEMES)
def test_codes_are_in_range_and_unclamped_values_within_half_a_step(x, scheme):
    result, (height, width) = apply(x, scheme), groups.group_shape(scheme, x.shape)
    scales = result.scales.repeat(height, 0).repeat(width, 1)[:, : x.shape[1]]
    slack = 1e-12 * (scales + np.abs(x.astype(float)))
    assert (np.abs(result.values - x) <= scales / 2 + slack)[~result.clamped].all()
    assert scheme.code_range[0] <= result.codes.min() <= result.codes.max() <= scheme.code_range[1]


@given(MATRICES, SCHEMES, st.integers(1, 30))
def test_each_group_is_on_its_own_wherever_tiles_fall(x, scheme, tile_values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(groups, "_TILE_VALUES", tile_values)
        result, measured = apply(x, scheme), compare(x, [scheme])[0]
    for cell in [(0, 0), (x.shape[0] - 1, x.shape[1] - 1)]:
        group = groups.group_around(scheme, x.shape, cell)
        np.testing.assert_array_equal(
            result.codes[group], apply(x[group], replace(scheme, granularity="tensor")).codes
        )
    errors = result.values - x
    assert (measured.max_error, measured.clamped) == (np.abs(errors).max(), result.clamped.sum())
    assert measured.rmse == pytest.approx(np.sqrt(np.mean(errors**2)))


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize(
    ("mapping", "signed"), [("symmetric", True), ("zero-point", True), ("zero-point", False)]
)
def test_onnx_quantize_linear_agrees(granularity, mapping, signed):
    # Every group spans a range that makes its scale 1/8, so that many values are exact ties.
    x = np.random.default_rng(0).integers(-200, 200, (8, 64)).astype("f4") / 16
    low, high = (-127 / 8, 127 / 8) if mapping == "symmetric" else (-100 / 8, 155 / 8)
    pattern = (np.arange(8)[:, None] + np.arange(64)) % 8
    x[pattern == 0], x[pattern == 1] = low, high
    for values in (x, normal(8, 64)):
        ours = apply(values, Scheme(mapping=mapping, granularity=granularity, signed=signed))
        zero = np.zeros_like(ours.scales) if ours.zero_points is None else ours.zero_points
        inputs = {
            "x": values,
            "s": ours.scales.astype("f4"),
            "z": zero.astype("i1" if signed else "u1"),
        }
        if granularity != "block":
            inputs |= {key: inputs[key].squeeze() for key in "sz"}
        attributes = {
            "axis": int(granularity != "row"),
            "block_size": 32 * (granularity == "block"),
        }
        node = helper.make_node("QuantizeLinear", list(inputs), ["y"], **attributes)
        ends = [
            [helper.make_tensor_value_info(n, TensorProto.UNDEFINED, None) for n in names]
            for names in (inputs, "y")
        ]
        model = helper.make_model(
            helper.make_graph([node], "g", *ends), opset_imports=[helper.make_opsetid("", 21)]
        )
        np.testing.assert_array_equal(ours.codes, ReferenceEvaluator(model).run(None, inputs)[0])


def test_q8_0_comes_from_the_codec():
    x = normal(5, 40)
    results = compare(x)
    assert (len(results), results[-1].name, results[-1].storage.total_bytes) == (13, "Q8_0", 340)
    assert results[-1].rmse == check(x, encode(x, pad=True)).rmse


def test_collisions_count_distinct_values_largest_first():
    assert collisions([5, 1, 1, 2, 3, 6], [2, 0, 0, 0, 0, 2]) == [(0, 3, 1, 3), (2, 2, 5, 6)]


@pytest.mark.parametrize(
    ("choices", "words"),
    [
        ({"bits": 9}, "bits"),
        ({"mapping": "affine"}, "mapping"),
        ({"block_size": 0}, "block size"),
        ({"range": (2, 1)}, "min 2.0 must be below its max 1.0"),
        ({"range": (0, "nan")}, "finite decimal"),
        ({"range": (0, "1e-999999999")}, "finite decimal"),
        ({"scale_bits": 10**5000}, "at most 64"),
        ({"range": (0, 10**5000)}, "finite decimal"),
        ({"percentile": 0}, "percentile"),
        ({"range": (0, 1), "percentile": 9}, "not both"),
    ],
)
def test_bad_schemes(choices, words):
    with pytest.raises(DataError, match=words):
        Scheme(**choices)
