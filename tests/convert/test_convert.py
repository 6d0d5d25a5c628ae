"""The command and the call, on a tiny Llama. These need neither PyTorch nor llama.cpp."""

import json

import numpy as np
import pytest

import q8codec
from checkpoints import REMOVE, TINY_LLAMA, TINY_LLAMA_Q8, configure, editing_weights
from family_goldens import contents, small_model
from fuzz_imatrix import dat_bytes
from gguf_contents import model_keys, tensors_of
from q8codec import DataError, convert_model
from seeded_models import pooled
from support import normal, python
from tokenizer_folders import editing


def converted(folder, **options):
    path = folder.parent / "out.gguf"
    convert_model(folder, path, force=True, **options)
    return path.read_bytes()


def test_the_bytes_and_keys_are_those_of_llama_cpps_converter(q8, tmp_path):
    assert q8("convert", TINY_LLAMA, "out.gguf").status == 0
    found, expected = tensors_of(tmp_path / "out.gguf"), tensors_of(TINY_LLAMA_Q8)
    (_, factors), (_, their_factors) = (each.pop("rope_freqs.weight") for each in (found, expected))
    np.testing.assert_allclose(factors, their_factors, rtol=1e-6)
    assert {name: (kind, data.tobytes()) for name, (kind, data) in found.items()} == {
        name: (kind, data.tobytes()) for name, (kind, data) in expected.items()
    }
    assert model_keys(tmp_path / "out.gguf") == model_keys(TINY_LLAMA_Q8)


def test_neither_pytorch_nor_the_models_code_is_loaded(folder):
    (folder / "modeling.py").write_text("raise SystemExit('the code ran')")
    configure(folder, {"auto_map": {"AutoConfig": "modeling.Config"}})
    code = "import sys, q8codec; q8codec.convert_model(*sys.argv[1:]); print(*sys.modules)"
    modules = python(code, folder, folder / "out.gguf").split()
    assert not {"torch", "transformers", "tokenizers", "gguf"}.intersection(modules)


@pytest.mark.parametrize(("dtype", "file_type"), [("bf16", 32), ("f16", 1), ("f32", 0)])
def test_an_unquantized_file_quantizes_to_the_same(q8, tmp_path, dtype, file_type):
    types = {
        t["type"]
        for t in q8("convert", TINY_LLAMA, "a.gguf", "--dtype", dtype, "--json").json["tensors"]
    }
    assert types == {dtype.upper(), "F32"}
    assert model_keys(tmp_path / "a.gguf")["general.file_type"] == file_type
    q8("quantize", "a.gguf", "b.gguf")
    name = "blk.1.attn_k.weight"
    assert np.array_equal(
        tensors_of(tmp_path / "b.gguf")[name][1], tensors_of(TINY_LLAMA_Q8)[name][1]
    )


def test_keep_takes_either_name(tmp_path):
    summary = convert_model(
        TINY_LLAMA, tmp_path / "out", keep=["token_embd.*", "*.1.mlp.up_proj.*"]
    )
    kept = {tensor.name for tensor in summary.tensors if tensor.type == "BF16"}
    assert kept == {"token_embd.weight", "blk.1.ffn_up.weight"}
    with pytest.raises(DataError, match="no tensor is named 'lm_head'"):
        convert_model(TINY_LLAMA, tmp_path / "other", keep="lm_head")


def test_a_dry_run_writes_nothing_and_foretells_the_size(q8, tmp_path):
    planned = q8("convert", TINY_LLAMA, "--dry-run", "--json").json
    assert list(tmp_path.iterdir()) == []
    assert q8("convert", TINY_LLAMA).status == 2
    q8("convert", TINY_LLAMA, "out.gguf")
    assert (tmp_path / "out.gguf").stat().st_size == planned["bytes"]


def test_shards(tmp_path):
    summary = convert_model(TINY_LLAMA, tmp_path / "out.gguf", split_size="40K")
    assert len(summary.outputs) > 1
    assert all(path.stat().st_size <= 40_000 for path in summary.outputs)
    with q8codec.open_gguf(summary.outputs[0]) as model:
        assert model.tensors.keys() == tensors_of(TINY_LLAMA_Q8).keys()


