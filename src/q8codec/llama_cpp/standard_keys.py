"""The usual keys that people set by hand, so that a misspelt one can be told."""

import re

_GENERAL = """
architecture type name author version organization finetune basename description quantized_by
size_label license license.name license.link url doi uuid repo_url tags languages alignment
file_type quantization_version source.url source.doi source.uuid source.repo_url base_model.count
dataset.count
"""
_CREDITS = "name author version organization description url doi uuid repo_url"
_SAMPLING = """
sequence top_k top_p min_p xtc_probability xtc_threshold temp penalty_last_n penalty_repeat mirostat
mirostat_tau mirostat_eta
"""
_TOKENIZER = """
model pre tokens token_type token_type_count scores merges add_bos_token add_eos_token add_sep_token
add_space_prefix remove_extra_whitespaces precompiled_charsmap
"""
_TOKEN_IDS = """
bos eos eot eom unknown seperator padding mask fim_pre fim_suf fim_mid fim_pad fim_rep fim_sep
"""
_OF_AN_ARCHITECTURE = """
vocab_size context_length embedding_length block_count feed_forward_length expert_count
expert_used_count expert_feed_forward_length pooling_type logit_scale attn_logit_softcapping
final_logit_softcapping attention.head_count attention.head_count_kv attention.key_length
attention.value_length attention.layer_norm_epsilon attention.layer_norm_rms_epsilon
attention.causal attention.sliding_window attention.scale rope.dimension_count rope.freq_base
rope.scaling.type rope.scaling.factor rope.scaling.attn_factor rope.scaling.original_context_length
rope.scaling.finetuned rope.freq_base_swa
"""
_PATTERNS = {
    "general.{}": _GENERAL,
    "general.base_model.0.{}": _CREDITS,
    "general.dataset.0.{}": _CREDITS,
    "general.sampling.{}": _SAMPLING,
    "tokenizer.{}": "chat_template chat_templates",
    "tokenizer.ggml.{}": _TOKENIZER,
    "tokenizer.ggml.{}_token_id": _TOKEN_IDS,
}


def standard_keys(architecture: object) -> list[str]:
    keys = [pattern.format(word) for pattern, words in _PATTERNS.items() for word in words.split()]
    return keys + [f"{architecture}.{word}" for word in _OF_AN_ARCHITECTURE.split() if architecture]


def as_listed(key: str) -> str:
    """One of a numbered or named series of keys stands in the list as the first does."""
    key = re.sub(r"^(general\.(base_model|dataset)\.)\d+", r"\g<1>0", key)
    return re.sub(r"^(tokenizer\.chat_template)\..+", r"\1", key)
