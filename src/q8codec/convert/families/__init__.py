"""The families that q8codec converts."""

from q8codec.convert.families import (
    bert,
    embedders_rerankers,
    gemma3,
    gemma4,
    gpt2,
    llama,
    phi,
    qwen,
    qwen35,
)

_USUAL = (
    llama.LLAMA,
    llama.SMOLLM3,
    llama.MISTRAL,
    llama.MIXTRAL,
    qwen.QWEN2,
    qwen.QWEN3,
    qwen.QWEN3_MOE,
    qwen35.QWEN35,
    qwen35.QWEN35_MOE,
    phi.PHI3,
    gemma3.GEMMA3,
    gemma4.GEMMA4,
    gemma4.GEMMA4_UNIFIED,
    gpt2.GPT2,
    bert.BERT,
    bert.ROBERTA,
)
# The last two share their model types with others, and `embedders_rerankers/head.py` chooses them.
FAMILIES = (*_USUAL, embedders_rerankers.EMBEDDING_GEMMA, embedders_rerankers.QWEN3_RERANKER)
BY_MODEL_TYPE = {name: family for family in _USUAL for name in family.model_types}
