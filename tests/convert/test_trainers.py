"""Adapters and checkpoints as Unsloth, Axolotl, TRL, LLaMA-Factory and Tinker save them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from adapter_folders import ALPHA, DOWN, QUERY, RANK, factors, usual_factors, write_adapter
from checkpoints import configure, editing_weights
from family_goldens import small_model
from gguf_contents import tensors_of
from llama_server import serving
from q8codec import Q8Error, convert_model, verify_model
from support import TINY_LLAMA, normal
from tokenizer_folders import tiny

ADAPTER = "adapter_model.safetensors"
GROUPED, PEFTS = ({"lora_B_layout": layout} for layout in ("grouped_by_expert", "rank_major"))
UNSLOTH = {"base_model_class": "Qwen3MoeForCausalLM", "unsloth_fixed": True}


def convert(source, **options):
    path = source.parent / "out.gguf"
    return path, "\n".join(convert_model(source, path, dtype="f32", force=True, **options).notes)


def values(source, **options):
    tensors = tensors_of(convert(source, **options)[0])
    return {name: np.array(data) for name, (_, data) in tensors.items()}


def refusal(source, **options):
    with pytest.raises(Q8Error) as raised:
        convert(source, **options)
    return str(raised.value)


def rename(file, change):
    save_file({change(name): data for name, data in load_file(file).items()}, file)


def by_parameter(**layouts):
    return {"unsloth_fused_expert_lora": {"parameters": layouts}}


def stacked_adapter(folder, base, *, grouped, turned=False, flat=True, **settings):
    """An adapter for both stacks of layer 0, and what it adds to each."""
    config = json.loads((base / "config.json").read_bytes())
    count = config.get("num_experts") or config["num_local_experts"]
    hidden, wide = config["hidden_size"], config["moe_intermediate_size"]
    tensors, added = {}, {}
    for parameter, module, rows, columns in [
        ("gate_up_proj", "experts.base_layer", 2 * wide, hidden),
        ("down_proj", "experts", hidden, wide),
    ]:
        a, b = normal(count, RANK, columns), normal(count, rows, RANK, seed=1)
        added[parameter] = b @ a * ALPHA / RANK
        if turned and rows != columns:
            a, b = b.swapaxes(1, 2), a.swapaxes(1, 2)
        b = b.transpose(1, 0, 2) if parameter in grouped else b.transpose(1, 2, 0)
        module = f"model.layers.0.mlp.{module}"
        tensors[f"{module}.lora_A.weight"] = a.reshape(count * RANK, -1).copy()
        tensors[f"{module}.lora_B.weight"] = (b.reshape(len(b), -1) if flat else b).copy()
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    return write_adapter(folder, base, tensors, target_parameters=targets, **settings), added


BOTH = ("gate_up_proj", "down_proj")


@pytest.mark.parametrize(
    "form",
    [
        {"grouped": BOTH, "auto_mapping": UNSLOTH},
        {"grouped": BOTH, "auto_mapping": UNSLOTH, "turned": True},
        {"grouped": BOTH, **GROUPED},
        {"grouped": BOTH, "auto_mapping": GROUPED},
        {"grouped": BOTH, "flat": False, **GROUPED},
        {"grouped": (), "auto_mapping": UNSLOTH, **PEFTS},
        {"grouped": (), "auto_mapping": UNSLOTH | PEFTS},
        {"grouped": (), "auto_mapping": {"base_model_class": "Qwen3MoeForCausalLM"}},
        {"grouped": ["down_proj"], **by_parameter(gate_up_proj=PEFTS, down_proj=GROUPED)},
    ],
)
def test_stacked_experts_are_merged_as_they_were_trained(tmp_path, form):
    base = small_model("qwen3-moe-stacks", tmp_path)
    adapter, added = stacked_adapter(tmp_path / "tuned", base, **form)
    before, after = values(base), values(adapter)
    gate, up = np.split(added["gate_up_proj"], 2, axis=1)
    for part, change in {"gate": gate, "up": up, "down": added["down_proj"]}.items():
        name = f"blk.0.ffn_{part}_exps.weight"
        np.testing.assert_allclose(after[name] - before[name], change, atol=1e-4)


def test_a_layout_that_differs_between_layers_is_refused(tmp_path):
    base = small_model("qwen3-moe-stacks", tmp_path)
    mixed = by_parameter(down_proj={"lora_B_layout": "mixed"})
    adapter, _ = stacked_adapter(tmp_path / "tuned", base, grouped=(), **mixed)
    assert 'lora_B_layout is "mixed"' in refusal(adapter)


def test_a_targeted_expert_without_factors_is_told_of(tmp_path):
    tensors = factors("model.layers.0.mlp.experts.0.up_proj", rows=32)
    adapter = write_adapter(tmp_path / "tuned", small_model("qwen3-moe-stacks", tmp_path), tensors)
    assert "no factors for 'model.layers.0.mlp.experts.1.up_proj'" in convert(adapter)[1]


def test_a_targeted_stack_without_factors_is_told_of(tmp_path):
    base = small_model("qwen3-moe-stacks", tmp_path)
    adapter, _ = stacked_adapter(tmp_path / "tuned", base, grouped=())
    assert "no factors for 'model.layers.1.mlp.experts.gate_up_proj'" in convert(adapter)[1]


@pytest.mark.parametrize("as_adapter", [False, True])
@pytest.mark.parametrize(
    ("times", "targets", "words"),
    [(1, ["v_proj"], "no factors for"), (1, ["embed_tokens"], "no factors for"), (0, [], "zero")],
)
def test_convert_and_verify_tell_of_an_idle_adapter(tmp_path, times, targets, words, as_adapter):
    tensors = {n: x * times if "lora_B" in n else x for n, x in usual_factors().items()}
    targets = [QUERY, DOWN, *targets]
    adapter = write_adapter(tmp_path / "tuned", TINY_LLAMA, tensors, target_modules=targets)
    path, notes = convert(adapter, as_adapter=as_adapter)
    assert words in notes
    assert words in "".join(verify_model(path, adapter).notes)


def test_one_factor_that_moved_makes_an_adapter_trained(tmp_path):
    tensors = {name: 0 * x for name, x in usual_factors().items()}
    tensors[f"{QUERY}.lora_B.weight"][-1, -1] = 1
    assert "zero" not in convert(write_adapter(tmp_path / "tuned", TINY_LLAMA, tensors))[1]


STUDIO = {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True, "metadata": {"a": 1}}


@pytest.mark.parametrize(
    "settings",
    [STUDIO, STUDIO | {"peft_version": "0.30.0"}, {"mine": 1}, {"mine": 1, "peft_version": None}],
)
def test_keys_that_peft_ignores_are_ignored(tmp_path, settings):
    expected = values(write_adapter(tmp_path / "plain", TINY_LLAMA))
    found = values(write_adapter(tmp_path / "tuned", TINY_LLAMA, **settings))
    np.testing.assert_equal(found, expected)


def with_adapters_name(name):
    name = name.replace("norm.weight", "norm.modules_to_save.weight")
    name += ".weight" * name.endswith("vector")
    return name.replace(".weight", ".default.weight")


@pytest.mark.parametrize(
    "change",
    [
        with_adapters_name,
        lambda name: f"_orig_mod.{name}",
        lambda name: name.replace("base_model.model.", "base_model.model._orig_mod."),
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module._orig_mod.mlp."),
    ],
)
def test_names_from_a_models_own_state(tmp_path, change):
    tensors = usual_factors() | {"model.norm.weight": normal(64)}
    tensors |= {f"{module}.lora_magnitude_vector": 1 + abs(normal(64)) for module in (QUERY, DOWN)}
    settings = {"use_dora": True, "modules_to_save": ["model.norm"]}
    expected = values(adapter := write_adapter(tmp_path / "tuned", TINY_LLAMA, tensors, **settings))
    rename(adapter / ADAPTER, change)
    np.testing.assert_equal(values(adapter), expected)


def test_a_second_adapter_in_the_file_is_not_blamed_on_the_base(tmp_path):
    adapter = write_adapter(tmp_path / "tuned", TINY_LLAMA)
    rename(adapter / ADAPTER, lambda name: name.replace(".weight", ".ref.weight"))
    assert "not named after any weight of a llama model" in refusal(adapter)


@pytest.mark.parametrize("as_adapter", [False, True])
def test_factors_for_the_keys_that_gemma_4_shares(tmp_path, as_adapter):
    base = small_model("gemma4", tmp_path)
    with editing_weights(base) as weights:
        queries = {n: x for n, x in weights.items() if n.endswith("self_attn.q_proj.weight")}
        last = max(queries, key=lambda name: int(name.split(".")[-4])).removesuffix(".weight")
        rows, columns = weights[f"{last}.weight"].shape
        assert f"{last.replace('q_proj', 'k_proj')}.weight" not in weights
    tensors = factors(last, rows, columns)
    expected = values(write_adapter(tmp_path / "plain", base, tensors), as_adapter=as_adapter)
    for shared in ("k_proj", "v_proj"):
        tensors |= factors(last.replace("q_proj", shared), 32, columns)
    found = values(write_adapter(tmp_path / "tuned", base, tensors), as_adapter=as_adapter)
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize(
    ("module", "targets"), [("unembed_tokens", "all-linear"), ("embed_tokens", ["embed_tokens"])]
)
def test_tinkers_factors_for_the_output_layer(tmp_path, module, targets):
    expected = values(write_adapter(tmp_path / "plain", TINY_LLAMA, factors("lm_head", rows=320)))
    tensors = factors(f"model.{module}", rows=320)
    adapter = write_adapter(tmp_path / "tuned", TINY_LLAMA, tensors, target_modules=targets)
    np.testing.assert_equal(values(adapter), expected)


@pytest.mark.parametrize("module", ["linear_attn.in_proj_q", "mlp.experts.w1"])
def test_tinkers_own_layouts_are_named(tmp_path, module):
    adapter = write_adapter(tmp_path / "tuned", TINY_LLAMA, factors(f"model.layers.0.{module}"))
    assert "Tinker's own layout" in refusal(adapter)


def test_the_base_behind_unsloths_4_bit_one_is_suggested(folder, tmp_path, monkeypatch):
    configure(folder, {"quantization_config": {"quant_method": "gptq"}})
    shutil.copytree(folder, tmp_path / (name := "unsloth/tiny-unsloth-bnb-4bit"))
    monkeypatch.chdir(tmp_path)
    assert refusal(write_adapter(tmp_path / "tuned", name)).endswith("hf://unsloth/tiny")


def test_what_lies_beside_an_adapter_after_training(tmp_path):
    expected = values(adapter := write_adapter(tmp_path / "tuned", TINY_LLAMA))
    shutil.copy(TINY_LLAMA / "config.json", adapter)  # Axolotl's, with its sequence_len
    configure(adapter, {"max_position_embeddings": 16_384, "use_cache": False})
    save_file({"v_head.summary.weight": normal(1, 64)}, adapter / "value_head.safetensors")
    for inner in ("ref", "checkpoint-10"):  # TRL's reference adapter, and a Trainer's checkpoint
        write_adapter(adapter / inner, TINY_LLAMA, lora_alpha=1)
    shutil.copytree(TINY_LLAMA, adapter / "merged")
    (adapter / "training_args.bin").write_bytes(b"PK")
    np.testing.assert_equal(values(adapter), expected)


def compiled(folder):
    rename(folder / "model.safetensors", lambda name: f"_orig_mod.{name}")


def with_value_head(folder):
    with editing_weights(folder) as weights:
        weights["v_head.summary.weight"] = normal(1, 64)


def with_value_head_apart(folder):
    save_file({"v_head.summary.weight": normal(1, 64)}, folder / "value_head.safetensors")


@pytest.mark.parametrize(
    "edit",
    [
        compiled,
        with_value_head,
        with_value_head_apart,
        lambda folder: configure(folder, {"architectures": ["FSDPLlamaForCausalLM"]}),
        lambda folder: configure(folder, {"unsloth_fixed": True, "unsloth_version": "2026.10.9"}),
        lambda folder: configure(folder, {"max_position_embeddings": 8192.0}),  # LLaMA-Factory's
        lambda folder: configure(folder, {"pad_token_id": [1, 2]}, "generation_config.json"),
    ],
)
def test_a_tuned_checkpoint(folder, edit):
    expected = values(folder)
    edit(folder)
    np.testing.assert_equal(values(folder), expected)
    assert verify_model(folder.parent / "out.gguf", folder).ok


@pytest.mark.llama
def test_a_template_of_another_family_prints_no_bos_that_the_tokenizer_lacks(folder):
    """Axolotl's templates start with bos_token, and Qwen's tokenizer has none."""
    config = (folder / "config.json").read_bytes()
    template = "\n{% for m in messages %}{{ bos_token + '[' + m.content }}]{% endfor %}"
    tiny("byte-level", folder, chat_template=template)
    (folder / "config.json").write_bytes(config)
    with serving("--model", convert(folder)[0], "--jinja") as post:
        reply = post("/apply-template", messages=[{"role": "user", "content": "hi"}])
    assert reply["prompt"] == "\n[hi]"
