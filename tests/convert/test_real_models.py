"""Real checkpoints, from their address to llama.cpp's output."""

import shutil

import numpy as np
import pytest
from huggingface_hub import snapshot_download

import llama_cpp
import llama_runtime
import q8codec
import reference_convert
import seeded_models
import smollm
from checkpoints import editing_weights
from gguf_contents import model_keys, tensors_of

pytestmark = [
    pytest.mark.llama,
    pytest.mark.torch,
    pytest.mark.download,
    pytest.mark.filterwarnings("default"),
]
REPOSITORIES = {
    "smollm": smollm.NAME,
    "gpt2": "openai-community/gpt2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}
TEXT = "In 1889, the Eiffel Tower wasn't yet loved:  a “black chimney” — très laid."
each_model = pytest.mark.parametrize("name", REPOSITORIES)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("real"), []
    for name, repository in REPOSITORIES.items():
        files = ["*.json", "*.txt", "model.safetensors"]
        folder = snapshot_download(repository, allow_patterns=files, ignore_patterns=["onnx/*"])
        (root / name).symlink_to(folder)
        q8codec.convert_model(f"hf://{repository}", root / f"{name}.gguf")
    # llama.cpp's converter stops at GPT-2's attention masks.
    with editing_weights(shutil.copytree(root / "gpt2", root / "gpt2-bare")) as weights:
        for layer in range(12):
            del weights[f"h.{layer}.attn.bias"]
    for name in REPOSITORIES:
        source = root / ("gpt2-bare" if name == "gpt2" else name)
        jobs.append(reference_convert.job(source, root / f"{name}.theirs.gguf", tokenizer=True))
    reference_convert.convert(jobs)
    yield root
    for path in [*root.glob("*.gguf"), root / "gpt2-bare/model.safetensors"]:
        path.unlink()


@each_model
def test_the_file_is_what_llama_cpps_converter_writes(root, name):
    ours, theirs = root / f"{name}.gguf", root / f"{name}.theirs.gguf"
    found, expected = tensors_of(ours), tensors_of(theirs)
    assert found.keys() == expected.keys()
    for key, (kind, data) in found.items():
        assert kind == expected[key][0], key
        assert np.array_equal(data, expected[key][1]), key
    assert model_keys(ours) == model_keys(theirs)


@each_model
@pytest.mark.parametrize("ending", ["gguf", "theirs.gguf"])
def test_verify_proves_every_tensor(root, name, ending):
    address = f"hf://{REPOSITORIES[name]}"
    report = q8codec.verify_model(root / f"{name}.{ending}", address, require_exact=True)
    assert report.failures == []
    assert {tensor.status for tensor in report.tensors} == {"exact", "equal"}


@each_model
def test_llama_cpp_agrees_with_transformers(root, name):
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(root / name)(TEXT).input_ids
    pooling = "mean" if name == "minilm" else None
    expected = seeded_models.run_in_transformers(root / name, tokens, pooling)
    q8codec.convert_model(root / name, root / "f32.gguf", dtype="f32", force=True)
    for path, allowed in [(root / "f32.gguf", 2e-3), (root / f"{name}.gguf", 0.06)]:
        for build in llama_runtime.BUILDS:
            with llama_runtime.Model(path, build=build) as model:
                assert model.tokenize(TEXT) == tokens
                found = model.embeddings(tokens) if pooling else model.logits(tokens)
            assert seeded_models.relative_error(found, expected) < allowed


@pytest.mark.parametrize("build", llama_runtime.BUILDS)
def test_smollm_chats(root, build):
    from transformers import AutoTokenizer

    chat = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
    with llama_runtime.Model(root / "smollm.gguf", build=build) as model:
        prompt = AutoTokenizer.from_pretrained(root / "smollm").apply_chat_template(
            chat, chat_template=model.chat_template(), add_generation_prompt=True, tokenize=False
        )
        reply = model.generate(model.tokenize(prompt), 60)
        assert model.text(reply).startswith("The capital of France is Paris.")
    assert len(reply) < 60  # it stopped by itself


def test_llama_quantize_takes_the_unquantized_file(root):
    q8codec.convert_model(root / "smollm", root / "bf16.gguf", dtype="bf16")
    for kind in ("Q8_0", "Q4_0"):
        llama_cpp.run("llama-quantize", root / "bf16.gguf", root / f"{kind}.gguf", kind)
        report = q8codec.verify_model(root / f"{kind}.gguf", root / "smollm")
        assert (report.failures, report.exact) == ([], True)
