"""The text model of Gemma 4, whose layers differ in size and may share their keys and values."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from q8codec.convert.config import Config
from q8codec.convert.families import common, gemma3
from q8codec.convert.families.common import (
    EXPERT_WIDE,
    EXPERTS,
    FULL,
    HIDDEN,
    SLIDING,
    WIDE,
    matrix,
    norm,
)
from q8codec.convert.family import Family, Weight, flag, only

_INPUT = "hidden_size_per_layer_input"
_ALL_INPUTS = f"num_hidden_layers*{_INPUT}"


def _sliding_layers(config: Config) -> list[bool]:
    types = config.items("layer_types", config.count("num_hidden_layers"))
    if any(kind not in (FULL, SLIDING) for kind in types):
        config.refuse("layer_types", f"each must be {FULL} or {SLIDING}")
    # transformers gives the last layer full attention, whatever the config says.
    return [kind == SLIDING for kind in types[:-1]] + [False]


def _slides(layer: Config) -> bool:
    return _sliding_layers(layer)[layer.count("layer", least=0)]


def _layers_with_keys(config: Config) -> int:
    """The layers after these use the keys and values of the last two."""
    return config.count("num_hidden_layers") - config.count("num_kv_shared_layers", least=0)


def _has_keys(layer: Config) -> bool:
    return layer.count("layer", least=0) < _layers_with_keys(layer)


def _has_values(layer: Config) -> bool:
    """In some models, full attention takes its keys as its values."""
    return _slides(layer) or not layer.flag("attention_k_eq_v")


def _has_inputs(config: Config) -> bool:
    return bool(config.get(_INPUT))


def _layer_settings(layer: Config) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if "per_layer_config" in layer.values:  # as later versions of transformers 5 write it
        overrides = layer.inner("per_layer_config")
        for key in overrides.values:
            if key.lstrip("0") == str(layer.get("layer")).lstrip("0"):
                settings |= overrides.section(key)
        if settings.keys() - {"head_dim", "num_key_value_heads"}:
            layer.refuse("per_layer_config", "q8codec knows only its head_dim and key-value heads")
    elif not _slides(layer):
        settings["head_dim"] = layer.count("global_head_dim")
        if layer.flag("attention_k_eq_v") and layer.get("num_global_key_value_heads") is not None:
            settings["num_key_value_heads"] = layer.count("num_global_key_value_heads")
    if layer.flag("use_double_wide_mlp") and not _has_keys(layer):
        settings[WIDE] = layer.size(f"2*{WIDE}")
    return settings


def _each_layer(key: str) -> Callable[[Config], int | list[int]]:
    def value(config: Config) -> int | list[int]:
        values = [layer.count(key) for layer in GEMMA4.layers(config)]
        return values if len(set(values)) > 1 else values[0]

    return value


def _full_head_dim(config: Config) -> int:
    return GEMMA4.layers(config)[-1].count("head_dim")


def _check_layers(config: Config) -> None:
    layers, with_keys = GEMMA4.layers(config), _layers_with_keys(config)
    full_size = _full_head_dim(config)
    for layer in layers:
        common.whole_groups(layer)
        layer.require("head_dim", config.count("head_dim") if _slides(layer) else full_size)
    last_two = _sliding_layers(config)[: max(with_keys, 0)][-2:]
    if with_keys < 2 or (with_keys < len(layers) and last_two != [True, False]):
        config.refuse(
            "num_kv_shared_layers", "llama.cpp needs a sliding and a full layer just before them"
        )


def _if_experts(value: Callable[[Config], int]) -> Callable[[Config], int | None]:
    return lambda config: value(config) if config.flag("enable_moe_block") else None


_EXPERT_KEYS = common.expert_keys("top_k_experts") | {
    "expert_feed_forward_length": lambda config: config.count(EXPERT_WIDE)
}
_QUERY_NORM, _KEY_NORM = common.head_norms()
_EXPERTS = [
    matrix("ffn_gate_inp", "router.proj", EXPERTS, HIDDEN),
    Weight("ffn_gate_inp.scale", "router.scale", (HIDDEN,)),
    Weight("ffn_down_exps.scale", "router.per_expert_scale", (EXPERTS,)),
    Weight(
        "ffn_gate_up_exps.weight", "experts.gate_up_proj", (EXPERTS, f"2*{EXPERT_WIDE}", HIDDEN)
    ),
    Weight("ffn_down_exps.weight", "experts.down_proj", (EXPERTS, HIDDEN, EXPERT_WIDE)),
    norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    norm("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    norm("post_ffw_norm_2", "post_feedforward_layernorm_2"),
]
# In the small models, each layer has an embedding of its own.
_INPUT_TABLES = [
    matrix("per_layer_token_embd", "embed_tokens_per_layer", common.VOCABULARY, _ALL_INPUTS),
    matrix("per_layer_model_proj", "per_layer_model_projection", _ALL_INPUTS, HIDDEN),
    norm("per_layer_proj_norm", "per_layer_projection_norm", size=_INPUT),
]
_LAYER_INPUT = [
    matrix("inp_gate", "per_layer_input_gate", _INPUT, HIDDEN),
    matrix("proj", "per_layer_projection", HIDDEN, _INPUT),
    norm("post_norm", "post_per_layer_input_norm"),
]

GEMMA4: Family = Family(
    architecture="gemma4",
    model_types=["gemma4", "gemma4_text"],
    classes=["Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"],
    defaults=gemma3.DEFAULTS
    | {
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "global_head_dim": 512,
        "num_kv_shared_layers": 0,
        _INPUT: 256,
        EXPERT_WIDE: common.same_as("expert_intermediate_size"),
        "layer_types": lambda config: common.every_nth_full(gemma3.USUAL_PERIOD, SLIDING, config),
        "rope_theta": None,  # each type of layer must have its own
        "rope_parameters": lambda _: {
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            SLIDING: {"rope_type": "default", "rope_theta": 10_000},
        },
    },
    requires=gemma3.REQUIRES
    | {"use_bidirectional_attention": (False, "vision"), "rope_scaling": ()},
    checks=[_check_layers],
    keys={
        **gemma3.KEYS,
        "feed_forward_length": _each_layer(WIDE),
        "attention.head_count_kv": _each_layer("num_key_value_heads"),
        "attention.key_length": _full_head_dim,
        "attention.value_length": _full_head_dim,
        "rope.dimension_count": _full_head_dim,
        "attention.key_length_swa": "head_dim",
        "attention.value_length_swa": "head_dim",
        "rope.dimension_count_swa": "head_dim",
        "attention.sliding_window_pattern": _sliding_layers,
        "attention.shared_kv_layers": lambda config: config.count("num_kv_shared_layers", least=0),
        "embedding_length_per_layer_input": lambda config: (
            config.count(_INPUT) if _has_inputs(config) else 0
        ),
        **{key: _if_experts(value) for key, value in _EXPERT_KEYS.items()},
    },
    rope_types=["proportional"],
    rope_by_layer_type=True,
    partial_rope=True,
    weights=[*common.ends(), *only(_has_inputs, _INPUT_TABLES)],
    layer_settings=_layer_settings,
    layer_weights=[
        *gemma3.norms(),
        common.QUERY,
        _QUERY_NORM,
        # Some checkpoints hold these three even in the layers that do not use them.
        common.KEY._replace(required=_has_keys),
        _KEY_NORM._replace(required=_has_keys),
        common.VALUE._replace(required=_has_keys, when=_has_values),
        common.ATTENTION_OUTPUT,
        *common.feed_forward(),
        *only(flag("enable_moe_block"), _EXPERTS),
        *only(_has_inputs, _LAYER_INPUT),
        Weight("layer_output_scale.weight", "layer_scalar", ("1",)),
    ],
    left_out={
        "the vision model": r"^(vision_tower|vision_embedder|embed_vision)\.",
        "the audio model": r"^(audio_tower|embed_audio)\.",
    },
)

# The 12B model, which takes images and sound without encoders. Its text model is Gemma 4's.
GEMMA4_UNIFIED = replace(
    GEMMA4,
    model_types=["gemma4_unified", "gemma4_unified_text"],
    classes=["Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"],
    defaults={
        **GEMMA4.defaults,
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
        _INPUT: 0,
    },
    requires={**GEMMA4.requires, _INPUT: [0], "enable_moe_block": [False]},
)
