"""EmbeddingGemma and Qwen3-Reranker, whose model types are those of the language models."""

from dataclasses import replace

import numpy as np

from q8codec.convert.config import Config
from q8codec.convert.families import common
from q8codec.convert.families.common import HIDDEN, VOCABULARY, matrix
from q8codec.convert.families.gemma3 import GEMMA3
from q8codec.convert.families.qwen import QWEN3
from q8codec.convert.family import KeyValue, flag, only
from q8codec.files.tensor import StoredTensor
from q8codec.transforms import derived

_DENSE = "dense_size"  # from Sentence Transformers' files, as `answer_ids` is


def _has_dense(config: Config) -> bool:
    return config.get(_DENSE) is not None


def _if_dense(size: str) -> KeyValue:
    return lambda config: config.count(size) if _has_dense(config) else None


def _scaled_by_head_size(config: Config) -> None:
    config.require("query_pre_attn_scalar", config.count("head_dim"))


EMBEDDING_GEMMA = replace(
    GEMMA3,
    architecture="gemma-embedding",
    model_types=["gemma3_text"],
    classes=["Gemma3TextModel"],
    requires={**GEMMA3.requires, "use_bidirectional_attention": [True], "is_causal": [False]},
    checks=[common.whole_groups, _scaled_by_head_size],
    keys={
        **GEMMA3.keys,
        "attention.causal": lambda _: False,
        "attention.sliding_window": "sliding_window",  # needed even where no layer slides
        "dense_2_feat_in": _if_dense(HIDDEN),
        "dense_2_feat_out": _if_dense(_DENSE),
        "dense_3_feat_in": _if_dense(_DENSE),
        "dense_3_feat_out": _if_dense(HIDDEN),
    },
    weights=[
        *GEMMA3.weights,
        *only(_has_dense, [matrix("dense_2", "2_Dense/linear", _DENSE, HIDDEN)]),
        *only(_has_dense, [matrix("dense_3", "3_Dense/linear", HIDDEN, _DENSE)]),
    ],
)


def _rows_of_answers(tensor: StoredTensor, config: Config) -> StoredTensor:
    ids = np.array(config.get("answer_ids"))
    return derived.picked_rows(tensor, lambda rows: ids[rows], (len(ids), config.count(HIDDEN)))


_ANSWERS = matrix("cls.output", "lm_head", VOCABULARY, HIDDEN, _rows_of_answers)

QWEN3_RERANKER = replace(
    QWEN3,
    classes=["Qwen3ForCausalLM"],
    keys={**QWEN3.keys, "classifier.output_labels": lambda _: ["yes", "no"]},
    weights=[
        *(weight for weight in QWEN3.weights if weight != common.OUTPUT),
        _ANSWERS,
        _ANSWERS._replace(source="embed_tokens.weight", when=flag("tie_word_embeddings")),
    ],
)
