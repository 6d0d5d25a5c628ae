"""GPT-2."""

from q8codec.convert.families import common
from q8codec.convert.families.common import HIDDEN, VOCABULARY, WIDE, matrix, norm
from q8codec.convert.family import Family, Weight, biases, number
from q8codec.convert.steps import transpose


def _conv1d(name: str, source: str, inputs: str, outputs: str) -> list[Weight]:
    """GPT-2's Conv1D is a linear layer that is stored transposed."""
    bias = Weight(f"{name}.bias", f"{source}.bias", (outputs,))
    return [matrix(name, source, inputs, outputs, transpose), bias]


_LAST_NORM = norm("output_norm", "ln_f")
_NORMS = [norm("attn_norm", "ln_1"), norm("ffn_norm", "ln_2")]

GPT2 = Family(
    architecture="gpt2",
    model_types=["gpt2"],
    classes=["GPT2LMHeadModel", "GPT2Model"],
    defaults={
        "num_hidden_layers": lambda config: config.count("n_layer"),
        "num_attention_heads": lambda config: config.count("n_head"),
        "max_position_embeddings": lambda config: config.count("n_positions"),
        HIDDEN: lambda config: config.count("n_embd"),
        WIDE: lambda config: config.get("n_inner") or config.size(f"4*{HIDDEN}"),
        "head_dim": common.DEFAULTS["head_dim"],
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    },
    requires=common.REQUIRES
    | {
        "activation_function": common.GELU,
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    checks=[common.heads_fill_hidden],
    keys=common.SIZE_KEYS | {"attention.layer_norm_epsilon": number("layer_norm_epsilon")},
    weights=[
        matrix("token_embd", "wte", VOCABULARY, HIDDEN),
        matrix("position_embd", "wpe", "max_position_embeddings", HIDDEN),
        _LAST_NORM,
        *biases([_LAST_NORM]),
        common.OUTPUT,
    ],
    layer_prefix="h.{}.",
    layer_weights=[
        *_NORMS,
        *biases(_NORMS),
        *_conv1d("attn_qkv", "attn.c_attn", HIDDEN, f"3*{HIDDEN}"),
        *_conv1d("attn_output", "attn.c_proj", HIDDEN, HIDDEN),
        *_conv1d("ffn_up", "mlp.c_fc", HIDDEN, WIDE),
        *_conv1d("ffn_down", "mlp.c_proj", WIDE, HIDDEN),
    ],
    left_out={"attention masks, which llama.cpp makes itself": r"\.attn\.(masked_)?bias$"},
)
