"""What llama-quantize makes of a real model with outliers must pass, and its damage must fail."""

import shutil

import numpy as np
import pytest

import llama_cpp
from q8codec import convert_model, open_gguf, verify_model
from q8codec.formats.registry import format_named
from support import ROOT

pytestmark = [pytest.mark.llama, pytest.mark.download]


@pytest.fixture(scope="module")
def imatrix(smollm_gguf, tmp_path_factory):
    path = tmp_path_factory.mktemp("imatrix") / "imatrix.gguf"
    text = ROOT / "spec/q8_0.md"
    llama_cpp.run(
        "llama-imatrix", "-m", smollm_gguf, "-f", text, "-o", path, "-c", 128, "--chunks", 2
    )
    return path


def with_one_scale_divided(path, dest, name):
    """That of the block with the tensor's largest weight, by 16."""
    with open_gguf(path) as model:
        tensor = model.tensors[name]
        format, stored = format_named(tensor.type), tensor.raw.tobytes()
        block = np.abs(tensor.decode()).argmax() // format.block_values
    offset = path.read_bytes().index(stored) + int(block) * format.block_bytes
    np.memmap(shutil.copy(path, dest), format.dtype, "r+", offset, (1,))["scale"] /= 16
    return dest


@pytest.mark.parametrize(
    ("build", "mix", "weighted"),
    [("llama", "Q4_K_M", True), ("native", "Q4_K_M", False), ("native", "Q4_0", True)],
)
def test_llama_quantizes_files(smollm_gguf, imatrix, tmp_path, build, mix, weighted):
    model, given = tmp_path / "m", imatrix if weighted else None
    options = ["--imatrix", imatrix] * weighted
    llama_cpp.run("llama-quantize", *options, smollm_gguf, model, mix, build=build)
    report = verify_model(model, smollm_gguf, imatrix=given, require_runnable=True)
    assert report.failures == []
    assert report.exact or build == "native"
    assert verify_model(model).notes == []

    assert verify_model(model, smollm_gguf).verdict == ("no verdict" if weighted else "ok")

    name = "blk.11.ffn_down.weight"
    damaged = with_one_scale_divided(model, tmp_path / "damaged", name)
    (failure,) = verify_model(damaged, smollm_gguf, imatrix=given).failures
    assert failure.startswith(f"tensor {name!r}: 1 of its")


def test_float32_weights_through_f16_and_a_fused_build(tmp_path):
    source, half, model = "hf://openai-community/gpt2", tmp_path / "f16.gguf", tmp_path / "m"
    convert_model(source, half, dtype="f16")
    llama_cpp.run("llama-quantize", half, model, "Q3_K_M", build="native")
    report = verify_model(model, source, require_runnable=True)
    assert report.failures == []
    assert {tensor.through for tensor in report.tensors if tensor.check} == {"F16"}
