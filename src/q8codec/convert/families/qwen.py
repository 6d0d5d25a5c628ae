"""Qwen2 (and Qwen2.5), Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from q8codec.convert.config import Config
from q8codec.convert.families import common
from q8codec.convert.family import Family, biases


def _window_if_used(config: Config) -> int | None:
    return common.window_if_set(config) if config.flag("use_sliding_window") else None


def _window_of_later_layers(config: Config) -> int | None:
    if config.get("layer_types") is None:
        slides = config.count("max_window_layers", least=0) < config.count("num_hidden_layers")
    else:
        slides = common.SLIDING in config.items("layer_types")
    return _window_if_used(config) if slides else None


_DEFAULTS = common.DEFAULTS | {
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

QWEN2 = Family(
    architecture="qwen2",
    model_types=["qwen2"],
    classes=["Qwen2ForCausalLM", "Qwen2Model"],
    defaults=_DEFAULTS,
    requires=common.REQUIRES | {"hidden_act": common.SILU},
    checks=[common.whole_groups, common.heads_fill_hidden],
    keys=common.DECODER_KEYS,
    rope_types=["default", "dynamic", "linear", "yarn"],
    ignored_window=_window_of_later_layers,
    weights=common.ends(),
    layer_weights=[
        *common.NORMS,
        *common.ATTENTION,
        *biases([common.QUERY, common.KEY, common.VALUE]),
        *common.feed_forward(),
    ],
)

QWEN3 = replace(
    QWEN2,
    architecture="qwen3",
    model_types=["qwen3"],
    classes=["Qwen3ForCausalLM", "Qwen3Model"],
    defaults=_DEFAULTS | {"head_dim": 128},
    requires={**QWEN2.requires, "attention_bias": [False]},
    checks=[common.whole_groups],
    layer_weights=[*common.NORMS, *common.ATTENTION, *common.head_norms(), *common.feed_forward()],
)

QWEN3_MOE = replace(
    QWEN3,
    architecture="qwen3moe",
    model_types=["qwen3_moe"],
    classes=["Qwen3MoeForCausalLM"],
    defaults=_DEFAULTS
    | {
        "num_experts": common.same_as("num_local_experts"),
        "num_experts_per_tok": 8,
        "norm_topk_prob": lambda _: False,
    },
    requires={
        **QWEN3.requires,
        "norm_topk_prob": [True],
        "decoder_sparse_step": [1],
        "mlp_only_layers": [[]],
    },
    keys={
        **common.DECODER_KEYS,
        **common.expert_keys("num_experts_per_tok"),
        "expert_feed_forward_length": common.EXPERT_WIDE,
    },
    ignored_window=_window_if_used,
    layer_weights=[*common.NORMS, *common.ATTENTION, *common.head_norms(), *common.experts()],
)
