"""Llama (with SmolLM and many others), and its near copies: SmolLM3, Mistral and Mixtral."""

from dataclasses import replace

from q8codec.convert.config import Config
from q8codec.convert.families import common
from q8codec.convert.family import Family, biases, flag, only
from q8codec.convert.rope import rope_settings
from q8codec.convert.steps import pair_rotary

_ATTENTION = [
    common.QUERY._replace(step=pair_rotary),
    common.KEY._replace(step=pair_rotary),
    common.VALUE,
    common.ATTENTION_OUTPUT,
]
_LAYER = [*common.NORMS, *_ATTENTION, *common.feed_forward()]
_KEYS = common.DECODER_KEYS | {"vocab_size": "vocab_size", "rope.dimension_count": "head_dim"}
_NO_ROPE_PERIOD = 4  # of SmolLM3; llama.cpp runs no other


def _longrope_if_used(config: Config) -> str | None:
    """For this architecture, llama.cpp loads LongRoPE's factors only if the file names it."""
    return "longrope" if rope_settings(config).get("rope_type") == "longrope" else None


def _in_older_builds(config: Config) -> str | None:
    return "cannot load a Llama with LongRoPE" if _longrope_if_used(config) else None


def _layers_with_rope(config: Config) -> list[bool]:
    return [bool((n + 1) % _NO_ROPE_PERIOD) for n in range(config.count("num_hidden_layers"))]


def _check_layers_with_rope(config: Config) -> None:
    usual = _layers_with_rope(config)
    if config.get("no_rope_layers") is None:
        config.require("no_rope_layer_interval", _NO_ROPE_PERIOD)
    elif config.items("no_rope_layers")[: len(usual)] != usual:
        config.refuse("no_rope_layers", "llama.cpp leaves rope out of every fourth layer")


def _window_of_listed_layers(config: Config) -> int | None:
    if config.get("layer_types") is None:
        slides = config.flag("use_sliding_window")
    else:
        slides = common.SLIDING in config.items("layer_types")
    return common.window_if_set(config) if slides else None


LLAMA = Family(
    architecture="llama",
    model_types=["llama"],
    classes=["LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"],
    defaults=common.DEFAULTS | {"max_position_embeddings": 2048},
    requires=common.REQUIRES | {"hidden_act": common.SILU},
    checks=[common.whole_groups],
    keys=_KEYS | {"rope.scaling.type": _longrope_if_used},
    rope_types=["default", "dynamic", "linear", "yarn", "llama3", "longrope"],
    in_older_builds=_in_older_builds,
    weights=common.ends(),
    layer_weights=[
        *_LAYER,
        *only(flag("attention_bias"), biases(_ATTENTION)),
        *only(flag("mlp_bias"), biases(common.feed_forward())),
    ],
)

SMOLLM3 = replace(
    LLAMA,
    architecture="smollm3",
    model_types=["smollm3"],
    classes=["SmolLM3ForCausalLM"],
    defaults=common.DEFAULTS
    | {"max_position_embeddings": 32_768, "rope_theta": 2e6, "tie_word_embeddings": True},
    requires={**LLAMA.requires, "attention_bias": [False], "mlp_bias": [False]},
    checks=[common.whole_groups, _check_layers_with_rope],
    keys=_KEYS | {"attention.rope_pattern": _layers_with_rope},
    rope_types=["default", "dynamic", "linear", "yarn"],
    ignored_window=_window_of_listed_layers,
    layer_weights=_LAYER,
)

MISTRAL = replace(
    LLAMA,
    model_types=["mistral"],
    classes=["MistralForCausalLM", "MistralModel"],
    defaults=common.DEFAULTS | {"max_position_embeddings": 131_072, "sliding_window": 4096},
    ignored_window=common.window_if_set,
    layer_weights=_LAYER,
)

MIXTRAL = replace(
    MISTRAL,
    model_types=["mixtral"],
    classes=["MixtralForCausalLM"],
    defaults=common.DEFAULTS
    | {
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": common.same_as("num_local_experts"),
        "num_experts_per_tok": 2,
    },
    keys={**LLAMA.keys, **common.expert_keys("num_experts_per_tok")},
    renames={
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    },
    layer_weights=[*common.NORMS, *_ATTENTION, *common.experts(common.WIDE)],
)
