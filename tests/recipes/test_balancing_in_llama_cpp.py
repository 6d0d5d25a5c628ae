"""A balanced model computes what the plain one does, in llama.cpp, for every listed family."""

import numpy as np
import pytest

import llama_runtime
import seeded_models
from checkpoints import rewritten
from importances import uneven_sums, write_imatrix
from q8codec import convert_model, open_gguf, quantize_model
from q8codec.llama_cpp.channels import LINKS
from seeded_models import CASES, relative_error

pytestmark = [pytest.mark.llama, pytest.mark.torch, pytest.mark.filterwarnings("default")]

TOKENS = np.random.default_rng(0).integers(3, 300, 40).tolist()
MODELS = {
    "gemma3": ["gemma3"],
    "gemma4": ["gemma4", "gemma4-moe", "gemma4-unified"],
    "gpt2": ["gpt2"],
    "llama": ["llama", "llama-3", "llama-biases", "llama-longrope", "mixtral"],
    "phi3": ["phi3"],
    "qwen2": ["qwen2"],
    "qwen3": ["qwen3", "qwen3-embedding", "qwen3-reranker"],
    "qwen35": ["qwen3.5"],
    "qwen35moe": ["qwen3.5-moe"],
    "qwen3moe": ["qwen3-moe"],
    "smollm3": ["smollm3"],
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Gives the F32 file of a seeded model."""
    root = tmp_path_factory.mktemp("plain")

    def path_of(name):
        if not (path := root / name / "plain.gguf").exists():
            convert_model(seeded_models.save(CASES[name], root / name), path, dtype="f32")
        return path

    return path_of


def balanced(path, folder, spread=3.0, kind="F32"):
    matrix = write_imatrix(folder / "imatrix.gguf", uneven_sums(path, spread))
    return quantize_model(path, folder / "even.gguf", type=kind, imatrix=matrix, balance=True)


def results(path, build, has_logits=True):
    with llama_runtime.opened(path, build=build) as model:
        if not has_logits:
            return [model.embeddings(TOKENS)]
        return [model.logits(TOKENS), model.embeddings(TOKENS, pooled=False)]


def require_same_results(before, after, name, builds=llama_runtime.BUILDS):
    # ggml takes GELU from a table of float16, which magnifies the last bit of its input.
    allowed = 2e-3 if name.startswith(("gemma", "gpt2")) else 2e-5
    for build in builds:
        pairs = (results(path, build, not CASES[name].pooling) for path in (after, before))
        assert max(map(relative_error, *pairs)) < allowed


@pytest.mark.parametrize(
    ("architecture", "name"), [(each, name) for each in LINKS for name in MODELS[each]]
)
def test_logits_and_embeddings_stay_the_same(plain, architecture, name, tmp_path):
    (path,) = balanced(plain(name), tmp_path).outputs
    require_same_results(plain(name), path, name)
    with open_gguf(plain(name)) as before, open_gguf(path) as after:
        assert after.metadata["general.architecture"] == architecture
        same = [n for n in uneven_sums(path) if (before.tensors[n][:] == after.tensors[n][:]).all()]
    left = {"gemma4": {"attn_output", "inp_gate", "proj", "ffn_gate_inp"}, "gpt2": {"ffn_down"}}
    assert {name.split(".")[2] for name in same} <= left.get(architecture, set())


@pytest.mark.parametrize(
    ("name", "whole", "parts"),
    [
        ("qwen3.5-moe", "ffn_gate_up_exps.weight", ["ffn_gate_exps", "ffn_up_exps"]),
        ("qwen3.5", "attn_qkv_gate.weight", ["attn_qkv", "attn_gate"]),
        ("qwen3.5", "ssm_beta_alpha.weight", ["ssm_beta", "ssm_alpha"]),
        ("qwen2", "attn_qkv.weight", ["attn_q", "attn_k", "attn_v"]),
    ],
)
def test_tensors_that_other_converters_join(plain, name, whole, parts, tmp_path):
    joined, gone = {}, []
    with open_gguf(plain(name)) as model:
        for layer in range(12):
            for end in (".weight", ".bias"):
                names = [f"blk.{layer}.{part}{end}" for part in parts]
                if names[0] in model.tensors:
                    values = [model.tensors[each][:] for each in names]
                    axis = -2 if end == ".weight" else 0
                    joined[f"blk.{layer}.{whole}".replace(".weight", end)] = np.concatenate(
                        values, axis
                    )
                    gone += names
    source = rewritten(plain(name), without=gone, tensors=joined).replace(tmp_path / "joined.gguf")
    (path,) = balanced(source, tmp_path).outputs
    require_same_results(source, path, name, ["newer"])
