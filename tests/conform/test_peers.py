"""Real implementations: what docs/conform.md says of them, and that our cases are llama.cpp's."""

import sys
from importlib import import_module

import pytest

import llama_cpp
from q8codec.conform.cases import decoder_cases
from q8codec.formats.registry import FORMAT_IDS, format_named
from q8codec.judging.selftest import Goldens

pytestmark = pytest.mark.llama

GGML = """
import ctypes, sys
path, function = sys.argv[1:3]
bytes_in, bytes_out, values = map(int, sys.argv[3:])
data = sys.stdin.buffer.read()
blocks = len(data) // bytes_in
out = ctypes.create_string_buffer(blocks * bytes_out)
getattr(ctypes.CDLL(path), function)(data, out, ctypes.c_int64(blocks * values))
sys.stdout.buffer.write(out)
"""

PYTHON = """
import sys, numpy as np, {package}
rows = np.frombuffer(sys.stdin.buffer.read(), "{dtype}").reshape(1, -1)
sys.stdout.buffer.write({package}.{function}(rows, {package}.GGMLQuantizationType.Q8_0).tobytes())
"""
# Each package's encoder and decoder, and the types that it cannot decode.
PACKAGES = {
    "gguf": ("quantize", "dequantize", {"Q1_0", "Q2_0", "Q8_K", "F8_E4M3"}),
    "libgguf": ("quantize_rows", "dequantize_rows", {"Q2_0", "Q8_K", "F8_E4M3"}),
}


def ggml(library, function, *sizes):
    return sys.executable, "-S", "-c", GGML, library, function, *sizes


def conform(q8, *arguments):
    return q8("conform", arguments[0], "--json", "--timeout", 120, *arguments[1:]).json


def ggml_encoder(q8, library, function):
    return conform(q8, "encode", *ggml(llama_cpp.installed(library), function, 128, 34, 32))


def test_the_reference_encoder_agrees(q8):
    report = ggml_encoder(q8, "llama/lib/libggml-base.so", "quantize_row_q8_0_ref")
    assert report["ok"]
    assert {case["status"] for case in report["cases"] if case["kind"] == "refused"} == {"accepted"}


def test_the_simd_encoder_makes_two_mistakes(q8):
    report = ggml_encoder(q8, "native/bin/libggml-cpu.so", "quantize_row_q8_0")
    assert report["diagnosis"]["names"] == ["x * (127 / m)", "halves to even"]
    assert [case["status"] for case in report["cases"][-3:]] == ["accepted"] * 3


@pytest.mark.parametrize("type", FORMAT_IDS)
def test_the_reference_decoders_agree(q8, type):
    kind = llama_cpp.block_type(type)
    function, sizes = kind.dequantize_row.__name__, (kind.bytes, 4 * kind.values, kind.values)
    assert conform(q8, "decode", "--type", type, *ggml(kind.library._name, function, *sizes))["ok"]


@pytest.mark.parametrize("package", PACKAGES)
def test_python_packages_agree_on_q8_0(q8, package):
    encoder, decoder, _ = PACKAGES[package]
    for direction, function, dtype in [("encode", encoder, "<f4"), ("decode", decoder, "u1")]:
        code = PYTHON.format(package=package, function=function, dtype=dtype)
        report = conform(q8, direction, sys.executable, "-c", code)
        assert {case["status"] for case in report["cases"]} == {"agrees", "accepted"}


@pytest.mark.parametrize("package", PACKAGES)
def test_python_packages_agree_on_the_other_types(package):
    """In this process, since importing a package for each case would take minutes."""
    module, (_, decoder, lacking) = import_module(package), PACKAGES[package]
    for type in FORMAT_IDS.keys() - lacking:
        for case in decoder_cases(Goldens(), format_named(type), seed=0):
            if case.kind != "refused":
                kind = module.GGMLQuantizationType[type]
                values = getattr(module, decoder)(case.input.reshape(1, -1), kind)
                assert values.tobytes() == case.expected.tobytes(), (type, case.name)
