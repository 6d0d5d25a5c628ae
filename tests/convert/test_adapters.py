"""Adapters without PyTorch. test_adapters_beside_peft.py holds the arithmetic against PEFT's."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import q8codec
from adapter_folders import ALPHA, DOWN, QUERY, RANK, factors, usual_factors, write_adapter
from checkpoints import configure, editing_weights
from family_goldens import small_model
from gguf_contents import tensors_of
from q8codec import Q8Error, convert_model, diff_models, quantize_model, verify_model
from q8codec.convert.adapters.folder import stated_base
from q8codec.convert.adapters.settings import Settings
from q8codec.storage.locating import locate
from support import TINY_LLAMA, normal
from tokenizer_folders import editing, tiny

EMBEDDING = "model.embed_tokens"
TOKEN_ROWS = f"{EMBEDDING}.token_adapter.trainable_tokens_delta"
WEIGHTS = {n: v.astype("f4") for n, v in load_file(TINY_LLAMA / "model.safetensors").items()}
LORA = usual_factors()


@pytest.fixture
def adapter(tmp_path):
    return write_adapter(tmp_path / "tuned", TINY_LLAMA)


def convert(source, **options):
    path = (source if source.is_dir() else source.parent).parent / "out.gguf"
    summary = convert_model(source, path, force=True, **options)
    return path, "\n".join(summary.notes)


def values(source, **options):
    path, _ = convert(source, dtype="f32", **options)
    return {name: np.array(data) for name, (_, data) in tensors_of(path).items()}


def keys(source, **options):
    with q8codec.open_gguf(convert(source, **options)[0]) as model:
        return dict(model.metadata)


def refusal(source, **options):
    with pytest.raises(Q8Error) as raised:
        convert(source, **options)
    assert not (source.parent / "out.gguf").exists()
    return str(raised.value)


def product(left, right, scale=ALPHA / RANK):
    """In the order that spec/adapters.md promises."""
    return sum(left[:, [k]] * right[k] for k in range(len(right))) * np.float32(scale)


def merged_down(scale=ALPHA / RANK):
    change = product(LORA[f"{DOWN}.lora_B.weight"], LORA[f"{DOWN}.lora_A.weight"], scale)
    return WEIGHTS[f"{DOWN}.weight"] + change


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 1.5),
        ({"use_rslora": True}, 3),
        ({"alpha_pattern": {"own_proj": 1, r"1\.mlp\..*": 2, "down_proj": 3}}, 0.5),
        ({"r": 9, "rank_pattern": {"q_proj|down_proj": 4}}, 1.5),
        ({"fan_in_fan_out": True, "of_a_later_version": None, "bias": "none"}, 1.5),
    ],
)
def test_the_merged_values_are_those_of_the_formula(adapter, settings, scale):
    configure(adapter, settings, "adapter_config.json")
    found = values(adapter)
    np.testing.assert_array_equal(found["blk.1.ffn_down.weight"], merged_down(scale))
    untouched = WEIGHTS["model.layers.0.mlp.down_proj.weight"]
    np.testing.assert_array_equal(found["blk.0.ffn_down.weight"], untouched)
    assert "output.weight" not in found


def test_an_adapter_from_peft_gives_pefts_weights():
    adapter, theirs = (TINY_LLAMA.with_name(n) for n in ("tiny-adapter", "tiny-merged.safetensors"))
    report = diff_models(theirs, adapter, base=TINY_LLAMA)
    assert report.only_in_a == []
    assert all(tensor.error.snr_db > 130 for tensor in report.tensors)
    assert all(tensor.error.snr_db < 40 for tensor in diff_models(theirs, TINY_LLAMA).tensors)


@pytest.mark.parametrize("name", ["", "adapter_model.safetensors", "adapter_config.json"])
def test_the_summary_names_the_base_and_verify_holds_the_file_to_the_adapter(adapter, name):
    path, notes = convert(adapter / name, threads=3)
    assert f"merged the adapter into its base, {TINY_LLAMA}" in notes
    report = verify_model(path, adapter / name, require_exact=True, threads=1)
    assert (report.ok, str(TINY_LLAMA) in "".join(report.notes)) == (True, True)
    assert not verify_model(path, TINY_LLAMA).ok
    assert verify_model(convert(adapter, dtype="bf16")[0], adapter, require_exact=True).ok
    convert_model(TINY_LLAMA, path, force=True)
    assert not verify_model(path, adapter / name).ok


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "q8_0"])
@pytest.mark.parametrize("kept_in", [np.float32, ml_dtypes.bfloat16])
def test_verify_accepts_pefts_own_merge_and_no_other_scale(folder, tmp_path, dtype, kept_in):
    adapter = shutil.copytree(TINY_LLAMA.with_name("tiny-adapter"), tmp_path / "tuned")
    merged = load_file(TINY_LLAMA.with_name("tiny-merged.safetensors"))
    with editing_weights(folder) as weights:
        weights |= {name: matrix.astype(kept_in) for name, matrix in merged.items()}
    path, _ = convert(folder, dtype=dtype)
    assert verify_model(path, adapter, base=TINY_LLAMA).ok
    configure(adapter, {"lora_alpha": 6.5}, "adapter_config.json")
    assert not verify_model(path, adapter, base=TINY_LLAMA).ok


def test_base_replaces_the_one_that_the_adapter_names(adapter, tmp_path, q8):
    configure(
        adapter, {"base_model_name_or_path": "/gone/with/the/notebook"}, "adapter_config.json"
    )
    assert "neither a folder here nor a name on Hugging Face. Name the" in refusal(adapter)
    out = tmp_path / "out.gguf"
    for words in (
        ["convert", adapter, out, "--dtype", "f32"],
        ["verify", out, "--source", adapter],
        ["convert", adapter, out, "--as-adapter", "--force"],
        ["verify", out, "--source", adapter],
    ):
        assert q8(*words, "--base", TINY_LLAMA).status == 0
    assert "only in" not in q8("diff", out, adapter, "--base", TINY_LLAMA).out
    changed = {f"{QUERY}.weight", f"{DOWN}.weight"}
    for pair in ([adapter, TINY_LLAMA], [TINY_LLAMA, adapter]):
        assert {tensor.name for tensor in diff_models(*pair, base=TINY_LLAMA).tensors} == changed


def test_an_old_name_without_an_owner_is_a_repository(adapter):
    settings = Settings({"peft_type": "LORA", "base_model_name_or_path": "gpt2-xl"}, "")
    assert stated_base(locate(adapter).folder, settings) == "hf://openai-community/gpt2-xl"


def test_base_and_as_adapter_are_only_for_an_adapter(folder):
    assert "--base (in Python, base=) is for an adapter" in refusal(folder, base=TINY_LLAMA)
    assert "as_adapter=) is for an adapter" in refusal(folder, as_adapter=True)
    with pytest.raises(Q8Error, match="is for an adapter"):
        diff_models(folder, TINY_LLAMA, base=TINY_LLAMA)


def test_an_adapters_own_tensors_can_still_be_packed_and_compared(adapter, tmp_path):
    quantize_model(adapter, packed := tmp_path / "packed.gguf")
    assert verify_model(packed, adapter, require_exact=True).ok
    other = write_adapter(tmp_path / "other", TINY_LLAMA, lora_alpha=1)
    assert diff_models(*(each / "adapter_model.safetensors" for each in (adapter, other))).same
    assert not diff_models(adapter, other).same


def test_no_file_of_the_adapter_or_its_base_can_be_the_output(folder, tmp_path):
    adapter = write_adapter(tmp_path / "tuned", folder)
    for file in (adapter / "adapter_config.json", folder / "model.safetensors"):
        (link := tmp_path / f"{file.stem}.gguf").hardlink_to(file)
        with pytest.raises(Q8Error, match=r"source|input"):
            convert_model(adapter, link, force=True)


def test_an_adapter_in_its_bases_folder_is_merged(folder):
    write_adapter(folder, folder)
    np.testing.assert_array_equal(values(folder)["blk.1.ffn_down.weight"], merged_down())
    assert "left out" not in convert(folder)[1]


def test_a_layer_that_is_targeted_and_has_no_factors_is_told_of(adapter):
    assert "no factors for 'model.layers.0.mlp.down_proj' and 1 more" in convert(adapter)[1]
    configure(adapter, {"target_modules": [QUERY, DOWN]}, "adapter_config.json")
    assert "incomplete" not in convert(adapter)[1]


def test_dense_layers_beside_an_adapter_are_merged_or_refused(tmp_path):
    base = small_model("gemma3-embedding", tmp_path)
    adapter = write_adapter(tmp_path / "tuned", base, factors("layers.0.mlp.up_proj", rows=96))
    shutil.copytree(base / "2_Dense", adapter / "2_Dense")
    convert(adapter, as_adapter=True)[0].unlink()
    with editing_weights(adapter / "2_Dense") as weights:
        trained = weights["linear.weight"] = normal(*weights["linear.weight"].shape)
    assert "the dense layers that were trained" in refusal(adapter, as_adapter=True)
    np.testing.assert_array_equal(values(adapter)["dense_2.weight"], trained)


def test_weights_beside_an_adapter_that_names_another_base_are_not_merged_twice(folder):
    with editing_weights(folder) as weights:
        weights[f"{DOWN}.weight"] = merged_down()
    write_adapter(folder, TINY_LLAMA)
    np.testing.assert_array_equal(values(folder)["blk.1.ffn_down.weight"], merged_down())
    assert f"left out the model in {folder}" in convert(folder)[1]


@pytest.mark.parametrize(
    ("inside", "named"), [("", "model.safetensors"), ("checkpoint-9", ""), ("runs/mine", "")]
)
def test_an_adapter_that_is_passed_over_is_told_of(folder, tmp_path, inside, named):
    write_adapter(folder / inside, folder)
    path, notes = convert(folder / named)
    reports = [
        verify_model(path, folder / named),
        diff_models(folder / named, TINY_LLAMA),
        quantize_model(folder / named, tmp_path / "bare.gguf"),
    ]
    for told in (notes, *("".join(report.notes) for report in reports)):
        assert f"left out the adapter in {folder / inside}" in told


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("adapter_model.safetensors", "adapter_model.bin", "pickles are never loaded"),
        ("adapter_config.json", "lost.json", "has a model and an adapter"),
    ],
)
def test_a_broken_adapter_in_its_bases_folder_is_not_passed_over(folder, old, new, words):
    (write_adapter(folder, folder) / old).rename(folder / new)
    assert words in refusal(folder)


def test_a_quantized_base_is_refused_but_not_a_stale_config(folder, tmp_path):
    adapter = write_adapter(tmp_path / "tuned", folder)
    configure(folder, {"quantization_config": {"quant_method": "bitsandbytes"}})
    convert(adapter)[0].unlink()
    with editing_weights(folder) as weights:
        weights[f"{DOWN}.weight.absmax"] = normal(64)
    message = refusal(adapter)
    assert "already quantized (bitsandbytes)" in message
    assert "--base" in message


def test_a_base_that_is_no_whole_model(adapter, tmp_path):
    assert "is another adapter" in refusal(write_adapter(tmp_path / "second", adapter))
    assert "--base" in refusal(adapter, base=TINY_LLAMA.with_name("tiny-llama-q8.gguf"))


def test_a_config_saved_with_the_adapter_must_agree_with_the_bases(adapter):
    shutil.copy(TINY_LLAMA / "config.json", adapter)
    configure(adapter, {"quantization_config": {"quant_method": "gptq"}, "use_cache": False})
    convert(adapter)[0].unlink()
    configure(adapter, {"rope_theta": 1e6})
    assert "differ in llama.rope.freq_base" in refusal(adapter)
    configure(adapter, {"rope_theta": 5000.0, "rope_scaling": None})
    assert "differ in rope_freqs.weight" in refusal(adapter)


def test_the_adapters_tokenizer_and_template_win(folder, tmp_path):
    adapter = write_adapter(tmp_path / "tuned", folder)
    (folder / "chat_template.jinja").write_text("the base's")
    tiny("byte-level", adapter, size=320, added=["<|new|>"])
    (adapter / "config.json").unlink()
    found = keys(adapter)
    assert "<|new|>" in found["tokenizer.ggml.tokens"]
    assert found["tokenizer.chat_template"] == "the base's"
    with editing(adapter / "tokenizer_config.json") as config:
        config["chat_template"] = "the adapter's"
    assert keys(adapter)["tokenizer.chat_template"] == "the adapter's"


def test_a_vocabulary_without_tokenizer_json_is_not_passed_over(folder, tmp_path):
    adapter = write_adapter(tmp_path / "tuned", folder)
    for each in (adapter, folder):
        (each / "vocab.json").write_text('{"a": 0}')
    convert(adapter)[0].unlink()
    (adapter / "vocab.json").write_text('{"a": 0, "new": 1}')
    assert "no tokenizer.json" in refusal(adapter)


def test_the_card_is_the_adapters_with_the_bases_licence(folder, tmp_path):
    adapter = write_adapter(tmp_path / "tuned", folder)
    (folder / "README.md").write_text("---\nlicense: mit\ntags: [base]\nauthor: A\n---\n")
    (adapter / "README.md").write_text("---\ntags: [lora]\n---\n")
    found = keys(adapter)
    assert (found["general.license"], found["general.tags"]) == ("mit", ["lora"])
    assert "general.author" not in found


def embedding_factors(tokens=320):
    return {
        f"{EMBEDDING}.lora_embedding_A": normal(RANK, tokens, seed=1),
        f"{EMBEDDING}.lora_embedding_B": normal(64, RANK, seed=2),
    }


def test_dora_on_a_tied_embedding_leaves_the_output_layer_as_it_was(adapter):
    a, b = (tensors := embedding_factors()).values()
    norms = tensors[f"{EMBEDDING}.lora_magnitude_vector"] = 1 + abs(normal(64))
    found = values(write_adapter(adapter, TINY_LLAMA, tensors, use_dora=True))
    summed = WEIGHTS[f"{EMBEDDING}.weight"] + product(a.T, b.T)
    expected = summed * norms / np.linalg.norm(summed, axis=0)
    np.testing.assert_allclose(found["token_embd.weight"], expected, rtol=1e-5)
    np.testing.assert_array_equal(found["output.weight"], WEIGHTS[f"{EMBEDDING}.weight"])


def test_dora_gives_each_row_its_norm(adapter):
    norms = {f"{module}.lora_magnitude_vector": 1 + abs(normal(64)) for module in (QUERY, DOWN)}
    found = values(write_adapter(adapter, TINY_LLAMA, LORA | norms, use_dora=True))
    factor = norms[f"{DOWN}.lora_magnitude_vector"] / np.linalg.norm(merged_down(), axis=1)
    np.testing.assert_allclose(
        found["blk.1.ffn_down.weight"], merged_down() * factor[:, None], 1e-5
    )


def test_trainable_tokens_replace_rows_and_add_new_ones(adapter):
    rows = normal(3, 64)
    write_adapter(adapter, TINY_LLAMA, {TOKEN_ROWS: rows}, trainable_token_indices=[321, 5, 320])
    expected = np.vstack([WEIGHTS[f"{EMBEDDING}.weight"], rows[[2, 0]]])
    expected[5] = rows[1]
    found = values(adapter)
    np.testing.assert_array_equal(found["token_embd.weight"], expected)
    assert "output.weight" not in found
    assert len(keys(adapter)["tokenizer.ggml.tokens"]) == 322


@pytest.mark.parametrize("as_adapter", [False, True])
@pytest.mark.parametrize("model", ["qwen3.5-moe", "qwen3-moe-stacks"])
def test_experts_apart_and_in_stacks_of_either_age_give_the_same_file(tmp_path, model, as_adapter):
    base, module = small_model(model, tmp_path), "model.layers.0.mlp.experts"
    config = json.loads((base / "config.json").read_bytes())
    count = config.get("num_experts") or config["num_local_experts"]
    rows, columns = config["hidden_size"], config["moe_intermediate_size"]
    a, b = normal(count, RANK, columns), normal(count, rows, RANK, seed=1)
    apart = {}
    for number in range(count):
        apart[f"{module}.{number}.down_proj.lora_A.weight"] = a[number]
        apart[f"{module}.{number}.down_proj.lora_B.weight"] = b[number]
    expected = values(write_adapter(tmp_path / "apart", base, apart), as_adapter=as_adapter)
    assert (
        as_adapter
        or (
            expected["blk.0.ffn_down_exps.weight"] != values(base)["blk.0.ffn_down_exps.weight"]
        ).all()
    )
    for version, right, left in [("0.19.1", a, b), ("0.18.1", b.swapaxes(1, 2), a.swapaxes(1, 2))]:
        stacked = {
            f"{module}.lora_A.weight": right.reshape(count * RANK, -1).copy(),
            f"{module}.lora_B.weight": left.transpose(1, 2, 0).reshape(-1, RANK * count).copy(),
        }
        settings = {"peft_version": version, "target_parameters": ["experts.down_proj"]}
        adapter = write_adapter(tmp_path / version, base, stacked, **settings)
        np.testing.assert_equal(values(adapter, as_adapter=as_adapter), expected)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"peft_type": "IA3"}, "only PEFT's LORA"),
        ({"task_type": "SEQ_CLS"}, "its base is no classifier"),
        ({"task_type": "TOKEN_CLS"}, "no model for that task"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base before training"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "does not apply that"),
        ({"alora_invocation_tokens": [0]}, "acts only after those tokens"),
        ({"of_a_later_version": "on", "peft_version": "0.22.1.dev0"}, "PEFT 0.22 and older"),
        ({"base_model_name_or_path": None}, "--base"),
        ({"r": 8}, "calls for (8, 64)"),
        ({"r": 0}, "whole number"),
        ({"lora_alpha": "16"}, "must be a positive number"),
        ({"alpha_pattern": {"q_proj": None}}, 'alpha_pattern["q_proj"] is null'),
        ({"rank_pattern": {"(": 4}}, "regular expressions"),
        ({"use_dora": True}, "lacks its lora_magnitude_vector"),
        ({"lora_bias": True}, "lacks its lora_B.bias"),
        ({"target_modules": ["q_proj"]}, "does not target"),
        ({"target_modules": "down_proj|q_proj"}, "does not target"),
        ({"exclude_modules": ".*mlp.*"}, "does not target"),
        ({"layers_to_transform": 0}, "does not target"),
        ({"modules_to_save": ["input_layernorm"]}, "has no tensor for"),
        ({"modules_to_save": ["lm_head"]}, "has no tensor for"),
        ({"trainable_token_indices": [1]}, "no rows for those tokens"),
    ],
)
def test_a_setting_that_would_not_be_applied(adapter, settings, words):
    configure(adapter, settings, "adapter_config.json")
    assert words in refusal(adapter)


@pytest.mark.parametrize(
    ("tensors", "settings", "words"),
    [
        ({}, {}, "changes no weight"),
        ({f"{QUERY}.lora_A.weight": normal(4, 64)}, {}, "lacks its lora_B.weight"),
        (LORA | {f"{QUERY}.lora_A.weight": normal(0)}, {}, "is empty"),
        (LORA | {f"{QUERY}.lora_A.weight": np.ones((4, 64), "i1")}, {}, "is I8"),
        (LORA | {f"{QUERY}.lora_A.weight": normal(4, 64, 1)}, {}, "only into matrices"),
        (
            LORA | {f"{QUERY}.lora_B.weight": np.full((64, 4), np.nan, "f4")},
            {},
            "lora_B.weight': NaN",
        ),
        (LORA | {f"{QUERY}.lora_magnitude_vector": normal(64)}, {}, "has no use"),
        (LORA | {f"{QUERY}.lora_E": normal(4, 1)}, {}, "not named after any weight"),
        (LORA | {"score.weight": normal(2, 64)}, {}, "not named after any weight"),
        (LORA | {"model.norm.weight": normal(32)}, {}, "shape (32,), but the base's has (64,)"),
        (factors(QUERY.replace("0", "2")), {}, "no weight of the base"),
        (factors(QUERY, columns=96), {}, "shape (64, 96)"),
        (factors(QUERY) | {f"{QUERY}.lora_B.bias": normal(64)}, {"lora_bias": True}, "has none in"),
        (embedding_factors(330), {}, "save_embedding_layers=True"),
        ({TOKEN_ROWS: normal(1, 64)}, {"trainable_token_indices": [321]}, "save_embedding_layers"),
        ({TOKEN_ROWS: normal(2, 64)}, {"trainable_token_indices": [3, 3]}, "each token once"),
    ],
)
def test_a_tensor_that_would_not_be_applied(adapter, tensors, settings, words):
    assert words in refusal(write_adapter(adapter, TINY_LLAMA, tensors, **settings))


def test_the_small_file_needs_none_of_the_bases_weights(folder, tmp_path):
    (folder / "model.safetensors").unlink()
    adapter = write_adapter(tmp_path / "tuned", folder, use_rslora=True)
    found, metadata = values(adapter, as_adapter=True), keys(adapter, as_adapter=True)
    assert (metadata["general.type"], metadata["adapter.type"]) == ("adapter", "lora")
    left, right = (found[f"blk.1.ffn_down.weight.lora_{x}"] for x in "ba")
    change = product(left, right, metadata["adapter.lora.alpha"] / RANK)
    np.testing.assert_allclose(WEIGHTS[f"{DOWN}.weight"] + change, merged_down(3), atol=1e-6)
    small = tmp_path / "out.gguf"
    assert verify_model(small, adapter, require_exact=True).ok
    q8codec.edit_model(small, edited := tmp_path / "edited.gguf", set={"adapter.lora.alpha": 12.0})
    assert not verify_model(edited, adapter).ok
    assert not verify_model(small, write_adapter(tmp_path / "other", folder)).ok


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (embedding_factors(), "a tied embedding"),
        (LORA | {"model.norm.weight": normal(64)}, "replaces the base's"),
        (LORA | {f"{EMBEDDING}.weight": normal(330, 64)}, "resized"),
    ],
)
def test_tensors_that_the_small_file_cannot_hold(adapter, tensors, words):
    assert words in refusal(write_adapter(adapter, TINY_LLAMA, tensors), as_adapter=True)


def test_a_template_or_options_that_the_small_file_cannot_hold(adapter):
    assert "all of one type" in refusal(adapter, as_adapter=True, dtype="q4_k_m")
    assert "only from one file" in refusal(adapter, as_adapter=True, split_size=1000)
    (adapter / "chat_template.jinja").write_text("new")
    assert "changes tokenizer.chat_template" in refusal(adapter, as_adapter=True)


@pytest.mark.parametrize(
    ("targets", "further"), [(None, factors(DOWN)), ("all-linear", factors("lm_head", rows=320))]
)
def test_factors_that_peft_would_not_load_are_refused(tmp_path, targets, further):
    adapter = write_adapter(tmp_path / "a", TINY_LLAMA, factors(QUERY), target_modules=targets)
    convert(adapter)[0].unlink()
    write_adapter(adapter, TINY_LLAMA, factors(QUERY) | further, target_modules=targets)
    assert "does not target" in refusal(adapter)


def test_a_target_that_has_no_factors_in_any_layer_is_told_of(adapter):
    configure(adapter, {"target_modules": [QUERY, DOWN, "v_proj"]}, "adapter_config.json")
    assert "no factors for 'model.layers.0.self_attn.v_proj' and 1 more" in convert(adapter)[1]


@pytest.mark.parametrize("as_adapter", [False, True])
def test_a_classifiers_adapter_is_known_without_its_task_type(adapter, as_adapter):
    trained_as = {"base_model_class": "LlamaForSequenceClassification"}
    configure(adapter, {"auto_mapping": trained_as}, "adapter_config.json")
    assert "its base lacks the head" in refusal(adapter, as_adapter=as_adapter)
