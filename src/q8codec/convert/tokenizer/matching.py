"""Checks that llama.cpp will find the added tokens in a text where the model's tokenizer does.

A GGUF file cannot say that a token takes the white space beside it, or matches in any case.
That matters for a word, which any text can hold. For a marker such as `<|end|>` it matters
if the chat template puts white space beside it.
"""

import re
from typing import NoReturn

from q8codec.convert.tokenizer.gathering import Tokenizer
from q8codec.convert.tokenizer.pipelines import Prefix
from q8codec.errors import DataError
from q8codec.llama_cpp.vocabulary import MODERN_BERT_NAME, PHI3_NAME, PHI3_TOKENS

MARKER = r"(<[^<>]+>|\[[^\[\]]+\])"

# Under Phi-3's name every added token but these takes the white space after it.
PHI3_EXCEPTIONS = ("<unk>", "<s>", "<|endoftext|>")

# What a template may write between two things that it prints side by side.
_JOIN = r"""(?:['"]\s*(?:[+~]|-?\}\}\{\{-?)\s*['"]|['"]\s*\}\}(?= \S))?"""
_BLANK = r"(?:\s|\\[nrt])"


def strips_like_phi3(tokenizer: Tokenizer) -> bool:
    """llama.cpp fails to load a file of Phi-3's name that lacks one of its four tokens."""
    has_its_tokens = all(tokenizer.id_of(text) is not None for text in PHI3_TOKENS)
    return has_its_tokens and any(token.rstrip for token in tokenizer.added.values())


def name_for_llama_cpp(name: str, tokenizer: Tokenizer) -> str:
    """The model's name, changed if it would make llama.cpp strip the wrong white space."""
    if strips_like_phi3(tokenizer):
        return name if PHI3_NAME.search(name) else f"{name} (Phi-3)".lstrip()
    return MODERN_BERT_NAME.sub(r"\1 \2", PHI3_NAME.sub(r"\1 \2", name))


def require_same_matches(tokenizer: Tokenizer) -> None:
    like_phi3, chat = strips_like_phi3(tokenizer), _chat_text(tokenizer)
    after_blank = set(re.findall(f"{_BLANK}{_JOIN}{MARKER}", chat))
    before_blank = set(re.findall(f"{MARKER}(?={_JOIN}{_BLANK})", chat))
    before_space = set(re.findall(f"{MARKER}(?={_JOIN} )", chat))
    in_chat = set(re.findall(MARKER, chat))
    pipeline = tokenizer.pipeline
    for text, token in tokenizer.added.items():
        is_marker = re.fullmatch(MARKER, text) is not None
        will_strip = like_phi3 and text not in PHI3_EXCEPTIONS
        if token.single_word:
            _refuse(text, "it ignores the token's single_word")
        if pipeline.prefix is Prefix.EACH_WORD:
            continue  # the white space beside a token makes no token either way
        if token.lstrip and (not is_marker or text in after_blank):
            _refuse(text, "it ignores the token's lstrip")
        if token.rstrip != will_strip and (not is_marker or text in before_blank):
            fault = "ignores the token's" if token.rstrip else "gives every token Phi-3's"
            _refuse(text, f"it {fault} rstrip")

        is_word = not (is_marker or token.special)
        if is_word and token.normalized and pipeline.lowercases and text.lower() != text.upper():
            _refuse(text, "it would match in one case only, as if normalized were false")
        if pipeline.prefix is Prefix.WHERE_MISSING and (is_word or text in before_space):
            _refuse(
                text, "it would put a second space after the token, unlike prepend_scheme 'always'"
            )
        # Many early files say "normalized" of <s>, </s> and padding, to no purpose.
        is_new = tokenizer.json is not None and text not in tokenizer.ids
        is_in_use = is_word or (is_new and (text in in_chat or not token.special))
        if pipeline.prefix is Prefix.ALWAYS and token.normalized and is_in_use:
            _refuse(text, "it would put a space after the token, as if normalized were false")


def _chat_text(tokenizer: Tokenizer) -> str:
    """The templates, with the text of the tokens that they name by a variable."""
    chat = "\0".join(tokenizer.templates.values())
    for role in ("bos", "eos"):
        if text := tokenizer.role_text(role):
            chat = chat.replace(f"{role}_token", f"'{text}'")
    return chat


def _refuse(text: str, reason: str) -> NoReturn:
    raise DataError(
        f"llama.cpp would tokenize text around the added token {text!r:.80} differently: "
        f"{reason}. Change that setting in the tokenizer's files if the model does not depend on "
        "it, or run the model with transformers"
    )
