"""BERT, as a model that gives embeddings."""

from q8codec.convert.families import common
from q8codec.convert.families.common import HIDDEN, VOCABULARY, WIDE, matrix, norm
from q8codec.convert.family import Family, biases, number

_FIRST_NORM = norm("token_embd_norm", "embeddings.LayerNorm")
_LAYER = [
    matrix("attn_q", "attention.self.query", HIDDEN, HIDDEN),
    matrix("attn_k", "attention.self.key", HIDDEN, HIDDEN),
    matrix("attn_v", "attention.self.value", HIDDEN, HIDDEN),
    matrix("attn_output", "attention.output.dense", HIDDEN, HIDDEN),
    norm("attn_output_norm", "attention.output.LayerNorm"),
    matrix("ffn_up", "intermediate.dense", WIDE, HIDDEN),
    matrix("ffn_down", "output.dense", HIDDEN, WIDE),
    norm("layer_output_norm", "output.LayerNorm"),
]

BERT = Family(
    architecture="bert",
    model_types=["bert"],
    classes=["BertModel", "BertForMaskedLM", "BertForPreTraining"],
    defaults={
        "head_dim": common.DEFAULTS["head_dim"],
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
    },
    requires={
        "hidden_act": common.GELU,
        "position_embedding_type": ["absolute"],
        "is_decoder": [False],
        "is_causal": [False],
        "per_layer_config": [{}],
        "add_cross_attention": [False],
    },
    checks=[common.heads_fill_hidden],
    keys=common.SIZE_KEYS
    | {
        "attention.layer_norm_epsilon": number("layer_norm_eps"),
        "attention.causal": lambda _: False,
    },
    weights=[
        matrix("token_embd", "embeddings.word_embeddings", VOCABULARY, HIDDEN),
        matrix(
            "position_embd", "embeddings.position_embeddings", "max_position_embeddings", HIDDEN
        ),
        matrix("token_types", "embeddings.token_type_embeddings", "type_vocab_size", HIDDEN),
        _FIRST_NORM,
        *biases([_FIRST_NORM]),
    ],
    layer_prefix="encoder.layer.{}.",
    layer_weights=[*_LAYER, *biases(_LAYER)],
    renames={r"\.gamma$": ".weight", r"\.beta$": ".bias"},
    left_out={
        "position numbers, which llama.cpp makes itself": r"^embeddings\.position_ids$",
        "the heads used in pre-training, which embeddings do not use": r"^(pooler|cls)\.",
    },
)
