"""The text model of Gemma 3, in which most layers have a sliding window."""

from q8codec.convert.config import Config
from q8codec.convert.families import common
from q8codec.convert.families.common import HIDDEN, SLIDING, norm
from q8codec.convert.family import Family, Step, Weight, number_if_set
from q8codec.convert.rope import sliding_rope_base
from q8codec.convert.steps import plus_one

USUAL_PERIOD = 6
_LAYERS_OF_27B = 62
DEFAULTS = common.DEFAULTS | {
    # The configs of the models with vision leave out whatever equals these.
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
REQUIRES = {
    "is_causal": (True,),
    "hidden_activation": common.GELU,
    "attention_bias": (False,),
    "attn_logit_softcapping": (),
}
KEYS = common.DECODER_KEYS | {
    "attention.sliding_window": "sliding_window",
    "rope.freq_base_swa": sliding_rope_base,
    "final_logit_softcapping": number_if_set("final_logit_softcapping"),
}


def norms(step: Step | None = None) -> list[Weight]:
    return [
        norm("attn_norm", "input_layernorm", step),
        norm("post_attention_norm", "post_attention_layernorm", step),
        norm("ffn_norm", "pre_feedforward_layernorm", step),
        norm("post_ffw_norm", "post_feedforward_layernorm", step),
    ]


def _check_query_scale(config: Config) -> None:
    """GGUF has no key for it: llama.cpp knows the 27B model by its number of layers."""
    if config.count("num_hidden_layers") == _LAYERS_OF_27B:
        scalar = config.count(HIDDEN) // config.count("num_attention_heads")
    else:
        scalar = config.count("head_dim")
    config.require("query_pre_attn_scalar", scalar)


def _unusual_period(config: Config) -> int | None:
    period = common.full_attention_period(SLIDING, config)
    return None if period == USUAL_PERIOD else period


def _in_older_builds(config: Config) -> str | None:
    fault = f"runs this model wrongly, as if every {USUAL_PERIOD}th layer had full attention"
    return None if _unusual_period(config) in (None, 1) else fault


def _logit_cap(config: Config) -> float | None:
    """transformers' class for the models with vision does not apply this setting."""
    applies = config.get("final_logit_softcapping") and config.get("model_type") != "gemma3"
    return config.number("final_logit_softcapping") if applies else None


GEMMA3 = Family(
    architecture="gemma3",
    model_types=["gemma3", "gemma3_text"],
    classes=["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration", "Gemma3TextModel"],
    defaults=DEFAULTS
    | {
        "sliding_window": 4096,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10_000,
        "sliding_window_pattern": USUAL_PERIOD,
        "layer_types": lambda config: common.every_nth_full(
            config.count("sliding_window_pattern"), SLIDING, config
        ),
    },
    requires=common.REQUIRES | REQUIRES,
    checks=[common.whole_groups, _check_query_scale],
    keys=KEYS
    | {
        "final_logit_softcapping": _logit_cap,
        "attention.sliding_window_pattern": _unusual_period,
        "attention.sliding_window": lambda config: (
            None if _unusual_period(config) == 1 else config.count("sliding_window")
        ),
    },
    rope_types=["default", "linear"],
    rope_by_layer_type=True,
    in_older_builds=_in_older_builds,
    weights=common.ends(plus_one),
    layer_weights=[
        *norms(plus_one),
        *common.ATTENTION,
        *common.head_norms(plus_one),
        *common.feed_forward(),
    ],
    left_out={"the vision model": r"^(vision_tower|multi_modal_projector)\."},
)
