"""Types that we do not encode. gguf-py quantizes two of them, and llama.cpp all of them."""

import ctypes
import re

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16

import llama_cpp
from q8codec import verify_model
from q8codec.formats.registry import ENCODED_FORMATS, FORMAT_IDS
from q8codec.verify.tensors.floors import FLOORS
from support import ROOT, f32, normal, raw_gguf, u32

IMATRIX = [("quantize.imatrix.entries_count", u32(1))]
X = normal(600, 1024) * np.float32(0.02)  # two pieces


def packed_as(name, x):
    return gguf.quants.quantize(x, gguf.GGMLQuantizationType[name])


@pytest.fixture
def verified(tmp_path):
    def run(name, packed, x, pairs=(), **options):
        model = raw_gguf(
            tmp_path / "m", [("t", x.shape, FORMAT_IDS[name], packed.tobytes())], pairs
        )
        return verify_model(model, raw_gguf(tmp_path / "s", [f32("t", x)]), **options)

    return run


def test_just_these_types_have_floors_and_the_docs_state_them():
    assert FLOORS.keys() == FORMAT_IDS.keys() - ENCODED_FORMATS.keys()
    stated = re.findall(
        r"^\| ([A-Z]\w+)[^|]* \| (-?[\d.]+) \|", (ROOT / "docs/verify.md").read_text("utf-8"), re.M
    )
    assert dict(stated) == {name: str(floor.tensor_db) for name, floor in FLOORS.items()}


@pytest.mark.parametrize("name", ["MXFP4", "TQ2_0"])
def test_a_sound_tensor_passes_with_its_figures_but_is_not_exact(verified, name):
    packed = packed_as(name, X)
    errors = gguf.quants.dequantize(packed, gguf.GGMLQuantizationType[name]) - X.astype(float)
    report = verified(name, packed, X)
    assert (report.ok, report.exact, report.tensors[0].status) == (True, False, "above floor")
    assert report.tensors[0].error.rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-6)
    assert "exactness is required" in verified(name, packed, X, require_exact=True).failures[0]


def rescaled(x, where, factor):
    """MXFP4 of the values, with those of some blocks multiplied."""
    y = x.reshape(-1, 32).copy()
    y[where] *= factor
    return packed_as("MXFP4", y)


@pytest.mark.parametrize("factor", [0, 2, -1, 0.1])
def test_one_destroyed_block_cannot_hide_in_the_average(verified, factor):
    report = verified("MXFP4", rescaled(X, [1, 19_000], factor), X)
    assert report.tensors[0].error.snr_db > 15
    assert "regions of 32 values, 2 fell below MXFP4's floor of 2 dB" in report.failures[0]
    assert "the first is at index (0, 32), with " in report.failures[0]


def test_the_whole_tensor_has_a_higher_floor(verified):
    assert verified("MXFP4", rescaled(X, slice(None), 0.8), X)
    (failure,) = verified("MXFP4", rescaled(X, slice(None), 0.65), X).failures
    assert failure.endswith("and MXFP4's floor is 10 dB")


@pytest.mark.parametrize(
    ("factor", "ok"), [(0.1, True), (9, True), (13, False), (0, False), (-1, False)]
)
def test_with_an_imatrix_a_region_may_lose_its_scale_but_not_its_signs(verified, factor, ok):
    packed = rescaled(X, slice(17_000, 17_008), factor)
    assert verified("MXFP4", packed, X, IMATRIX).ok == ok
    assert not verified("MXFP4", packed, X)


def test_with_an_imatrix_unrelated_values_still_fail(verified):
    y = X.copy()
    y[550:560] = X[:10] / 10
    (failure,) = verified("MXFP4", packed_as("MXFP4", y), X, IMATRIX).failures
    assert "of 256 values, 40 fell below" in failure


@pytest.mark.parametrize("rows", [1, 41])
def test_a_short_last_region_is_judged_on_its_own_values(verified, rows):
    x = normal(rows, 96)
    assert not verified("MXFP4", rescaled(x, slice(-3, None), -0.1), x, IMATRIX)
    assert verified("MXFP4", rescaled(x, slice(-3, None), 0.1), x, IMATRIX).ok == (rows > 1)


def test_values_finer_than_the_types_scales_may_vanish(verified):
    for size, ok in [(0, True), (1e-21, True), (5e-8, True), (5e-6, False)]:
        x = normal(4, 256) * np.float32(size)
        assert verified("TQ2_0", packed_as("TQ2_0", x * 0), x).ok == ok


@pytest.mark.parametrize("name", ["MXFP4", "Q4_0"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_source_that_is_not_finite_fails(verified, name, value):
    x = X[:2].copy()
    x[1, 5] = value
    (failure,) = verified(name, packed_as(name, X[:2]), x).failures
    assert "in the source" in failure
    assert "at index (1, 5)" in failure


def test_the_last_lines_say_what_was_only_measured(q8, tmp_path, verified):
    verified("MXFP4", packed_as("MXFP4", X), X)
    *_, measured, verdict = q8("verify", "m", "--source", "s").out.splitlines()
    assert measured.startswith("1 tensor only measured")
    assert (measured.endswith("MXFP4"), verdict[:2]) == (True, "OK")


@pytest.mark.llama
@pytest.mark.parametrize("name", FLOORS)
def test_every_type_passes_on_real_weights_and_fails_when_a_region_is_destroyed(verified, name):
    x = np.fromfile(ROOT / "fixtures/codec/smollm2.input", bfloat16).astype("f4")
    x = np.resize(x[: x.size // 256 * 256], (48, 256))
    packed = llama_cpp.quantize_as(x, name)
    for pairs in ((), IMATRIX):
        assert verified(name, packed, x, pairs)
        noise = np.random.default_rng(0).integers(0, 256, packed.shape[1])
        for row in (0, 0xFF, noise, llama_cpp.quantize_as(normal(1, 256) * x[40].std(), name)[0]):
            damaged = packed.copy()
            damaged[40] = row
            assert not verified(name, damaged, x, pairs)


@pytest.mark.llama
@pytest.mark.parametrize("name", FLOORS)
def test_every_type_passes_on_values_of_any_smallness(verified, name):
    for size in 2.0 ** np.arange(-32, 0):
        x = normal(4, 256) * np.float32(size)
        assert verified(name, llama_cpp.quantize_as(x, name), x), size


@pytest.mark.llama
def test_ggmls_simd_encoder_passes_and_is_named(verified):
    cpu = ctypes.CDLL(str(llama_cpp.installed("native/bin/libggml-cpu.so")))
    x = X.astype(bfloat16).astype("f4")
    packed = np.empty(x.size // 32 * 34, np.uint8)
    llama_cpp.row_call(cpu.quantize_row_q8_0, x, packed, x.size)()
    report = verified("Q8_0", packed, x)
    assert (report.ok, report.exact) == (True, False)
    assert report.explain().startswith("one known variant")
    assert "halves to even" in report.explain()


def test_a_region_that_keeps_only_its_outlier_follows_its_source(verified):
    x = X[:64].copy()
    x[3, 300] = 1
    y = x.copy()
    y[3, 256:512] = x[4, :256] / 100
    for kept, ok in [(0.1, True), (0, False)]:
        y[3, 300] = kept
        assert verified("MXFP4", packed_as("MXFP4", y), x, IMATRIX).ok == ok
