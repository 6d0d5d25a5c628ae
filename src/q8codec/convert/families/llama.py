"""Llama (with SmolLM and many others), Mistral and Mixtral: one architecture in llama.cpp."""

from dataclasses import replace

from q8codec.convert.families import common
from q8codec.convert.family import Family, biases, flag, only
from q8codec.convert.steps import pair_rotary

_ATTENTION = [
    common.QUERY._replace(step=pair_rotary),
    common.KEY._replace(step=pair_rotary),
    common.VALUE,
    common.ATTENTION_OUTPUT,
]

LLAMA = Family(
    architecture="llama",
    model_types=["llama"],
    classes=["LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"],
    defaults=common.DEFAULTS | {"max_position_embeddings": 2048},
    requires=common.REQUIRES | {"hidden_act": common.SILU},
    checks=[common.whole_groups],
    keys=common.DECODER_KEYS | {"vocab_size": "vocab_size", "rope.dimension_count": "head_dim"},
    rope_types=["default", "dynamic", "linear", "yarn", "llama3"],
    weights=common.ends(),
    layer_weights=[
        *common.NORMS,
        *_ATTENTION,
        *common.feed_forward(),
        *only(flag("attention_bias"), biases(_ATTENTION)),
        *only(flag("mlp_bias"), biases(common.feed_forward())),
    ],
)

MISTRAL = replace(
    LLAMA,
    model_types=["mistral"],
    classes=["MistralForCausalLM", "MistralModel"],
    defaults=common.DEFAULTS | {"max_position_embeddings": 131_072, "sliding_window": 4096},
    ignored_window=common.window_if_set,
    layer_weights=[*common.NORMS, *_ATTENTION, *common.feed_forward()],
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
