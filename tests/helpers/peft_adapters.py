"""Adapters that PEFT makes and saves, for small models of every family."""

import json
from typing import NamedTuple

import seeded_models
from seeded_models import CASES as MODELS

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LINEAR = {"target_modules": "all-linear"}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ENDS = ["embed_tokens", "lm_head"]
LAYERS = 4


class Case(NamedTuple):
    model: str
    settings: dict
    tokens: int | None = None  # the size that the vocabulary is changed to
    saves_embeddings: bool | str = "auto"
    is_plain: bool = False  # whether llama.cpp's adapter files can hold it
    # On a tied model, PEFT merges a change to one use of the matrix into the other use as well.
    merges_as_trained: bool = True


def plain(model, settings=LINEAR):
    return Case(model, settings, is_plain=True)


def one_sided(settings, model="qwen3"):
    return Case(model, settings, merges_as_trained=False)


def with_attention(**settings):
    return {"target_modules": ATTENTION, **settings}


CASES = {
    **{name: plain(name) for name in ("llama", "qwen3", "phi3", "gpt2", "bert", "qwen3.5-yarn")},
    **{name: plain(name) for name in ("gemma3-vision", "gemma3-embedding", "qwen3-reranker")},
    "classifier": Case("xlm-roberta-reranker", LINEAR | {"task_type": "SEQ_CLS"}),
    "gemma4": Case("gemma4", {"target_modules": r".*language_model.*(_proj|_gate|_projection)"}),
    "patterns": plain(
        "llama",
        LINEAR
        | {
            "use_rslora": True,
            "rank_pattern": {"q_proj": 2, r"layers\.1\.mlp\..*": 7},
            "alpha_pattern": {"^model.layers.0.self_attn.k_proj": 40, "proj": 1, "down_proj": 3},
        },
    ),
    "some-layers": plain(
        "llama", with_attention(layers_to_transform=[1, 2], exclude_modules=["o_proj"])
    ),
    "ends": plain("llama", {"target_modules": [*ENDS, "k_proj"]}),
    "dora": Case("llama", {"target_modules": [*ENDS, *ATTENTION], "use_dora": True}),
    "dora-conv1d": Case("gpt2", LINEAR | {"use_dora": True, "fan_in_fan_out": True}),
    "biases": Case("llama-biases", with_attention(bias="all", lora_bias=True)),
    "whole-modules": Case("llama", with_attention(modules_to_save=["lm_head", "norm", "mlp"])),
    "tokens": Case("llama", with_attention(trainable_token_indices=[7, 3, 300])),
    "tokens-by-layer": Case(
        "llama", with_attention(trainable_token_indices={"embed_tokens": [5], "lm_head": [9, 4]})
    ),
    "tied-tokens": Case("qwen3", with_attention(trainable_token_indices=[7, 3])),
    "tied-tokens-apart": one_sided(
        with_attention(trainable_token_indices={"embed_tokens": [5], "lm_head": [9, 4]})
    ),
    "tied-tokens-in-head": one_sided(with_attention(trainable_token_indices={"lm_head": [9]})),
    "tied-tokens-and-factors": one_sided(
        {"target_modules": ["lm_head"], "trainable_token_indices": [5]}
    ),
    "tied-embedding": one_sided({"target_modules": ["embed_tokens"]}),
    "tied-head": one_sided({"target_modules": ["lm_head", "c_fc"]}, "gpt2"),
    "tied-both": one_sided({"target_modules": ENDS}),
    "tied-kept": one_sided({"target_modules": ENDS, "ensure_weight_tying": True}),
    "tied-copy": Case("qwen3", with_attention(modules_to_save=["embed_tokens"])),
    "tied-copies": Case("gemma3", with_attention(modules_to_save=ENDS)),
    "tied-copy-kept": Case("qwen3", with_attention(modules_to_save=ENDS, ensure_weight_tying=True)),
    "grown": Case("llama", with_attention(), 330),
    "grown-tied": Case("qwen3", with_attention(), 330),
    "grown-copies": Case("qwen3", with_attention(modules_to_save=ENDS), 330),
    "grown-factors": Case("llama", {"target_modules": ENDS}, 330),
    "grown-tokens": Case("qwen3", with_attention(trainable_token_indices=[321, 320, 4]), 322),
    "only-new-tokens": Case(
        "qwen3", with_attention(trainable_token_indices=[321, 320]), 322, saves_embeddings=False
    ),
    # As TRL's SFTTrainer sets it up after it has copied a chat template with new tokens.
    "trl": Case(
        "llama",
        with_attention(
            trainable_token_indices={"embed_tokens": [320, 321]}, modules_to_save=["lm_head"]
        ),
        322,
    ),
    "shrunk": Case("llama", {"target_modules": ["embed_tokens"]}, 310),
    "experts": plain("qwen3-moe", with_attention(target_parameters=STACKS)),
    "experts-stacked": plain(
        "qwen3-moe-stacks",
        {"target_parameters": [*STACKS, "gate.weight"], "rank_pattern": {"experts.down_proj": 2}},
    ),
    "experts-down": plain("qwen3.5-moe", with_attention(target_parameters=STACKS[1:])),
    "experts-by-name": plain("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "experts-gemma4": plain("gemma4-moe", LINEAR | {"target_parameters": STACKS[:1]}),
    "experts-scaled": Case("gemma4-moe", with_attention(target_parameters=STACKS)),
}


def save_base(name, folder):
    """With fewer layers than the families' own tests need."""
    case = MODELS[name]
    settings = json.loads(json.dumps(case.settings))
    sizes = settings.get("text_config", settings)
    if "Gemma4" not in case.model_class:
        sizes["num_hidden_layers"] = 6 if "Gemma3" in case.model_class else LAYERS
    return seeded_models.save(case._replace(settings=settings), folder)


def trained(case, base):
    """The adapter's values are random, as if training had moved all that it could."""
    import peft
    import torch
    import transformers

    torch.manual_seed(1)
    kind = getattr(transformers, MODELS[case.model].model_class)
    model = kind.from_pretrained(base, dtype=torch.float32)
    if case.tokens:
        model.resize_token_embeddings(case.tokens, mean_resizing=False)
    settings = json.loads(json.dumps({"r": 4, "lora_alpha": 6} | case.settings))
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    with torch.no_grad():
        for values in model.parameters():
            if values.requires_grad:
                values += 0.04 * torch.randn_like(values)
    return model.eval()
