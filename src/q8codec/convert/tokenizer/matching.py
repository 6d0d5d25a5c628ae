"""Checks that llama.cpp will find the added tokens in a text where the model's tokenizer does.

A GGUF file cannot say that a token takes the white space beside it, or matches in any case.
That matters for a word, which any text can hold. For a marker such as `<|end|>` it matters
if the chat template puts white space beside it.
"""

import re
from collections.abc import Iterable

from q8codec.convert.tokenizer.pipelines import Prefix
from q8codec.convert.tokenizer.schema import AddedToken
from q8codec.convert.tokenizer.source import Source
from q8codec.errors import DataError

MARKER = re.compile(r"<.+>|\[.+\]")

# If general.name holds one of these, llama.cpp changes which tokens take white space.
PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
MODERN_BERT_NAME = re.compile(r"(modern)-(bert)", re.IGNORECASE)
# Under Phi-3's name every added token but these takes the white space after it.
PHI3_EXCEPTIONS = ("<unk>", "<s>", "<|endoftext|>")

_JOIN = r"""(?:['"]\s*(?:[+~]|-?\}\}\{\{-?)\s*['"])?"""  # between two strings of a template
_BLANK = r"(?:\s|\\[nrt])"


def strips_like_phi3(source: Source) -> bool:
    """llama.cpp fails to load a file of Phi-3's name that lacks one of its four tokens."""
    has_its_tokens = all(source.id_of(text) is not None for text in (*PHI3_EXCEPTIONS, "</s>"))
    return has_its_tokens and any(token.rstrip for token in source.added.values())


def name_for_llama_cpp(name: str, source: Source) -> str:
    """The model's name, changed if it would make llama.cpp strip the wrong white space."""
    if strips_like_phi3(source):
        return name if PHI3_NAME.search(name) else f"{name} (Phi-3)".lstrip()
    return MODERN_BERT_NAME.sub(r"\1 \2", PHI3_NAME.sub(r"\1 \2", name))


def require_same_matches(source: Source, templates: Iterable[str]) -> None:
    like_phi3, chat = strips_like_phi3(source), "\0".join(templates)
    for token in source.added.values():
        will_strip = like_phi3 and token.content not in PHI3_EXCEPTIONS
        if difference := _difference(token, source, will_strip, chat):
            raise DataError(
                f"llama.cpp would tokenize text around the added token {token.content!r:.80} "
                f"differently: {difference}. Change that in the tokenizer's files if the model "
                "does not depend on it, or run the model with transformers"
            )


def _difference(token: AddedToken, source: Source, will_strip: bool, chat: str) -> str | None:
    text, literal, pipeline = token.content, re.escape(token.content), source.pipeline
    is_word = not (token.special or MARKER.fullmatch(text))
    if token.single_word:
        return "it has no single_word"
    if token.lstrip and (is_word or (text in chat and re.search(_BLANK + _JOIN + literal, chat))):
        return "it has no lstrip"
    if token.rstrip != will_strip and (
        is_word or (text in chat and re.search(literal + _JOIN + _BLANK, chat))
    ):
        return "it has no rstrip" if token.rstrip else "it gives Phi-3's rstrip to every token"
    if not is_word:
        return None
    if token.normalized and pipeline.lowercases and text.lower() != text.upper():
        return "it would match in one case only, as if normalized were false"
    if pipeline.prefix is Prefix.WHERE_MISSING:
        return "it would put a second space after it, as prepend_scheme 'always' does not"
    if pipeline.prefix is Prefix.ALWAYS and token.normalized:
        return "it would put a space after it, as if normalized were false"
    return None