def test_an_existing_file_needs_force(q8, folder):
    (folder / "out.gguf").write_text("mine")
    assert q8("convert", folder, folder / "out.gguf").status == 2
    assert (folder / "out.gguf").read_text() == "mine"
    assert q8("convert", folder, folder / "out.gguf", "--force").status == 0


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json", "README.md", "weights"])
def test_a_file_that_was_read_is_never_replaced(q8, folder, name):
    """The weights have no suffix here, since theirs would be refused for another reason."""
    (folder / "model.safetensors").rename(folder / "weights")
    (folder / "README.md").write_text("# Mine")
    before = (folder / name).read_bytes()
    refused = q8("convert", folder / "weights", folder / name, "--force")
    assert (refused.status, (folder / name).read_bytes()) == (2, before)
    assert "input" in refused.err


def test_progress_ends_at_its_total(tmp_path):
    calls = []
    convert_model(TINY_LLAMA, tmp_path / "out", progress=lambda *counts: calls.append(counts))
    assert calls[-1][0] == calls[-1][1] > 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_saved_on_windows(folder, encoding):
    expected = converted(folder)
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent=2, ensure_ascii=False)
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert converted(folder) == expected


def test_configs_of_transformers_4_and_5_give_one_file(folder):
    expected, old = converted(folder), json.loads((folder / "config.json").read_bytes())
    rope = old["rope_scaling"] | {"rope_theta": old["rope_theta"]}
    configure(folder, {"rope_parameters": rope, "rope_scaling": REMOVE, "rope_theta": REMOVE})
    assert converted(folder) == expected


def test_a_leftover_buffer_is_noted_and_left_out(folder, tmp_path):
    expected = converted(folder)
    with editing_weights(folder) as weights:
        weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = normal(8)
    assert converted(folder) == expected
    (note,) = convert_model(folder, tmp_path / "noted").notes
    assert "left out rope frequencies" in note


CACHE_ONLY = [
    None,
    {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": "float"}},
    {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
    {"quant_method": "quark", "kv_cache_quant_config": {"*k_proj": {"weight": None}}},
]


@pytest.mark.parametrize("scheme", CACHE_ONLY)
def test_scales_of_the_cache_beside_wide_weights_are_left_out(folder, tmp_path, scheme):
    expected = converted(folder)
    configure(folder, {"quantization_config": scheme})
    with editing_weights(folder) as weights:
        for end in ("k_scale", "v_proj.v_scale", "k_zero_point", "k_proj.output_scale"):
            weights[f"model.layers.0.self_attn.{end}"] = normal(1)
    assert converted(folder) == expected
    (note,) = convert_model(folder, tmp_path / "noted").notes
    assert "left out scales" in note


def test_the_weights_are_those_that_the_config_names(folder):
    usual, before = converted(folder), (folder / "model.safetensors").read_bytes()
    with editing_weights(folder) as weights:
        weights["model.norm.weight"] *= 2
    tuned = converted(folder)
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    (folder / "model.safetensors").write_bytes(before)
    assert converted(folder) == usual != tuned
    configure(folder, {"transformers_weights": "tuned.safetensors"})
    assert converted(folder) == tuned
    assert q8codec.verify_model(folder.parent / "out.gguf", folder).ok


def test_mlx_saves_a_llama_as_transformers_does(folder):
    expected = converted(folder)
    with editing_weights(folder, {"format": "mlx"}):
        pass
    assert converted(folder) == expected


def test_the_note_on_a_shortened_context_gives_the_option_that_lifts_it(q8, folder, tmp_path):
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    configure(folder, mistral | {"sliding_window": 48})
    (note,) = convert_model(folder, tmp_path / "cut.gguf").notes
    assert model_keys(tmp_path / "cut.gguf")["context_length"] == 48
    assert q8("convert", folder, "whole.gguf", *note[note.index("--set") :].split()).status == 0
    assert model_keys(tmp_path / "whole.gguf")["context_length"] == 256


def test_longrope_gets_a_note_on_the_size_of_the_context(tmp_path):
    folder = small_model("phi3-longrope", tmp_path)
    (note,) = convert_model(folder, tmp_path / "out").notes
    assert "--ctx-size 256" in note


def test_what_an_older_llama_cpp_gets_wrong_has_a_note(folder, tmp_path):
    factors = {"long_factor": [2] * 8, "short_factor": [1] * 8}
    configure(folder, {"rope_scaling": {"rope_type": "longrope", **factors}})
    assert "b8224 cannot load" in " ".join(convert_model(folder, tmp_path / "llama").notes)
    gemma = small_model("gemma3-vision", tmp_path)
    assert "b8224" not in " ".join(convert_model(gemma, tmp_path / "usual").notes)
    with editing(gemma / "config.json") as config:
        config["text_config"]["sliding_window_pattern"] = 3
    assert "b8224 runs" in " ".join(convert_model(gemma, tmp_path / "unusual").notes)


@pytest.mark.parametrize("name", ["gemma3-vision", "gemma4", "qwen3.5"])
def test_settings_beside_text_config_are_ignored_as_in_transformers(tmp_path, name):
    folder = small_model(name, tmp_path)
    stray = {"sliding_window": 4, "rope_theta": 50, "final_logit_softcapping": 1, "rms_norm_eps": 1}
    with editing(folder / "config.json") as config:
        for key in stray:
            config["text_config"].pop(key, None)
    expected = converted(folder)
    configure(folder, stray)
    assert converted(folder) == expected


def test_no_draft_gives_the_model_without_its_draft_layer(q8, tmp_path):
    folder = small_model("qwen3.5", tmp_path)
    assert "--no-draft" in " ".join(convert_model(folder, tmp_path / "with.gguf").notes)
    notes = q8("convert", folder, "without.gguf", "--no-draft", "--json").json["notes"]
    assert "left out the draft layer" in " ".join(notes)
    assert q8codec.verify_model(tmp_path / "without.gguf", folder).ok
    with editing_weights(folder) as weights:
        for name in [name for name in weights if name.startswith("mtp.")]:
            del weights[name]
    assert converted(folder) == (tmp_path / "without.gguf").read_bytes()


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])
def test_an_importance_matrix_of_joined_tensors_weights_their_parts(tmp_path, dtype):
    folder, path = small_model("qwen3.5", tmp_path), tmp_path / "imatrix.dat"

    def weighted_by(*names):
        sums = np.exp(2 * normal(64))
        entries = {f"blk.{layer}.{name}.weight": sums for layer in range(3) for name in names}
        path.write_bytes(dat_bytes(entries | {"blk.3.ffn_up.weight": sums}))
        converted(folder, dtype=dtype, imatrix=path)
        return contents(tmp_path / "out.gguf")["digests"]

    joined = weighted_by("attn_qkv_gate", "ssm_beta_alpha")
    assert joined == weighted_by("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha")
    assert joined != weighted_by("attn_qkv", "ssm_beta", "ssm_alpha")


