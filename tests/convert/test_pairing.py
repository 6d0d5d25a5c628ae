"""`verify` and `diff`, between a converted file and its Hugging Face source."""

import numpy as np
import pytest

import q8codec
from checkpoints import TINY_LLAMA, TINY_LLAMA_Q8, configure, editing_weights
from q8codec import DataError, verify_model
from tokenizer_folders import CONTROL, NORMAL, USER_DEFINED, tiny


@pytest.fixture
def converted(tmp_path):
    return q8codec.convert_model(TINY_LLAMA, tmp_path / "out.gguf").outputs[0]


def rewritten(path, keys=None, without=()):
    with q8codec.open_gguf(path) as model:
        metadata = {k: v for k, v in model.metadata.items() if k not in without} | (keys or {})
        tensors = {name: t for name, t in model.tensors.items() if name not in without}
        q8codec.write_gguf(path.with_name("other.gguf"), tensors, metadata)
    return path.with_name("other.gguf")


def test_every_tensor_is_proved(q8, converted):
    report = q8("verify", converted, "--source", TINY_LLAMA, "--require-exact", "--json")
    assert (report.status, len(report.json["tensors"]), report.json["notes"]) == (0, 21, [])


def test_the_tensors_and_hyperparameters_of_llama_cpps_converter_pass():
    report = verify_model(TINY_LLAMA_Q8, TINY_LLAMA)
    assert sum(tensor.status == "exact" for tensor in report.tensors) == 15
    # That file was made without a tokenizer.
    assert {failure.split(".")[0] for failure in report.failures} == {"key 'tokenizer"}


def test_rows_in_the_checkpoints_order_fail(folder, converted):
    with editing_weights(folder) as weights:
        name = "model.layers.1.self_attn.k_proj.weight"
        weights[name] = weights[name].reshape(2, 8, 2, 64).swapaxes(1, 2).reshape(32, 64)
    (failure,) = verify_model(converted, folder).failures
    assert "blk.1.attn_k.weight" in failure


@pytest.mark.parametrize(
    "name",
    [
        "rope_freqs.weight",
        "blk.1.ffn_up.weight",
        "llama.rope.freq_base",
        "tokenizer.ggml.merges",
        "tokenizer.ggml.token_type",
        "tokenizer.ggml.pre",
    ],
)
def test_a_lost_tensor_or_key_fails(converted, name):
    (failure,) = verify_model(rewritten(converted, without=[name]), TINY_LLAMA).failures
    assert name in failure


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "qwen2"),
        ("llama.rope.freq_base", 10_000.0),
        ("llama.rope.scaling.factor", 2.0),
        ("llama.attention.head_count_kv", np.uint32(4)),
        ("tokenizer.ggml.pre", "qwen2"),
        ("tokenizer.ggml.eos_token_id", np.uint32(7)),
        ("tokenizer.ggml.tokens", ["a"] * 320),
    ],
)
def test_a_key_that_makes_another_model_fails(converted, key, value):
    failures = verify_model(rewritten(converted, {key: value}), TINY_LLAMA).failures
    assert any(key in failure for failure in failures)


def test_other_rope_settings_fail(folder, converted):
    rope = {"rope_type": "llama3", "factor": 8.01, "low_freq_factor": 1, "high_freq_factor": 4}
    configure(folder, {"rope_scaling": rope | {"original_max_position_embeddings": 64}})
    (failure,) = verify_model(converted, folder).failures
    assert "rope_freqs.weight" in failure


def with_tokenizer(kind, folder, **settings):
    config = (folder / "config.json").read_bytes()
    tiny(kind, folder, **settings)
    (folder / "config.json").write_bytes(config)
    return q8codec.convert_model(folder, folder.parent / "out.gguf").outputs[0]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("byte-level", "add_bos_token"),
        ("byte-level", "add_eos_token"),
        ("always", "add_bos_token"),
        ("always", "add_space_prefix"),
        ("wordpiece", "normalizer.lowercase"),
        ("wordpiece", "normalizer.strip_accents"),
    ],
)
def test_a_flag_that_changes_the_tokens_fails(folder, kind, name):
    path, key = with_tokenizer(kind, folder), f"tokenizer.ggml.{name}"
    with q8codec.open_gguf(path) as model:
        flipped = {key: not model.metadata[key]}
    (failure,) = verify_model(rewritten(path, flipped), folder).failures
    assert key in failure
    assert verify_model(rewritten(path, without=[key]), folder).ok


def test_ids_that_are_llama_cpps_defaults_may_be_absent(folder):
    keys = ["tokenizer.ggml.bos_token_id", "tokenizer.ggml.eos_token_id"]
    assert verify_model(rewritten(with_tokenizer("always", folder), without=keys), folder).ok


def test_a_lost_flag_fails_where_llama_cpps_default_is_wrong(folder):
    path = with_tokenizer("always", folder, around="$A")
    lost = rewritten(path, without=["tokenizer.ggml.add_bos_token"])
    (failure,) = verify_model(lost, folder).failures
    assert "add_bos_token" in failure


@pytest.mark.parametrize(
    ("name", "token", "value", "fails"),
    [
        ("token_type", "</s>", NORMAL, True),
        ("token_type", "hello", CONTROL, True),
        ("token_type", "</s>", USER_DEFINED, False),
        ("token_type", "[PAD319]", NORMAL, False),
        ("scores", "hello", -1000, True),
        ("scores", "</s>", 0, False),
    ],
)
def test_the_type_or_score_of_one_token(folder, name, token, value, fails):
    path, key = with_tokenizer("always", folder), f"tokenizer.ggml.{name}"
    with q8codec.open_gguf(path) as model:
        values = np.array(model.metadata[key], np.float32 if name == "scores" else np.int32)
        values[model.metadata["tokenizer.ggml.tokens"].index(token)] = value
    failures = verify_model(rewritten(path, {key: values}), folder).failures
    assert [key in failure for failure in failures] == [True] * fails


def test_an_unknown_family_is_named(folder, converted):
    configure(folder, {"model_type": "olmo"})
    with pytest.raises(DataError, match="olmo"):
        verify_model(converted, folder)


def test_diff(tmp_path, converted):
    wide = q8codec.convert_model(TINY_LLAMA, tmp_path / "bf16.gguf", dtype="bf16").outputs[0]
    for pair in [(TINY_LLAMA, converted), (converted, TINY_LLAMA)]:
        report = q8codec.diff_models(*pair)
        assert (report.metadata, report.only_in_a, report.only_in_b) == ([], [], [])
        assert 40 < report.total.snr_db < 50
    assert q8codec.diff_models(TINY_LLAMA, wide).total.max_error == 0
