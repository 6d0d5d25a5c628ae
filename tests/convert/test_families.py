"""Every family beside llama.cpp's converter, and in llama.cpp beside transformers."""

import json
import shutil

import numpy as np
import pytest

import llama_runtime
import q8codec
import reference_convert
import seeded_models
from gguf_contents import model_keys, tensors_of
from q8codec.convert.families import FAMILIES
from seeded_models import CASES, relative_error
from tokenizer_folders import editing

pytestmark = [pytest.mark.llama, pytest.mark.torch, pytest.mark.filterwarnings("default")]
each_case = pytest.mark.parametrize("name", CASES)
each_build = pytest.mark.parametrize("build", llama_runtime.BUILDS)

TOKENS = np.random.default_rng(0).integers(3, 300, 40).tolist()
UNQUANTIZED = [(name, dtype) for name in ("mixtral", "gpt2") for dtype in ("bf16", "f16", "f32")]
# Keys on which q8codec departs from llama.cpp's converter: (theirs, ours). In each case, a test
# below shows that llama.cpp then agrees with transformers.
DEPARTURES = {
    "mistral-window": {"context_length": (256, 48)},
    "llama-longrope": {
        "rope.scaling.original_context_length": (None, 256),
        "rope.scaling.attn_factor": (None, pytest.approx(np.sqrt(1 + 3 / 8))),
    },
    "gemma3-period": {"attention.sliding_window_pattern": (None, 4)},
    "qwen3.5-yarn": {"full_attention_interval": (4, 3)},
    "qwen3-attention-factor": {
        "rope.scaling.yarn_attn_factor": (pytest.approx(1.4), None),
        "rope.scaling.attn_factor": (None, pytest.approx(1.4 / (1 + 0.1 * np.log(4)))),
    },
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds each case's folder, and the files that both converters make of it."""
    root, jobs = tmp_path_factory.mktemp("families"), []
    for name, case in CASES.items():
        seeded_models.save(case, root / name)
    for name, dtype in [*((name, "q8_0") for name in CASES), *UNQUANTIZED]:
        # The converter cannot read Mixtral's stacks, so it gets the same weights apart.
        source = root / ("mixtral" if name == "mixtral-stacks" else name)
        options = ["--no-mtp"] * (name == "qwen3.5-yarn")  # it has no draft layer
        dest = root / f"{name}.theirs.{dtype}.gguf"
        jobs.append(reference_convert.job(source, dest, dtype, *options))
    reference_convert.convert(jobs)
    return root


def ours(root, name, dtype):
    path = root / f"{name}.ours.{dtype}.gguf"
    if not path.exists():
        q8codec.convert_model(root / name, path, dtype=dtype)
    return path


def run(path, build, name, tokens=TOKENS, **options):
    with llama_runtime.opened(path, build=build) as model:
        return model.embeddings(tokens) if CASES[name].pooling else model.logits(tokens, **options)


def test_every_family_has_a_case(root):
    types = {json.loads((root / name / "config.json").read_bytes())["model_type"] for name in CASES}
    assert all(types.intersection(family.model_types) for family in FAMILIES)


@pytest.mark.parametrize(("name", "dtype"), [*((name, "q8_0") for name in CASES), *UNQUANTIZED])
def test_tensors_have_the_bytes_of_llama_cpps_converter(root, name, dtype):
    found, expected = (
        tensors_of(ours(root, name, dtype)),
        tensors_of(root / f"{name}.theirs.{dtype}.gguf"),
    )
    if name == "llama-longrope":  # the converter loses these
        del found["rope_factors_long.weight"], found["rope_factors_short.weight"]
    assert found.keys() == expected.keys()
    assert dtype.upper() in {kind for kind, _ in found.values()}
    for key, (kind, data) in found.items():
        assert (kind, data.shape) == (expected[key][0], expected[key][1].shape), key
        if key.endswith(("rope_freqs.weight", "ssm_a")):  # PyTorch rounds pow and exp otherwise
            np.testing.assert_allclose(data, expected[key][1], rtol=1e-6)
        elif name == "gemma3" and key.endswith("norm.weight"):  # it adds their 1 in float16
            assert np.array_equal(data.astype(np.float16), expected[key][1])
        else:
            assert data.tobytes() == expected[key][1].tobytes(), key


@each_case
def test_keys_agree_with_llama_cpps_converter(root, name):
    theirs, mine = (
        model_keys(root / f"{name}.theirs.q8_0.gguf"),
        model_keys(ours(root, name, "q8_0")),
    )
    pairs = {key: (theirs.get(key), mine.get(key)) for key in theirs | mine}
    assert {key: pair for key, pair in pairs.items() if pair[0] != pair[1]} == DEPARTURES.get(
        name, {}
    )


@each_case
def test_llama_cpp_computes_what_transformers_does(root, name):
    expected = seeded_models.run_in_transformers(root / name, TOKENS, CASES[name].pooling)
    # ggml takes GELU from a table of float16.
    allowed = 3e-3 if name.startswith(("gemma", "gpt2", "bert", "roberta", "xlm")) else 2e-5
    for build in llama_runtime.BUILDS:
        assert relative_error(run(ours(root, name, "f32"), build, name), expected) < allowed


@each_case
def test_q8_0_stays_close_to_transformers(root, name, tmp_path):
    """Every expert is used, since rounding would send tokens to others and so hide a mistake."""
    folder = shutil.copytree(root / name, tmp_path / name)
    with editing(folder / "config.json") as whole:
        config = whole.get("text_config", whole)
        for key in ("num_experts_per_tok", "top_k_experts"):
            if config.get(key):
                config[key] = seeded_models.EXPERTS["num_experts"]
    expected = seeded_models.run_in_transformers(folder, TOKENS, CASES[name].pooling)
    for build in llama_runtime.BUILDS:
        found = run(ours(tmp_path, name, "q8_0"), build, name)
        # With random weights, Qwen3.5's recurrence magnifies rounding.
        assert relative_error(found, expected) < (0.22 if name.startswith("qwen3.5") else 0.15)


@each_case
def test_verify_pairs_both_converters_files_with_the_source(root, name):
    assert q8codec.verify_model(ours(root, name, "q8_0"), root / name, require_exact=True).ok
    report = q8codec.verify_model(root / f"{name}.theirs.q8_0.gguf", root / name)
    assert {tensor.status for tensor in report.tensors} <= {"exact", "equal", "close"}
    # That file has no tokenizer, and nothing keeps its name from turning on Phi-3's stripping.
    # Where else it departs from ours, other than in the window, it is wrong.
    of_tokenizer = ("key 'tokenizer.", "key 'general.name'")
    failures = [failure for failure in report.failures if not failure.startswith(of_tokenizer)]
    assert bool(failures) == (name in DEPARTURES.keys() - {"mistral-window"}), failures


@each_build
@pytest.mark.parametrize("name", ["phi3-longrope", "llama-longrope"])
def test_longrope_past_the_original_context(root, name, build):
    tokens = TOKENS * 8
    expected = seeded_models.run_in_transformers(root / name, tokens)
    assert relative_error(run(ours(root, name, "f32"), build, name, tokens), expected) < 1e-4


# b8224 has no Gemma 4, no draft layers, no LongRoPE in a Llama, and one period for Gemma 3.
NEWER_THAN_B8224 = ("qwen3.5", "qwen3.5-moe", "llama-longrope", "gemma3-period")


@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in NEWER_THAN_B8224 and "gemma4" not in name]
)
def test_an_older_llama_cpp_computes_the_same(root, name):
    older, usual = (run(ours(root, name, "f32"), build, name) for build in ("b8224", "b9222"))
    assert relative_error(older, usual) < 2e-5


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_without_its_draft_layer_a_model_runs_in_every_build(root, name, tmp_path):
    q8codec.convert_model(root / name, tmp_path / "out.gguf", dtype="f32", draft=False)
    expected = seeded_models.run_in_transformers(root / name, TOKENS)
    for build in ("b8224", "b9222", "newer"):
        assert relative_error(run(tmp_path / "out.gguf", build, name), expected) < 2e-5


# Its loader passes over the settings that the other cases have, whichever converter wrote them.
@pytest.mark.parametrize(
    "name", ["llama", "mistral-window", "qwen2", "qwen3.5", "qwen3.5-moe", "phi3"]
)
def test_transformers_loads_the_same_model_from_the_file(root, name):
    import torch
    from transformers import AutoModelForCausalLM

    file = ours(root, name, "f32").name
    model = AutoModelForCausalLM.from_pretrained(root, gguf_file=file, dtype=torch.float32)
    found = model(torch.tensor([TOKENS])).logits[0].detach().numpy()
    assert relative_error(found, seeded_models.run_in_transformers(root / name, TOKENS)) < 2e-5


def test_a_window_that_llama_cpp_ignores_matters_only_past_the_context_length(root):
    name, tokens = "mistral-window", TOKENS * 2
    expected = seeded_models.run_in_transformers(root / name, tokens)
    found = run(ours(root, name, "f32"), "newer", name, tokens)
    assert relative_error(found[:48], expected[:48]) < 2e-5
    assert relative_error(found[48:], expected[48:]) > 0.05