def test_tied_weights_saved_under_the_other_name(folder):
    expected = converted(folder)
    with editing_weights(folder) as weights:
        weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    assert converted(folder) == expected


def test_a_models_own_code_gets_a_note(folder, tmp_path):
    configure(folder, {"auto_map": {"AutoModelForCausalLM": "modeling_mine.Mine"}})
    (note,) = convert_model(folder, tmp_path / "out").notes
    assert "built-in llama model" in note


def test_a_model_without_its_head_gets_a_note(folder, tmp_path):
    configure(folder, {"architectures": ["LlamaModel"], "tie_word_embeddings": False})
    (note,) = convert_model(folder, tmp_path / "out").notes
    assert "not for generating text" in note


def test_a_pooled_model_needs_no_output_layer_whatever_its_class(folder, tmp_path):
    configure(folder, {"tie_word_embeddings": False})
    pooled("lasttoken")(folder)
    assert convert_model(folder, tmp_path / "out").notes == []
    assert model_keys(tmp_path / "out")["pooling_type"] == 3


def test_sampling_defaults_and_the_name(folder, tmp_path):
    settings = {"temperature": 0.5, "top_k": 20, "top_p": 1, "repetition_penalty": None}
    configure(folder, settings, "generation_config.json")
    converted(folder)
    with q8codec.open_gguf(tmp_path / "out.gguf") as model:
        found = {k: (v, v.type.name) for k, v in model.metadata.items() if "sampling" in k}
        assert model.metadata["general.name"] == "tiny-llama"
    assert found == {
        "general.sampling.top_k": (20, "I32"),
        "general.sampling.top_p": (1.0, "F32"),
        "general.sampling.temp": (0.5, "F32"),
    }


def test_quantize_points_to_convert(q8, folder):
    assert "`q8 convert`" in q8("quantize", folder, folder / "out.gguf").err
