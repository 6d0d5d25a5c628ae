"""What llama.cpp would run wrongly is refused by name, before anything is written."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import REMOVE, TINY_LLAMA, configure, editing_weights
from family_goldens import small_model
from q8codec import DataError, Q8Error, convert_model
from q8codec.convert.description import read_description
from q8codec.convert.families import FAMILIES
from q8codec.convert.metadata import hyperparameters
from q8codec.files.gguf.writer import stored_entries
from q8codec.storage.locating import locate
from seeded_models import CASES
from support import normal

CLASSES = {name: family for family in FAMILIES for name in family.classes}
YARN = {"rope_type": "yarn", "factor": 4}
FULL, SLIDING = "full_attention", "sliding_attention"


def refusal(folder, **options):
    with pytest.raises(Q8Error) as caught:
        convert_model(folder, folder.parent / "out.gguf", **options)
    assert [path.name for path in folder.parent.iterdir()] == [folder.name]
    return str(caught.value)


def config_of(case):
    model_class, settings = CASES[case][:2]
    config = {"architectures": [model_class], "model_type": CLASSES[model_class].model_types[0]}
    if case == "gpt2":
        config |= {"n_embd": 64, "n_head": 4, "n_layer": 12, "n_positions": 256}
    return config | settings.get("text_config", settings)


def hyperparameters_in(folder):
    described = read_description(locate(folder).folder, str(folder))
    return hyperparameters(described.family, described.config)


def keys_of(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return stored_entries(hyperparameters_in(folder), False)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "t5"}, ['"t5"', "If llama.cpp runs", "qwen3", "`q8 quantize`"]),
        ({"model_type": "whisper"}, ["whisper.cpp"]),
        ({"model_type": REMOVE}, ["model type null", "LlamaForCausalLM"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["SequenceClassification"]),
        ({"rope_scaling": {"type": "ntk"}}, ['rope_type is "ntk"', "llama3"]),
        ({"configuration_files": ["config.5.0.0.json"]}, ["configuration_files"]),
        ({"hidden_act": "relu"}, ['hidden_act is "relu"', '"silu"']),
        ({"num_hidden_layers": 3}, ["no tensor 'layers.2."]),
        ({"num_hidden_layers": 1}, ["no place for tensor 'model.layers.1.", "8 more"]),
        ({"num_hidden_layers": 10**9}, ["num_hidden_layers", "512"]),
        ({"num_key_value_heads": 4}, ["k_proj", "(32, 64)", "num_key_value_heads*head_dim"]),
        ({"num_key_value_heads": 3}, ["must divide"]),
        ({"vocab_size": 400}, ["embed_tokens", "(320, 64)", "(400, 64)"]),
        ({"tie_word_embeddings": False}, ["no tensor 'lm_head.weight'"]),
        ({"attention_bias": True}, ["q_proj.bias"]),
        ({"hidden_size": "64"}, ['hidden_size is "64"', "whole number"]),
        ({"rms_norm_eps": float("nan")}, ["rms_norm_eps is NaN"]),
        ({"intermediate_size": REMOVE}, ["intermediate_size is missing"]),
        (
            {"quantization_config": {"quant_method": "awq"}, "model_type": "t5"},
            ["already quantized", "AWQ"],
        ),
    ],
)
def test_a_bad_config(folder, changes, words):
    configure(folder, changes)
    message = refusal(folder)
    assert [word for word in words if word not in message] == [], message


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"is_causal": False}),
        ("llama", {"is_causal": None}),
        ("llama", {"head_dim": 15}),
        ("llama", {"rope_parameters": {FULL: {"rope_theta": 500}}}),
        ("smollm3", {"no_rope_layer_interval": 3}),
        ("smollm3", {"no_rope_layers": [1] * 12}),
        ("smollm3", {"attention_bias": True}),
        ("mixtral", {"num_experts_per_tok": 13}),
        ("qwen2", {"rope_theta": None, "rope_scaling": YARN}),
        ("qwen2", {"hidden_size": 64, "head_dim": 32}),
        ("qwen3", {"attention_bias": True}),
        ("qwen3-moe", {"norm_topk_prob": False}),
        ("qwen3-moe", {"norm_topk_prob": None}),
        ("qwen3-moe", {"mlp_only_layers": [0]}),
        ("qwen3.5", {"linear_value_head_dim": 64}),
        ("qwen3.5", {"layer_types": [FULL] + ["linear_attention"] * 11}),
        ("gemma3", {"query_pre_attn_scalar": 64}),
        ("gemma3", {"attn_logit_softcapping": 50}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"layer_types": [FULL, SLIDING] * 6}),
        ("gemma3", {"layer_types": [SLIDING] * 12}),
        ("gemma3", {"rope_parameters": {"rope_type": "linear", "factor": 8}}),
        ("gemma3", {"rope_scaling": {"type": "linear", "factor": 8}}),
        ("gemma4", {"rope_parameters": {"rope_type": "proportional", "rope_theta": 500}}),
        ("gemma4-unified", {"hidden_size_per_layer_input": 32}),
        ("gemma4", {"num_kv_shared_layers": 5}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"per_layer_config": {"01": {"sliding_window": 4}}}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("bert", {"position_embedding_type": "relative_key"}),
        ("bert", {"is_causal": True}),
    ],
)
def test_a_setting_that_llama_cpp_would_ignore(tmp_path, case, changes):
    assert keys_of(config_of(case), tmp_path)
    with pytest.raises(DataError, match=f"config.json: {next(iter(changes))} is "):
        keys_of(config_of(case) | changes, tmp_path)


@pytest.mark.parametrize(
    ("case", "rope", "key"),
    [
        ("qwen2", YARN | {"beta_fast": 16}, "beta_fast"),
        ("qwen2", YARN | {"truncate": False}, "truncate"),
        ("qwen2", YARN | {"truncate": None}, "truncate"),
        ("qwen2", YARN | {"mscale": 1, "mscale_all_dim": 1}, "mscale_all_dim"),
        ("qwen2", {"rope_type": "llama3"}, "rope_type"),
        ("phi3", {"type": "su", "long_factor": [1], "short_factor": [1]}, "long_factor"),
        ("qwen3.5", {"mrope_section": [6, 1, 1]}, "mrope_section"),
        ("gemma3", {SLIDING: {"rope_type": "linear", "factor": 2}}, "rope_type"),
    ],
)
def test_rope_that_llama_cpp_would_get_wrong(tmp_path, case, rope, key):
    with pytest.raises(DataError, match=f"{key} is "):
        keys_of(config_of(case) | {"rope_parameters": rope}, tmp_path)


def test_gemma_3_caps_its_logits_only_without_vision(tmp_path):
    config, key = config_of("gemma3"), "gemma3.final_logit_softcapping"
    for model_type, is_capped in [("gemma3_text", True), ("gemma3", False)]:
        (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
        assert (key in hyperparameters_in(tmp_path)) == is_capped


def test_yarn_added_the_old_way_to_a_new_config_would_lose_the_base(tmp_path):
    config = config_of("qwen3") | {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN}
    with pytest.raises(DataError, match="hides the rope_theta"):
        keys_of(config, tmp_path)
    assert keys_of(config | {"rope_theta": 1e6}, tmp_path)


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("score.weight", normal(2, 64), "no place for tensor 'score.weight'"),
        ("model.layers.0.self_attn.q_proj.bias", normal(64), "no place for tensor"),
        ("norm.weight", normal(64), "are the same weight"),
        ("model.norm.weight", np.ones(64, np.int32), "is I32, not floating-point"),
        ("model.norm.weight", np.full(64, np.nan, np.float32), "NaN"),
        ("model.layers.1.self_attn.k_proj.weight", np.full((32, 64), np.inf, "f2"), "infinity"),
    ],
)
def test_a_bad_tensor(folder, name, values, words):
    with editing_weights(folder) as weights:
        weights[name] = values
    assert words in refusal(folder)


@pytest.mark.parametrize("name", ["other.safetensors", "../model.safetensors", "config.json", [1]])
def test_weights_that_the_config_names_and_the_folder_lacks(folder, name):
    configure(folder, {"transformers_weights": name})
    assert "transformers_weights" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "transposed"),
    [("qwen3.5", "conv1d.weight"), ("qwen3.5", "no tensor"), ("gpt2", "c_attn.weight")],
)
def test_weights_in_mlxs_layout(tmp_path, name, transposed):
    """Qwen3.5's norms have their 1 added too, which no shape shows."""
    folder = small_model(name, tmp_path)
    with editing_weights(folder, {"format": "mlx"}) as weights:
        for tensor in [tensor for tensor in weights if tensor.endswith(transposed)]:
            weights[tensor] = weights[tensor].swapaxes(-1, -2).copy()
    assert "was saved by MLX" in refusal(folder)


