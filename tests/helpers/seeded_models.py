"""Small models of every family, which transformers builds and saves with seeded weights.

All have more than ten layers and, where they have them, grouped heads and more than ten experts,
so that a wrong order of names or rows changes the result.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenizer_folders import editing, tiny, write_json

VOCABULARY, CONTEXT = 320, 256
ANSWERS = ["yes", "no"]
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GROUPED = SIZES | {"num_key_value_heads": 2}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
QWEN3_MOE = GROUPED | EXPERTS | {"head_dim": 32, "norm_topk_prob": True}
MIXTRAL = GROUPED | {"num_local_experts": 12, "num_experts_per_tok": 3}
QWEN35 = GROUPED | {
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
QWEN35_MOE = QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 64}
GEMMA3 = GROUPED | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
GEMMA4 = GROUPED | {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 8,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": VOCABULARY,
}
GEMMA4_SMALL = GEMMA4 | {
    "hidden_size_per_layer_input": 32,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 4,
    "num_kv_shared_layers": 6,
    "use_double_wide_mlp": True,
}
GEMMA4_MOE = GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 12,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}
GEMMA4_UNIFIED = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
UNIFIED_SENSES = {
    "vision_config": {"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32},
    "audio_config": {"audio_embed_dim": 32},
}
ROBERTA = SIZES | {"type_vocab_size": 1, "bos_token_id": 0, "pad_token_id": 1}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIGLIP = VISION | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = ORIGINAL | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
STRETCHED = {"max_position_embeddings": 2048, "original_max_position_embeddings": CONTEXT}
LONG_ROPE = {
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.0, 1.5, 2.5, 4.0, 6.0, 9.0],
}


def rope(kind, theta=5000.0, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


def as_transformers_4(folder):
    """Rope settings at the top level, and no list of layer types."""
    with editing(folder / "config.json") as outer:
        config = outer.get("text_config", outer)
        scaling = config.pop("rope_parameters")
        if "full_attention" in scaling:
            config["rope_local_base_freq"] = scaling["sliding_attention"]["rope_theta"]
            config["sliding_window_pattern"] = config.pop("layer_types").index("full_attention") + 1
            scaling = scaling["full_attention"]
        for key in {"rope_theta", "partial_rotary_factor"} & scaling.keys():
            config[key] = scaling.pop(key)
        config["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
        if scaling["rope_type"] in ("yarn", "longrope"):
            scaling["type"] = scaling.pop("rope_type")


def with_global_sizes(folder):
    """As Gemma 4 was released, before transformers had `per_layer_config`."""
    with editing(folder / "config.json") as config:
        del config["per_layer_config"]
        config |= {"global_head_dim": 64, "num_global_key_value_heads": 1}


def with_n_ctx(folder):
    """llama.cpp's converter needs this key, which transformers no longer writes."""
    with editing(folder / "config.json") as config:
        config["n_ctx"] = CONTEXT


def pooled(mode):
    def add(folder):
        kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        modules = [{"type": f"sentence_transformers.models.{k}", "path": kinds[k]} for k in kinds]
        write_json(folder / "modules.json", modules)
        (folder / "1_Pooling").mkdir()
        write_json(folder / "1_Pooling/config.json", {f"pooling_mode_{mode}": True})

    return add


def with_dense_layers(folder):
    """As EmbeddingGemma has them."""
    import torch
    from safetensors.torch import save_file

    pooled("mean_tokens")(folder)
    modules = json.loads((folder / "modules.json").read_bytes())
    for number, (inputs, outputs) in {2: (64, 256), 3: (256, 64)}.items():
        path = f"{number}_Dense"
        modules.insert(number, {"type": "sentence_transformers.models.Dense", "path": path})
        (folder / path).mkdir()
        plain = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
        sizes = {"in_features": inputs, "out_features": outputs}
        write_json(folder / path / "config.json", sizes | plain)
        weight = torch.randn(outputs, inputs) / inputs**0.5
        save_file({"linear.weight": weight}, folder / path / "model.safetensors")
    write_json(folder / "modules.json", modules)


def named_qwen3_reranker(folder):
    with editing(folder / "config.json") as config:
        config["_name_or_path"] = "Qwen/Qwen3-Reranker-0.6B"


