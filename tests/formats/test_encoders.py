"""The encoders of the types beside Q8_0. test_kernels.py runs their goldens on other CPUs."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import llama_cpp
from q8codec import DataError, decode, encode
from q8codec.codec.importance import keeping_idle_columns
from q8codec.formats.registry import encoders_of, format_named
from q8codec.judging.selftest import Goldens
from support import normal

TYPES = Goldens().manifest["encoders"]
each_encoder = pytest.mark.parametrize(
    ("name", "weighted"),
    [(name, bool(encoder.weights)) for name in TYPES for encoder in encoders_of(name)],
)

SHAPES = {
    "ordinary": lambda x: x,
    "zero": lambda x: x * 0,
    "constant": lambda x: x * 0 + x[0],
    "nearly constant": lambda x: x[0] + x * 2.0**-20,
    "positive": np.abs,
    "negative": lambda x: -np.abs(x),
    "far from zero": lambda x: x[0] + x / 64,
    "sparse": lambda x: x * (np.abs(x) > 1.7),
    "tied": lambda x: np.round(x * 4) / 4,
    "signs": np.sign,
    "tiny": lambda x: x * 2.0**-24,
}


@st.composite
def matrices(draw):
    """Rows of runs of 16 or 32 values, each run of one shape, at any size that float32 has."""
    shape, run = (
        (draw(st.integers(1, 9)), draw(st.sampled_from([256, 768]))),
        draw(st.sampled_from([16, 32])),
    )
    random = np.random.RandomState(draw(st.integers(0, 2**32 - 1)))
    shapes = [SHAPES[name] for name in draw(st.lists(st.sampled_from(list(SHAPES)), min_size=1))]
    runs = random.standard_normal(shape).reshape(-1, run)
    x = np.reshape([shapes[random.randint(len(shapes))](values) for values in runs], shape)
    x[0, :run] = draw(arrays("f4", run, elements=st.floats(-4, 4, width=32)))
    power = draw(st.integers(-150, 29) | st.integers(-26, 10))
    return np.ldexp(x, power).astype("f4")


@st.composite
def importances(draw, width):
    """Even or uneven, small or large, and with any share of zeros."""
    x = normal(2, width, seed=draw(st.integers(0, 1000))).astype(float)
    kept = x[0] > draw(st.sampled_from([-9, 0, 1.5, 9]))
    return np.ldexp(np.exp(x[1] * draw(st.integers(0, 3))) * kept, draw(st.integers(-40, 20)))


def ggmls(x, name, importance):
    """With the importances that we put in place of a whole group of zeros, and IQ3_S mended."""
    if importance is not None:
        importance = keeping_idle_columns(np.asarray, format_named(name).lost_group)(importance)
    return llama_cpp.encode(llama_cpp.without_lost_groups(x, name), name, importance)


@pytest.mark.llama
@each_encoder
@settings(max_examples=200)
@given(matrices(), st.data())
def test_the_bytes_are_llama_cpps_unless_it_cannot_hold_the_values(name, weighted, x, data):
    importance = data.draw(importances(x.shape[1])) if weighted else None
    if name == "MXFP4":  # C leaves a block with so small an exponent undefined
        blocks = x.reshape(-1, 32)
        blocks[np.log2(np.abs(blocks).max(axis=1) + np.float32(1e-45)) < -125] = 0
    expected = ggmls(x, name, importance)
    limit = min(2**29, encoders_of(name)[0].magnitude_limit) if name != "MXFP4" else np.inf
    if np.abs(x).max() < limit and np.isfinite(llama_cpp.dequantize(expected, name)).all():
        assert encode(x, type=name, importance=importance).tobytes() == expected.tobytes()
    else:
        with pytest.raises(DataError, match=r"scale overflows|does not fit"):
            encode(x, type=name, importance=importance)


@pytest.mark.llama
@pytest.mark.parametrize("name", ["Q2_K", "Q4_K", "Q5_K"])
def test_factors_that_overflow_their_fields_are_llama_cpps(name):
    """A nearly constant group in which one or two values matter can get a negative scale."""
    x = normal(512, 24, 1) + np.ldexp(
        normal(512, 24, 32, seed=1), -(np.arange(512) % 24)[:, None, None]
    )
    x = x.reshape(512, -1)
    importance = np.exp(normal(768, seed=2)) * (normal(768, seed=3) > 1.5)
    expected = ggmls(x, name, importance)
    assert encode(x, type=name, importance=importance).tobytes() == expected.tobytes()


@pytest.mark.llama
def test_roundings_that_wrap_are_llama_cpps():
    """A line through the few values that matter puts the others millions of steps away."""
    x, matters = normal(512, 768), normal(768, seed=3) > 1.5
    x = np.where(matters, np.ldexp(x, -(np.arange(512) % 26)[:, None]) - 1, -2 - np.abs(x))
    importance = np.exp(normal(768, seed=2)) * np.where(matters, 1, 1e-15)
    expected = llama_cpp.encode(x, "Q4_1", importance)
    assert encode(x, type="Q4_1", importance=importance).tobytes() == expected.tobytes()


@pytest.mark.llama
@pytest.mark.parametrize("name", ["MXFP4", "NVFP4", "F8_E4M3"])
def test_small_floats_are_llama_cpps_on_both_sides_of_every_boundary(name):
    """Each block's largest is beside a number of six bits, and the rest lie beside ties."""
    exponents = np.arange(-124, 127) if name == "MXFP4" else np.arange(-14, 12)
    short = np.ldexp(np.arange(32, 64)[:, None] / 32, exponents).astype("f4").reshape(-1, 1)
    steps = np.arange(-48, 3, dtype="i4")
    largest = (short.view("i4") + (steps if name == "MXFP4" else steps[-5:])).view("f4").ravel()
    largest = largest[largest < encoders_of(name)[0].magnitude_limit]
    x = largest[:, None] * (np.resize([24, -1, 3, -5, 7, 10, -14, 20], 64) / 24).astype("f4")
    x[:, 1::16] = np.exp2(np.floor(np.log2(largest)))[:, None] * [0.0625, -0.1875, 0.625, -0.875]
    assert encode(x, type=name).tobytes() == llama_cpp.encode(x, name).tobytes()