def test_a_value_that_float16_cannot_hold(folder):
    with editing_weights(folder) as weights:
        weights["model.embed_tokens.weight"][5, 7] = 1e5
    assert "(5, 7)" in refusal(folder, dtype="f16")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("config.json", "has no config.json"),
        ("tokenizer.json", "tokenizer"),
        ("model.safetensors", "has no safetensors"),
    ],
)
def test_a_missing_file(folder, name, words):
    (folder / name).unlink()
    assert words in refusal(folder)


def test_a_lora_adapter_beside_its_bases_config(folder):
    with editing_weights(folder) as weights:
        weights.clear()
        weights["base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"] = normal(8, 64)
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    assert "only a part of a LoRA adapter" in refusal(folder)


def test_the_config_is_refused_before_the_weights_are_opened(folder):
    (folder / "model.safetensors").write_text("not weights")
    configure(folder, {"rope_scaling": {"type": "ntk"}})
    assert "rope_type" in refusal(folder)


def test_lower_casing_that_the_tokenizer_does_not_do(folder):
    (folder / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    assert "do_lower_case is true" in refusal(folder)


@pytest.mark.parametrize("options", [{"dtype": "iq2_l"}, {"dtype": "f16", "method": "refined"}])
def test_bad_arguments(tmp_path, options):
    with pytest.raises(DataError, match=r"IQ2_L|not for F16"):
        convert_model(TINY_LLAMA, tmp_path / "out", **options)


WORDS = sorted(
    {key for family in FAMILIES for key in (*family.defaults, *family.requires)}
    | {key for case in CASES for key in config_of(case)}
    | {"rope_scaling", "rope_type", "type", "factor", "text_config", "attention_factor", "0", "11"}
    | {FULL, SLIDING, "yarn", "llama3", "longrope", "linear", "proportional"}
)
EDGES = [None, True, False, 0, 1, 2, 3, -1, 0.5, 2**31 - 1, 10**400, 1e38, 1e-37, float("nan")]
VALUES = st.recursive(
    st.sampled_from(EDGES) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=4,
)


@pytest.mark.slow
@settings(max_examples=300)
@given(st.sampled_from(list(CASES)), st.data())
def test_any_config_gives_keys_or_a_clear_error(tmp_path_factory, case, data):
    config = json.loads(json.dumps(config_of(case)))
    part = data.draw(st.sampled_from([config, config.get("rope_parameters", config)]))
    part |= data.draw(st.dictionaries(st.sampled_from([*part, *WORDS]), VALUES, max_size=2))
    with suppress(Q8Error):
        assert keys_of(config, tmp_path_factory.getbasetemp())
