"""BERT, RoBERTa and XLM-RoBERTa as embedders, and the last two also as rerankers."""

from dataclasses import replace

from q8codec.convert.config import Config
from q8codec.convert.families import common
from q8codec.convert.families.common import HIDDEN, VOCABULARY, WIDE, matrix, norm
from q8codec.convert.family import Family, biases, number, only
from q8codec.files.tensor import StoredTensor
from q8codec.transforms import derived

NO_SEGMENTS = (
    "the model tells a query from a document by segment ids, which llama.cpp ignores, so its scores"
    " would be wrong from any converter's file. Rank with Sentence Transformers' CrossEncoder, or"
    " convert an XLM-RoBERTa or Qwen3 reranker"
)

_WORDS = matrix("token_embd", "embeddings.word_embeddings", VOCABULARY, HIDDEN)
_POSITIONS = matrix(
    "position_embd", "embeddings.position_embeddings", "max_position_embeddings", HIDDEN
)
_SEGMENTS = matrix("token_types", "embeddings.token_type_embeddings", "type_vocab_size", HIDDEN)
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
    weights=[_WORDS, _POSITIONS, _SEGMENTS, _FIRST_NORM, *biases([_FIRST_NORM])],
    layer_prefix="encoder.layer.{}.",
    layer_weights=[*_LAYER, *biases(_LAYER)],
    renames={r"\.gamma$": ".weight", r"\.beta$": ".bias"},
    left_out={
        "position numbers, which llama.cpp makes itself": r"^embeddings\.position_ids$",
        "the heads used in pre-training, which embeddings do not use": r"^(pooler|cls|lm_head)\.",
    },
)


def is_classifier(config: Config) -> bool:
    return common.class_name(config).endswith("ForSequenceClassification")


def _first_position(config: Config) -> int:
    """RoBERTa numbers a text's tokens from just past the id of its padding."""
    most = config.count("max_position_embeddings") - 2
    return config.count("pad_token_id", least=0, most=most) + 1


def _context_length(config: Config) -> int:
    return config.count("max_position_embeddings") - _first_position(config)


def _from_first_position(positions: StoredTensor, config: Config) -> StoredTensor:
    first, shape = _first_position(config), (_context_length(config), config.count(HIDDEN))
    return derived.picked_rows(positions, lambda rows: rows + first, shape)


def _labels(config: Config) -> list[str] | None:
    if not is_classifier(config):
        return None
    labels = list(map(str, config.section("id2label").values()))
    if (len(labels) or config.get("num_labels")) != 1:
        config.refuse(
            "id2label",
            "a reranker has one label, and llama-server reports only one; classify with"
            " transformers",
        )
    return labels or ["LABEL_0"]


_RANKING_HEAD = [
    matrix("cls", "classifier.dense", HIDDEN, HIDDEN),
    matrix("cls.output", "classifier.out_proj", "1", HIDDEN),
]

ROBERTA = replace(
    BERT,
    model_types=["roberta", "xlm-roberta"],
    classes=[
        f"{family}{head}"
        for family in ("Roberta", "XLMRoberta")
        for head in ("Model", "ForMaskedLM", "ForSequenceClassification")
    ],
    defaults={**BERT.defaults, "pad_token_id": 1},
    keys={**BERT.keys, "context_length": _context_length, "classifier.output_labels": _labels},
    weights=[
        _WORDS,
        _POSITIONS._replace(step=_from_first_position),
        _SEGMENTS,
        _FIRST_NORM,
        *biases([_FIRST_NORM]),
        *only(is_classifier, [*_RANKING_HEAD, *biases(_RANKING_HEAD)]),
    ],
    renames={**BERT.renames, r"^roberta\.": ""},
)