@pytest.mark.parametrize(("name", "last", "limit"), [("F8_E4M3", 448, 464), ("NVFP4", 2688, 3136)])
def test_what_ggml_would_clip_is_refused(name, last, limit):
    assert decode(encode(np.full(64, limit - 1), type=name))[0] == last
    with pytest.raises(DataError, match=f"{limit:,} or more does not fit {name}"):
        encode(np.full(64, -limit), type=name)


@pytest.mark.llama
@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "Q6_K"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_of_equal_extremes_the_first_gives_its_sign(name, dtype):
    signs = np.sign(normal(40, 256))
    x = np.vstack([signs, signs * 0, np.where(normal(40, 256, seed=1) > 0, 1, signs * 0)])
    assert encode(x.astype(dtype), type=name).tobytes() == llama_cpp.encode(x, name).tobytes()


def test_a_block_too_small_for_mxfp4s_exponent_is_zeros():
    assert encode(np.full(32, 2.0**-126), type="MXFP4").tobytes() == bytes(17)
    assert decode(encode(np.full(32, 2.0**-125), type="MXFP4"))[0] == 2.0**-125


@each_encoder
@pytest.mark.parametrize(
    ("value", "named"),
    [(np.nan, "NaN"), (-np.inf, "-infinity"), (4e8, "400000000"), (-3e38, r"-3\S+e\+38")],
)
def test_what_cannot_be_held_is_refused_with_its_place(name, weighted, value, named):
    if (name, value) == ("MXFP4", 4e8):
        value, named = 2e38, r"1\S+e\+38"  # its scale is no fp16
    x = normal(70, 512)
    x[67, 301] = x[69, 5] = value
    with pytest.raises(DataError, match=rf"cannot encode {named} at index \(67, 301\)"):
        encode(x, type=name, importance=np.ones(512) if weighted else None)


@pytest.mark.parametrize("name", ["Q4_0", "Q3_K", "Q4_K", "Q6_K", "IQ4_XS"])
@pytest.mark.parametrize("importance", [2e37, 3e38, 1e300])
def test_importances_that_overflow_the_sums_are_refused(name, importance):
    with pytest.raises(DataError, match="importances"):
        encode(normal(2, 256), type=name, importance=np.full(256, importance))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, ">f4"])
def test_other_floats_give_the_bytes_of_their_float32_values(dtype):
    x, importance = normal(70, 96).astype(dtype), np.arange(96)
    found, expected = (encode(y, type="Q5_0", importance=importance) for y in (x, x.astype("f4")))
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K"])
def test_no_row_depends_on_the_others_or_on_the_threads(name):
    x, importance = normal(150, 768) * np.exp(normal(150, 1, seed=1)), np.exp(normal(768, seed=2))
    rows = b"".join(encode(row, type=name, importance=importance).tobytes() for row in x)
    for threads in (1, 3):
        assert encode(x, type=name, importance=importance, threads=threads).tobytes() == rows


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout


def test_kernels_compile_and_run_on_a_small_stack():
    code = """
import os, sys, threading, numpy as np, q8codec
size = (128 if sys.version_info >= (3, 14) else 64) << 10  # later Pythons need more to import
size = max(size, os.sysconf("SC_THREAD_STACK_MIN") if hasattr(os, "sysconf") else 0)
threading.stack_size(size)
x, row = np.ones((64, 256), "f4"), np.linspace(1, 2, 256)
codebooks = "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"
def work():
    print([q8codec.encode(x[0], type=t, importance=x[0]).size for t in ("Q2_K", "Q4_K", "Q8_0")])
    print([q8codec.encode(row, type=t, importance=row).size for t in codebooks])
    print(q8codec.matmul(x, q8codec.encode(x)).shape, threading.stack_size() == size)
threading.Thread(target=work).start()
"""
    assert run_python(code).splitlines() == [
        b"[84, 144, 272]",
        b"[50, 56, 66, 74, 82, 98, 110]",
        b"(64, 64) True",
    ]


def test_decoding_loads_no_encoder():
    code = "import sys, q8codec; q8codec.decode(bytes(144), type='Q4_K'); print(*sys.modules)"
    modules = run_python(code).split()
    assert b"q8codec.formats.k_quants" in modules
    assert b"q8codec.formats.encoders" not in modules
