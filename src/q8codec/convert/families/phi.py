"""Phi-3, which Phi-3.5 and Phi-4 share. llama.cpp takes its fused matrices as they are."""

from q8codec.convert.families import common
from q8codec.convert.families.common import HIDDEN, KEYS, QUERIES, WIDE, matrix
from q8codec.convert.family import Family
from q8codec.convert.rope import rotated_size

PHI3 = Family(
    architecture="phi3",
    model_types=["phi3"],
    classes=["Phi3ForCausalLM"],
    defaults=common.DEFAULTS
    | {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    requires=common.REQUIRES | {"hidden_act": common.SILU},
    checks=[common.whole_groups, common.heads_fill_hidden],
    keys=common.DECODER_KEYS
    | {
        "attention.sliding_window": lambda config: common.window_if_set(config) or 0,
        "rope.dimension_count": rotated_size,
        "rope.scaling.original_context_length": "original_max_position_embeddings",
    },
    rope_types=["default", "longrope"],
    rope_aliases={"su": "longrope", "yarn": "longrope"},
    partial_rope=True,
    ignored_window=common.window_if_set,
    weights=common.ends(),
    layer_weights=[
        *common.NORMS,
        matrix("attn_qkv", "self_attn.qkv_proj", f"{QUERIES}+2*{KEYS}", HIDDEN),
        common.ATTENTION_OUTPUT,
        matrix("ffn_up", "mlp.gate_up_proj", f"2*{WIDE}", HIDDEN),
        matrix("ffn_down", "mlp.down_proj", HIDDEN, WIDE),
    ],
)
