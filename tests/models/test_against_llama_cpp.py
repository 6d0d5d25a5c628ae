"""Against the live llama.cpp, on a real model."""

import filecmp
import struct

import numpy as np
import pytest

import generate
import llama_cpp
import smollm
from q8codec import (
    check,
    decode,
    dequantize_model,
    encode,
    open_gguf,
    quantize_model,
    verify_model,
    write_gguf,
)
from support import ROOT, TINY, raw_gguf

pytestmark = pytest.mark.llama


def assert_same_as_llama_quantize(source, folder):
    llama_cpp.run("llama-quantize", source, folder / "theirs.gguf", "Q8_0")
    quantize_model(source, folder / "ours.gguf")
    assert filecmp.cmp(folder / "ours.gguf", folder / "theirs.gguf", shallow=False)
    assert verify_model(folder / "theirs.gguf", source).exact


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    for large in tmp_path.glob("*.gguf"):
        large.unlink()


@pytest.mark.download
def test_the_fixtures_are_what_llama_cpp_makes_today(tmp_path):
    generate.generate(tmp_path)
    for name in ("codec/manifest.json", "models/manifest.json"):
        assert (tmp_path / name).read_text() == (ROOT / "fixtures" / name).read_text()


@pytest.mark.download
def test_every_tensor_of_smollm2():
    squares = np.zeros(2)
    for x in smollm.weights().values():
        packed = llama_cpp.quantize(x)
        assert np.array_equal(encode(x), packed)
        assert np.array_equal(decode(packed), llama_cpp.dequantize(packed))
        squares += [
            check(x, data).rmse ** 2 * x.size for data in (packed, encode(x, method="refined"))
        ]
    assert np.sqrt(squares[1] / squares[0]) < 0.9


@pytest.mark.download
@pytest.mark.parametrize("dtype", smollm.DTYPES)
def test_smollm2_is_byte_identical(folder, dtype):
    assert_same_as_llama_quantize(smollm.write_gguf(folder / "in.gguf", dtype), folder)


@pytest.mark.download
def test_smollm2_from_shards(folder, smollm_gguf):
    options = "--split-max-tensors", 100, "--no-tensor-first-split"
    llama_cpp.run("llama-gguf-split", *options, smollm_gguf, folder / "in")
    first = min(folder.glob("in-*"))
    assert_same_as_llama_quantize(first, folder)
    llama_cpp.run("llama-quantize", "--keep-split", first, folder / "kept.gguf", "Q8_0")
    ours = quantize_model(first, folder / "our-kept.gguf", keep_split=True).outputs
    for pair in zip(ours, sorted(folder.glob("kept-*")), strict=True):
        assert filecmp.cmp(*pair, shallow=False)


@pytest.mark.download
@pytest.mark.parametrize("step", ["reference", "refined", "dequantized"])
def test_llama_cpp_generates_text(folder, smollm_gguf, step):
    model = folder / "q8.gguf"
    quantize_model(smollm_gguf, model, method="refined" if step == "refined" else "reference")
    if step == "dequantized":
        (model,) = dequantize_model(model, folder / "f16.gguf", dtype="f16").outputs
    options = "-n", 6, "--temp", 0, "-no-cnv", "-c", 64
    assert (
        "Paris"
        in llama_cpp.run(
            "llama-completion", "-m", model, "-p", "The capital of France is", *options
        ).stdout
    )


def test_version_2_and_odd_bools(folder):
    with open_gguf(TINY) as f:
        pairs = [(k, struct.pack("<I", v.type) + v.data) for k, v in f.metadata.stored.items()]
        tensors = [(t.name, t.shape, t.type.id, t.raw.tobytes()) for t in f.tensors.values()]
    pairs += [("flag", struct.pack("<IB", 7, 2)), ("none", struct.pack("<IIQ", 9, 5, 0))]
    assert_same_as_llama_quantize(raw_gguf(folder / "in.gguf", tensors, pairs, version=2), folder)


def test_ggml_reads_what_write_gguf_writes(folder):
    x = np.ones((3, 32), "f4")
    metadata = {"general.alignment": 128, "words": ["a"], "none": [], "half": 0.5}
    write_gguf(folder / "m.gguf", {"packed": encode(x), "plain": x, "ints": np.arange(3)}, metadata)
    assert llama_cpp.loads(folder / "m.gguf")
