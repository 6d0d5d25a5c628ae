"""The sizes, keys and tensors that most families share."""

from collections.abc import Callable
from typing import Any

from q8codec.convert.config import Config
from q8codec.convert.family import KeyValue, Step, Weight, number
from q8codec.convert.steps import half_of_each_expert

HIDDEN, VOCABULARY, WIDE = "hidden_size", "vocab_size", "intermediate_size"
QUERIES, KEYS = "num_attention_heads*head_dim", "num_key_value_heads*head_dim"
EXPERTS, EXPERT_WIDE = "num_experts", "moe_intermediate_size"
FULL, SLIDING = "full_attention", "sliding_attention"
SILU = ("silu", "swish")
# llama.cpp has only the tanh form. The exact one is within 0.0005 of it.
GELU = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_MOST_EXPERTS = 512  # LLAMA_MAX_EXPERTS in b9222


def same_as(key: str) -> Callable[[Config], Any]:
    return lambda config: config.get(key)


def class_name(config: Config) -> str:
    return str((config.get("architectures") or [""])[0])


def is_headless(config: Config) -> bool:
    """Whether the model is for embeddings, and so may have been saved without an output layer."""
    if config.get("pooling_type"):
        return True
    name = class_name(config)
    return name.endswith("Model") and not name.endswith("HeadModel")


def has_output(config: Config) -> bool:
    return not (config.flag("tie_word_embeddings") or is_headless(config))


def window_if_set(config: Config) -> int | None:
    return None if config.get("sliding_window") is None else config.count("sliding_window")


def whole_groups(config: Config) -> None:
    if config.count("num_attention_heads") % config.count("num_key_value_heads"):
        config.refuse("num_key_value_heads", "it must divide num_attention_heads")


def heads_fill_hidden(config: Config) -> None:
    if config.size(QUERIES) != config.size(HIDDEN):
        config.refuse(HIDDEN, f"llama.cpp needs it to be {QUERIES} in this family")


def every_nth_full(period: int, others: str, config: Config) -> list[str]:
    layers = range(1, config.count("num_hidden_layers") + 1)
    return [others if layer % period else FULL for layer in layers]


def full_attention_period(others: str, config: Config) -> int:
    """For families whose layer types llama.cpp works out from one number."""
    types = config.items("layer_types", config.count("num_hidden_layers"))
    if FULL not in types:
        config.refuse("layer_types", f"llama.cpp cannot run a model without a layer of {FULL}")
    period = types.index(FULL) + 1
    if types != every_nth_full(period, others, config):
        config.refuse("layer_types", f"llama.cpp needs {FULL} at even steps among {others}")
    return period


DEFAULTS = {
    "head_dim": lambda config: config.count(HIDDEN) // config.count("num_attention_heads"),
    "num_key_value_heads": same_as("num_attention_heads"),
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
}
# Any of transformers' models can be given these, and llama.cpp would not notice.
REQUIRES: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "per_layer_config": ({},),
}

SIZE_KEYS: dict[str, KeyValue] = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": HIDDEN,
    "feed_forward_length": WIDE,
    "attention.head_count": "num_attention_heads",
}
DECODER_KEYS: dict[str, KeyValue] = SIZE_KEYS | {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": number("rms_norm_eps"),
}


def expert_keys(used: str) -> dict[str, Callable[[Config], int]]:
    return {
        "expert_count": lambda config: config.count(EXPERTS, most=_MOST_EXPERTS),
        "expert_used_count": lambda config: config.count(used, most=config.count(EXPERTS)),
    }


def norm(name: str, source: str, step: Step | None = None, size: str = HIDDEN) -> Weight:
    return Weight(f"{name}.weight", f"{source}.weight", (size,), step)


def matrix(name: str, source: str, rows: str, columns: str, step: Step | None = None) -> Weight:
    return Weight(f"{name}.weight", f"{source}.weight", (rows, columns), step)


def head_norms(step: Step | None = None) -> list[Weight]:
    return [norm(f"attn_{x}_norm", f"self_attn.{x}_norm", step, "head_dim") for x in "qk"]


def feed_forward(wide: str = WIDE, suffix: str = "", source: str = "mlp") -> list[Weight]:
    return [
        matrix(f"ffn_gate{suffix}", f"{source}.gate_proj", wide, HIDDEN),
        matrix(f"ffn_up{suffix}", f"{source}.up_proj", wide, HIDDEN),
        matrix(f"ffn_down{suffix}", f"{source}.down_proj", HIDDEN, wide),
    ]


def experts(wide: str = EXPERT_WIDE) -> list[Weight]:
    """A checkpoint holds each expert apart, or all in two stacks as transformers 5 runs them."""
    gate_up = "mlp.experts.gate_up_proj", (EXPERTS, f"2*{wide}", HIDDEN)
    return [
        matrix("ffn_gate_inp", "mlp.gate", EXPERTS, HIDDEN),
        *feed_forward(wide, "_exps", "mlp.experts.{expert}"),
        Weight("ffn_gate_exps.weight", *gate_up, half_of_each_expert(0)),
        Weight("ffn_up_exps.weight", *gate_up, half_of_each_expert(1)),
        Weight("ffn_down_exps.weight", "mlp.experts.down_proj", (EXPERTS, HIDDEN, wide)),
    ]


OUTPUT = matrix("output", "lm_head", VOCABULARY, HIDDEN)._replace(required=has_output)


def ends(norm_step: Step | None = None) -> list[Weight]:
    """What comes before the layers and after them."""
    embedding = matrix("token_embd", "embed_tokens", VOCABULARY, HIDDEN)
    return [embedding, norm("output_norm", "norm", norm_step), OUTPUT]


NORMS = [norm("attn_norm", "input_layernorm"), norm("ffn_norm", "post_attention_layernorm")]
QUERY = matrix("attn_q", "self_attn.q_proj", QUERIES, HIDDEN)
KEY = matrix("attn_k", "self_attn.k_proj", KEYS, HIDDEN)
VALUE = matrix("attn_v", "self_attn.v_proj", KEYS, HIDDEN)
ATTENTION_OUTPUT = matrix("attn_output", "self_attn.o_proj", HIDDEN, QUERIES)
ATTENTION = [QUERY, KEY, VALUE, ATTENTION_OUTPUT]