def edit_weights(folder, change):
    from safetensors.torch import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    weights = {name: values.clone() for name, values in change(weights).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def with_draft_layer(folder):
    """Qwen3.5 is released with one, which transformers neither loads nor saves."""
    import torch

    def add(weights):
        draft = {
            "mtp.layers.0." + name.partition("layers.3.")[2]: values.flip(0)
            for name, values in weights.items()
            if "layers.3." in name
        }
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        draft |= {f"mtp.{name}.weight": torch.randn(64).bfloat16() for name in norms}
        return weights | draft | {"mtp.fc.weight": torch.randn(64, 128).bfloat16()}

    edit_weights(folder, add)
    with editing(folder / "config.json") as config:
        config.get("text_config", config)["mtp_num_hidden_layers"] = 1


class Case(NamedTuple):
    model_class: str
    settings: dict
    edit: Callable = lambda folder: None
    tokenizer: str = "byte-level"
    dtype: str = "bfloat16"
    saving: dict | None = None
    pooling: str | None = None


AS_RUN = {"save_original_format": False}  # experts in stacks
CASES = {
    "llama": Case("LlamaForCausalLM", GROUPED, saving={"max_shard_size": "300KB"}),
    "llama-3": Case(
        "LlamaForCausalLM",
        GROUPED | rope("llama3", **LLAMA3) | {"head_dim": 32, "tie_word_embeddings": True},
        as_transformers_4,
    ),
    "llama-biases": Case(
        "LlamaForCausalLM",
        GROUPED | rope("linear", factor=2.0) | {"attention_bias": True, "mlp_bias": True},
        dtype="float16",
    ),
    "llama-odd-rows": Case(
        "LlamaForCausalLM",
        GROUPED | rope("dynamic", factor=2.0) | {"intermediate_size": 80},
        dtype="float32",
    ),
    "llama-longrope": Case(
        "LlamaForCausalLM",
        GROUPED | {"head_dim": 12} | STRETCHED | rope("longrope", **LONG_ROPE),
        as_transformers_4,
    ),
    "smollm3": Case("SmolLM3ForCausalLM", GROUPED, as_transformers_4),
    "smollm3-yarn": Case("SmolLM3ForCausalLM", GROUPED | rope("yarn", factor=2.0, **ORIGINAL)),
    "mistral": Case("MistralForCausalLM", GROUPED | {"sliding_window": None}, as_transformers_4),
    "mistral-window": Case("MistralForCausalLM", GROUPED | {"sliding_window": 48}),
    "mixtral": Case("MixtralForCausalLM", MIXTRAL),
    "mixtral-stacks": Case("MixtralForCausalLM", MIXTRAL, saving=AS_RUN),
    "qwen2": Case("Qwen2ForCausalLM", GROUPED),
    "qwen2-yarn": Case(
        "Qwen2ForCausalLM", GROUPED | rope("yarn", factor=4.0, **ORIGINAL), as_transformers_4
    ),
    "qwen3": Case("Qwen3ForCausalLM", GROUPED | {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-attention-factor": Case(
        "Qwen3ForCausalLM",
        GROUPED | {"head_dim": 32} | rope("yarn", factor=4.0, attention_factor=1.4, **ORIGINAL),
    ),
    "qwen3-embedding": Case("Qwen3Model", GROUPED, pooled("lasttoken"), pooling="last"),
    "qwen3-moe": Case("Qwen3MoeForCausalLM", QWEN3_MOE, as_transformers_4),
    "qwen3-moe-stacks": Case("Qwen3MoeForCausalLM", QWEN3_MOE, saving=AS_RUN),
    "qwen3.5": Case(
        "Qwen3_5ForConditionalGeneration",
        {"text_config": QWEN35, "vision_config": QWEN_VISION | {"out_hidden_size": 64}},
        with_draft_layer,
    ),
    "qwen3.5-yarn": Case(
        "Qwen3_5ForCausalLM",
        QWEN35 | {"full_attention_interval": 3} | rope("yarn", factor=4.0, **ORIGINAL),
    ),
    "qwen3.5-moe": Case("Qwen3_5MoeForCausalLM", QWEN35_MOE, with_draft_layer),
    "phi3": Case("Phi3ForCausalLM", GROUPED | {"original_max_position_embeddings": CONTEXT}),
    "phi3-longrope": Case(
        "Phi3ForCausalLM",
        GROUPED | STRETCHED | rope("longrope", partial_rotary_factor=0.75, **LONG_ROPE),
        as_transformers_4,
    ),
    "gemma3": Case(
        "Gemma3ForCausalLM",
        GEMMA3 | {"final_logit_softcapping": 5.0},
        tokenizer="tokenizer.model",
        dtype="float16",
    ),
    "gemma3-vision": Case(
        "Gemma3ForConditionalGeneration",
        {
            "text_config": GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            "vision_config": SIGLIP,
            "mm_tokens_per_image": 4,
        },
        as_transformers_4,
        "tokenizer.model",
    ),
    "gemma3-period": Case(
        "Gemma3ForCausalLM", GEMMA3 | {"sliding_window_pattern": 4}, tokenizer="tokenizer.model"
    ),
    "gemma4": Case(
        "Gemma4ForConditionalGeneration",
        {"text_config": GEMMA4_SMALL, "vision_config": VISION},
        tokenizer="never",
    ),
    "gemma4-moe": Case("Gemma4ForCausalLM", GEMMA4_MOE, with_global_sizes, "never"),
    "gemma4-unified": Case(
        "Gemma4UnifiedForConditionalGeneration",
        {"text_config": GEMMA4_UNIFIED, **UNIFIED_SENSES},
        tokenizer="never",
    ),
    "gpt2": Case(
        "GPT2LMHeadModel",
        {key: value for key, value in SIZES.items() if key != "intermediate_size"},
        with_n_ctx,
        dtype="float32",
    ),
    "bert": Case("BertModel", SIZES, pooled("mean_tokens"), "wordpiece", "float32", pooling="mean"),
    "bert-masked": Case("BertForMaskedLM", SIZES, pooled("cls_token"), "wordpiece", pooling="cls"),
    "roberta": Case("RobertaModel", ROBERTA, pooled("cls_token"), "roberta", pooling="cls"),
    "xlm-roberta": Case(
        "XLMRobertaModel", ROBERTA, pooled("mean_tokens"), "unigram", "float32", pooling="mean"
    ),
    "xlm-roberta-reranker": Case(
        "XLMRobertaForSequenceClassification",
        ROBERTA | {"num_labels": 1},
        tokenizer="unigram",
        pooling="rank",
    ),
    "gemma3-embedding": Case(
        "Gemma3TextModel",
        GEMMA3 | {"use_bidirectional_attention": True},
        with_dense_layers,
        "tokenizer.model",
        pooling="mean",
    ),
    "qwen3-reranker": Case(
        "Qwen3ForCausalLM", GROUPED | {"head_dim": 32}, named_qwen3_reranker, pooling="rank"
    ),
}


def _randomize(model):
    """transformers starts norms at one and biases at zero, where a mix-up would not show."""
    import torch

    scalars = [values for name, values in model.named_buffers() if name.endswith("layer_scalar")]
    with torch.no_grad():
        for name, values in model.named_parameters():
            if values.ndim > 1:
                values.normal_(0, 0.7 / values.shape[-1] ** 0.5)
            else:
                values += 0.1 * torch.randn_like(values)
            # Sharp attention and quick forgetting would magnify rounding until it hid mistakes.
            if name.endswith("q_norm.weight") and "gemma4" in model.config.model_type:
                values *= 0.15
            if name.endswith("A_log"):
                values.uniform_(-4, -2)
            if name.endswith("linear_attn.norm.weight"):
                values *= 0.3
        for values in scalars:
            values.uniform_(0.7, 1)


def write_tokenizer(case, folder):
    # Gemma 4's vocabulary has no padding, which llama.cpp's converter would cut off.
    added = [f"<{n}>" for n in range(29)] if "Gemma4" in case.model_class else []
    added += ANSWERS * (case.pooling == "rank")
    tiny(case.tokenizer, folder, size=VOCABULARY, added=added)


def save(case, folder):
    import torch
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, case.model_class)
    model = kind(kind.config_class(**json.loads(json.dumps(case.settings))))
    _randomize(model)
    write_tokenizer(case, folder)
    model.to(getattr(torch, case.dtype)).save_pretrained(folder, **(case.saving or {}))
    case.edit(folder)
    return folder


def run_in_transformers(folder, tokens, pooling=None):
    """Each token's logits, the pooled embedding or a reranker's score, computed in float32."""
    import torch
    import transformers
    from safetensors.torch import load_file

    (name,) = json.loads((folder / "config.json").read_bytes())["architectures"]
    kind = getattr(transformers, name) if pooling in (None, "rank") else transformers.AutoModel
    model = kind.from_pretrained(folder, dtype=torch.float32).eval()
    with torch.no_grad():
        output = model(input_ids=torch.tensor([tokens]))
    if not pooling:
        return output.logits[0].numpy()
    if pooling == "rank" and name.endswith("ForCausalLM"):
        added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
        ids = {token["content"]: token["id"] for token in added}
        return output.logits[0, -1, [ids[answer] for answer in ANSWERS]].softmax(0)[:1].numpy()
    if pooling == "rank":
        return output.logits[0].numpy()
    states = output.last_hidden_state[0].numpy()
    vector = {"mean": states.mean(0), "cls": states[0], "last": states[-1]}[pooling]
    for path in sorted(folder.glob("*_Dense/model.safetensors")):
        vector = load_file(path)["linear.weight"].float().numpy() @ vector
    return vector


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
