"""fixtures/README.md is true: the files are read here from its words alone."""

import hashlib
import json
import re

import numpy as np
import pytest

from q8codec import DataError, decode, encode
from q8codec.formats.registry import encoders_of, format_named
from support import MODELS, ROOT

FIXTURES = ROOT / "fixtures"
PAGE = (FIXTURES / "README.md").read_text("utf-8")
MANIFEST = json.loads((FIXTURES / "codec/manifest.json").read_text())
CASES = re.findall(r"^\| `(\w+)` \| (\w+) \| (\d+) \|", PAGE, re.M)


def section(title):
    return PAGE.split(f"## {title}\n")[1].split("\n## ")[0]


def read(name):
    return (FIXTURES / "codec" / name).read_bytes()


def widened(case, dtype):
    data = read(f"{case}.input")
    if dtype == "bfloat16":
        return (np.frombuffer(data, "<u2").astype("u4") << 16).view("f4")
    return np.frombuffer(data, {"float32": "<f4", "float16": "<f2"}[dtype]).astype("f4")


def test_the_page_names_every_key_case_and_file():
    assert set(re.findall(r"^\| `([^`]+)`", section("manifest.json"), re.M)) == set(MANIFEST)
    assert {case: dtype for case, dtype, _ in CASES} == {
        case: dtype or "none" for case, dtype in MANIFEST["input_dtypes"].items()
    }
    files = {f"{case}.{end}" for case, _, _ in CASES for end in ("q8", "decoded")}
    files |= {f"{case}.input" for case, dtype, _ in CASES if dtype != "none"}
    files |= {f"{type}.{end}" for type in MANIFEST["types"] for end in ("blocks", "decoded")}
    files |= {
        f"{type}.{'weighted' if encoder.weights else 'encoded'}"
        for type in MANIFEST["encoders"]
        for encoder in encoders_of(type)
    }
    files |= {f"{type}.encoded" for type in MANIFEST["encoders"]}  # with ones, if it needs some
    files |= {"encoders.input", "encoders.importance"}
    assert {path.name for path in (FIXTURES / "codec").iterdir()} == files | {"manifest.json"}
    assert MANIFEST["sha256"] == {name: hashlib.sha256(read(name)).hexdigest() for name in files}


@pytest.mark.parametrize(("case", "dtype", "blocks"), CASES)
def test_q8_0_cases(case, dtype, blocks):
    packed = read(f"{case}.q8")
    assert len(packed) == 34 * int(blocks)
    assert decode(packed).astype("<f4").tobytes() == read(f"{case}.decoded")
    assert dtype == "none" or encode(widened(case, dtype)).tobytes() == packed


def test_the_count_of_undefined_blocks():
    d = np.abs(widened("small_scales", "float32")).reshape(-1, 32).max(axis=1) / np.float32(127)
    with np.errstate(all="ignore"):
        undefined = (d != 0) & np.isinf(1 / d)
    assert f"In {undefined.sum()} blocks of `small_scales`" in PAGE
    assert not np.frombuffer(read("small_scales.q8"), "u1").reshape(-1, 34)[undefined].any()


@pytest.mark.parametrize("type", ["Q4_K", "MXFP4", "F8_E4M3"])
def test_other_types_and_their_digests(type):
    assert decode(read(f"{type}.blocks"), type=type).tobytes() == read(f"{type}.decoded")
    size, results = format_named(type).block_bytes, []
    data = hashlib.shake_128(type.encode("ascii")).digest(MANIFEST["random_blocks"] * size)
    for start in range(0, len(data), size):
        try:
            results.append(decode(data[start : start + size], type=type).tobytes())
        except DataError:
            results.append(b"refused")
    assert hashlib.sha256(b"".join(results)).hexdigest() == MANIFEST["types"][type]


def test_the_models():
    manifest = json.loads((MODELS / "manifest.json").read_text())
    patterns = re.findall(r"`([\w?-]+\.(?:gguf|json))`", section("models/"))
    assert set(manifest) == {"llama.cpp", "sha256"}
    assert set(manifest["sha256"]) == {path.name for p in patterns for path in MODELS.glob(p)}


def test_the_examples_array_is_the_golden_input():
    array = np.load(FIXTURES / "arrays/smollm2.npy")
    assert array.shape == (32, 576)
    assert array.tobytes() == widened("smollm2", "bfloat16").tobytes()
