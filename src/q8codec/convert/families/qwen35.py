"""The text models of Qwen3.5, in which most layers have linear attention (a gated delta net)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.convert.config import Config
from q8codec.convert.families import common
from q8codec.convert.families.common import HIDDEN, WIDE, matrix, norm
from q8codec.convert.family import Family, Weight, only
from q8codec.convert.rope import rope_settings, rotated_size
from q8codec.convert.steps import plus_one
from q8codec.files.gguf.schema import JOINED_TENSORS
from q8codec.files.tensor import StoredTensor
from q8codec.transforms import derived

_LINEAR = "linear_attention"
_KEY_HEADS, _VALUE_HEADS = "linear_num_key_heads", "linear_num_value_heads"
_VALUES = f"{_VALUE_HEADS}*linear_value_head_dim"
_QUERIES_AND_KEYS = f"2*{_KEY_HEADS}*linear_key_head_dim"
_CHANNELS = f"{_QUERIES_AND_KEYS}+{_VALUES}"
_SHARED_WIDE = "shared_expert_intermediate_size"


def _head_order(config: Config) -> Array:
    """transformers groups the value heads by their key head; llama.cpp deals them out in turn."""
    return np.arange(config.count(_VALUE_HEADS)).reshape(config.count(_KEY_HEADS), -1).T.ravel()


def _deal_rows(tensor: StoredTensor, config: Config, first: int = 0) -> StoredTensor:
    """Reorder the rows from `first` on, which belong to the value heads."""
    order = _head_order(config)
    size = (tensor.shape[0] - first) // len(order)

    def origin(rows: Array) -> Array:
        head, within = np.divmod(np.maximum(rows - first, 0), size)
        return np.where(rows < first, rows, first + order[head] * size + within)

    return derived.picked_rows(tensor, origin)


def _deal_channels(tensor: StoredTensor, config: Config) -> StoredTensor:
    rows = derived.reshaped(tensor, (tensor.shape[0], tensor.shape[-1]))
    return _deal_rows(rows, config, first=config.size(_QUERIES_AND_KEYS))


def _deal_columns(tensor: StoredTensor, config: Config) -> StoredTensor:
    return derived.picked_columns(tensor, _head_order(config))


def _decay_rates(tensor: StoredTensor, config: Config) -> StoredTensor:
    return derived.computed(_deal_rows(tensor, config), lambda logs: -np.exp(logs.astype(float)))


def _period(config: Config) -> int:
    return common.full_attention_period(_LINEAR, config)


def _is_linear(layer: Config) -> bool:
    return bool((layer.get("layer") + 1) % _period(layer))


def _recurrent_layers(config: Config) -> list[bool]:
    drafts = [False] * config.get("draft_layers")
    return [kind == _LINEAR for kind in config.items("layer_types")] + drafts


def _sections(config: Config) -> list[int]:
    rope = Config(rope_settings(config).values, {"mrope_section": [11, 11, 10]})
    listed = rope.listed("mrope_section", 3)
    sections = [listed.count(key, most=1 << 16) for key in listed.values]
    # llama.cpp deals the pairs out to the three sections, and does not rotate any left over.
    pairs = range(min(sum(sections), rotated_size(config) // 2))
    if any(pair // 3 >= sections[pair % 3] for pair in pairs):
        rope.refuse("mrope_section", "llama.cpp needs sections of nearly equal size")
    return [*sections, 0]


def _check_linear_heads(config: Config) -> None:
    config.require("linear_value_head_dim", config.count("linear_key_head_dim"))
    if config.count(_VALUE_HEADS) % config.count(_KEY_HEADS):
        config.refuse(_KEY_HEADS, f"it must divide {_VALUE_HEADS}")


_NORMS = [
    norm("attn_norm", "input_layernorm", plus_one),
    norm("post_attention_norm", "post_attention_layernorm", plus_one),
]
_FULL_ATTENTION = [
    common.QUERY._replace(shape=(f"2*{common.QUERIES}", HIDDEN)),  # with a gate for each head
    common.KEY,
    common.VALUE,
    common.ATTENTION_OUTPUT,
    *common.head_norms(plus_one),
]
_LINEAR_ATTENTION = [
    matrix("attn_qkv", "linear_attn.in_proj_qkv", _CHANNELS, HIDDEN, _deal_channels),
    matrix("attn_gate", "linear_attn.in_proj_z", _VALUES, HIDDEN, _deal_rows),
    matrix("ssm_alpha", "linear_attn.in_proj_a", _VALUE_HEADS, HIDDEN, _deal_rows),
    matrix("ssm_beta", "linear_attn.in_proj_b", _VALUE_HEADS, HIDDEN, _deal_rows),
    matrix("ssm_out", "linear_attn.out_proj", HIDDEN, _VALUES, _deal_columns)._replace(
        reorders_columns=True
    ),
    norm("ssm_norm", "linear_attn.norm", size="linear_value_head_dim"),
    Weight("ssm_a", "linear_attn.A_log", (_VALUE_HEADS,), _decay_rates),
    Weight("ssm_dt.bias", "linear_attn.dt_bias", (_VALUE_HEADS,), _deal_rows),
    Weight(
        "ssm_conv1d.weight",
        "linear_attn.conv1d.weight",
        (_CHANNELS, "1", "linear_conv_kernel_dim"),
        _deal_channels,
    ),
]
_MIXERS = [
    *_NORMS,
    *only(_is_linear, _LINEAR_ATTENTION),
    *only(lambda layer: not _is_linear(layer), _FULL_ATTENTION),
]
_EXPERTS = [
    *common.experts(),
    *common.feed_forward(_SHARED_WIDE, "_shexp", "mlp.shared_expert"),
    matrix("ffn_gate_inp_shexp", "mlp.shared_expert_gate", "1", HIDDEN),
]


def _in_older_builds(config: Config) -> str | None:
    fault = "cannot load the draft layer, which --no-draft (in Python, draft=False) leaves out"
    return fault if config.get("draft_layers") else None


def _draft(feed_forward: Sequence[Weight]) -> list[Weight]:
    layer = [*_NORMS, *_FULL_ATTENTION, *feed_forward]
    return [
        matrix("nextn.eh_proj", "mtp.fc", HIDDEN, f"2*{HIDDEN}"),
        norm("nextn.enorm", "mtp.pre_fc_norm_embedding", plus_one),
        norm("nextn.hnorm", "mtp.pre_fc_norm_hidden", plus_one),
        norm("nextn.shared_head_norm", "mtp.norm", plus_one),
        *(weight._replace(source=f"mtp.layers.0.{weight.source}") for weight in layer),
    ]


QWEN35 = Family(
    architecture="qwen35",
    model_types=["qwen3_5", "qwen3_5_text"],
    classes=["Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM", "Qwen3_5TextModel"],
    defaults=common.DEFAULTS
    | {
        "max_position_embeddings": 32_768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "full_attention_interval": 4,
        "layer_types": lambda config: common.every_nth_full(
            config.count("full_attention_interval"), _LINEAR, config
        ),
    },
    requires=common.REQUIRES | {"hidden_act": common.SILU, "attention_bias": (False,)},
    checks=[common.whole_groups, _check_linear_heads],
    keys=common.DECODER_KEYS
    | {
        "block_count": lambda config: (
            config.count("num_hidden_layers") + config.get("draft_layers")
        ),
        "nextn_predict_layers": lambda config: config.get("draft_layers") or None,
        "full_attention_interval": _period,
        "attention.recurrent_layers": _recurrent_layers,
        "rope.dimension_count": rotated_size,
        "rope.dimension_sections": _sections,
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": _KEY_HEADS,
        "ssm.time_step_rank": _VALUE_HEADS,
        "ssm.inner_size": _VALUES,
    },
    rope_types=["default", "yarn"],
    partial_rope=True,
    in_older_builds=_in_older_builds,
    weights=common.ends(plus_one),
    layer_weights=[*_MIXERS, *common.feed_forward()],
    draft_weights=_draft(common.feed_forward()),
    left_out={"the vision model": r"^visual\."},
    changed_by_mlx=True,  # it adds the norms' 1
    joined_elsewhere=JOINED_TENSORS,
)

QWEN35_MOE = replace(
    QWEN35,
    architecture="qwen35moe",
    model_types=["qwen3_5_moe", "qwen3_5_moe_text"],
    classes=["Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"],
    keys={
        **QWEN35.keys,
        **common.expert_keys("num_experts_per_tok"),
        "feed_forward_length": lambda config: config.count(WIDE) if config.get(WIDE) else None,
        "expert_feed_forward_length": common.EXPERT_WIDE,
        "expert_shared_feed_forward_length": _SHARED_WIDE,
    },
    layer_weights=[*_MIXERS, *_EXPERTS],
    draft_weights=_draft(_EXPERTS),
)
