"""Facts about llama.cpp's tokenizers, from its llama-vocab.cpp at b9222 and since."""

import re
from enum import IntEnum

PREFIX = "tokenizer.ggml."
KIND, SPLITTER = f"{PREFIX}model", f"{PREFIX}pre"
TOKENS, TYPES, SCORES = f"{PREFIX}tokens", f"{PREFIX}token_type", f"{PREFIX}scores"
MERGES = f"{PREFIX}merges"
TOKEN_ID_KEY = re.compile(r"tokenizer\.ggml\.\w+_token_id")
TEMPLATE_KEY = re.compile(r"tokenizer\.chat_template(\..+)?")

# If general.name holds one of these, llama.cpp changes which tokens take white space.
PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
MODERN_BERT_NAME = re.compile(r"(modern)-(bert)", re.IGNORECASE)
PHI3_TOKENS = ("<unk>", "<s>", "</s>", "<|endoftext|>")  # under that name, it needs all of these


class TokenType(IntEnum):
    """As GGUF and SentencePiece both number them."""

    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


NO_TOKENIZER = ("none", "no_vocab")  # for a model that is given ids, or sound
KINDS = (
    "llama", "gpt2", "gemma4", "bert", "t5", "rwkv", "plamo2", "plamo3", "hybriddna", "whitespace",
    *NO_TOKENIZER,
)  # fmt: skip

# The kind "gpt2" splits a text into words by a named rule. The names on one line give the same
# tokens, and the first of them stands for all.
_ALIKE = """
gpt-2 roberta-bpe phi-2 mpt olmo jais jina-es jina-de jina-v1-en gigachat a.x-4.0 mellum \
    modern-bert exaone4 trillion granite-docling
jina-v2-es jina-v2-de jina-v2-code
smollm starcoder refact command-r codeshell exaone minerva-7b mellum2
llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2
qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge stablelm2 megrez hunyuan grok-2 solar-open
dbrx smaug-bpe
tekken nemotron-3.5-embed
gpt-4o llama4 kanana2 talkie minimax-m2
deepseek-v3 hunyuan-dense hy_v4 joyai-llm
bloom poro-chat gpt3-finnish
bailingmoe bailingmoe2 llada-moe
tiny_aya cohere2moe
gemma4 granite-embed-multi-311m
"""
_ALONE = """
default qwen35 inkling2 granite-embed-multi-97m pixtral tekken-num3 glm4 glm5 chatglm-bpe flint
minicpm5 deepseek-llm deepseek-coder spark2_5 youtu falcon jais-2 mmbert sarvam-moe domyn-small
whitespace viking exaone-moe chameleon superbpe seed-coder kimi-k2 ufakzeka afmoe laguna k2-horizon
soprano zonos3
"""
SPLITTERS = {name: line.split()[0] for line in _ALIKE.splitlines() for name in line.split()}
SPLITTERS |= {name: name for name in _ALONE.split()}
SPLITTERS_AFTER_B9222 = """
mellum2 domyn-edge nemotron-3.5-embed talkie hy_v4 cohere2moe granite-embed-multi-311m inkling2
granite-embed-multi-97m tekken-num3 glm5 flint minicpm5 spark2_5 mmbert domyn-small ufakzeka laguna
k2-horizon soprano zonos3 whitespace
""".split()  # noqa: SIM905
SPLITTERS_THAT_ADD_BOS = ("llama-bpe", "tekken", "pixtral", "tekken-num3", "chameleon")
SPLITTERS_THAT_ADD_SEP = ("roberta-bpe", "jina-v1-en", "jina-v2-code")

# A token with one of these texts is a control token and ends a reply, whatever the file says.
END_TEXTS = frozenset({
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>",
    "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "</s>", "<|return|>", "<|call|>",
    "<|calls|>", "<|flush|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>",
    "<\uff5cend▁of▁sentence\uff5c>",
})  # fmt: skip
END_TEXTS_AFTER_B9222 = frozenset({"<|eot|>", "[e~[", "<|ifm|im_end|>"})
