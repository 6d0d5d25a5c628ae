"""The list of tokens as llama.cpp wants it: one for each row of the embedding, each with a type."""

import re
from collections import Counter
from typing import Any

import numpy as np

from q8codec.convert.tokenizer.gathering import Tokenizer
from q8codec.convert.tokenizer.merges import read_merges, scores_from_merges
from q8codec.convert.tokenizer.pipelines import SPACE, Kind, Prefix
from q8codec.convert.tokenizer.schema import AddedToken
from q8codec.convert.tokenizer.unigram import unigram_keys
from q8codec.errors import DamagedFileError, DataError
from q8codec.files.gguf.metadata import stored_strings
from q8codec.llama_cpp.vocabulary import TokenType

ADDED_SCORE, PADDING_SCORE = -1000.0, -10000.0  # as in llama.cpp's own files

# Gemma 3's text models share a tokenizer with its larger ones, but have no row for images.
IMAGE_PLACEHOLDER = "<image_soft_token>"
PADDING = re.compile(r"<pad>|\[pad\]|<\|pad\|>", re.IGNORECASE)
# Markers that their models often do not flag as special, and that llama.cpp's files hide.
HIDDEN = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
# Gemma 4's special tokens that llama.cpp must print, to find thoughts and tool calls in a reply.
SHOWN = {
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>",
    "<tool_response|>", '<|"|>',
}  # fmt: skip


def vocabulary_keys(tokenizer: Tokenizer, size: int, *, gemma4: bool) -> dict[str, Any]:
    """The keys under `tokenizer.ggml.` that hold the tokens and say how text becomes them."""
    tokens, types = _by_id(tokenizer, size)
    pipeline = tokenizer.pipeline
    keys: dict[str, Any] = {"pre": pipeline.name}
    if pipeline.kind is Kind.BYTE_LEVEL:
        _require_no_unknown_bytes(tokenizer)
        keys |= {"model": "gpt2", "merges": _merges(tokenizer)}
        if pipeline.composes:
            keys["normalizer.nfc"] = True
    elif pipeline.kind is Kind.WORDPIECE:
        keys |= {
            "model": "bert",
            "normalizer.lowercase": pipeline.lowercases,
            "normalizer.strip_accents": pipeline.strips_accents,
        }
        # llama.cpp marks the start of a word, where WordPiece marks the rest.
        for text, id in tokenizer.ids.items():
            tokens[id] = text[2:] if text.startswith("##") else SPACE + text
    elif pipeline.kind is Kind.UNIGRAM:
        assert tokenizer.json
        keys |= unigram_keys(tokenizer.json) | {"scores": _scores(tokenizer, types)}
    else:
        _mark_bytes(tokenizer, types)
        if gemma4 and tokenizer.json and pipeline.prefix is Prefix.NEVER:
            keys = _gemma4_keys(tokenizer)
        else:
            # This one switch puts a space at the start of a text and after each added token.
            keys["add_space_prefix"] = pipeline.prefix in (Prefix.ALWAYS, Prefix.WHERE_MISSING)
            keys |= {"model": "llama", "scores": _scores(tokenizer, types)}
    for token in tokenizer.added.values():
        if token.id < size:
            tokens[token.id], types[token.id] = _added(token, tokenizer, merged="merges" in keys)
            if "scores" in keys and types[token.id] != TokenType.NORMAL:
                keys["scores"][token.id] = ADDED_SCORE
    _require_distinct(tokens)
    return keys | {"tokens": stored_strings(tokens), "token_type": types}


def _needs_no_row(text: str, tokenizer: Tokenizer) -> bool:
    """Llama 2 was first published with a padding token beyond its embedding, and copies keep it."""
    if text == IMAGE_PLACEHOLDER:
        return True
    is_padding = text == tokenizer.role_text("pad") or PADDING.fullmatch(text) is not None
    uses = [tokenizer.role_text("bos"), tokenizer.role_text("eos"), *tokenizer.templates.values()]
    return is_padding and not any(text in use for use in uses)


def _by_id(tokenizer: Tokenizer, size: int) -> tuple[list[str], np.ndarray]:
    new = {
        text: token.id
        for text, token in tokenizer.added.items()
        if text not in tokenizer.ids and (token.id < size or not _needs_no_row(text, tokenizer))
    }
    texts: list[Any] = [None] * size
    for ids in (tokenizer.ids, new):
        for text, id in ids.items():
            if id >= size:
                raise DataError(
                    f"the token {text!r:.80} has id {id:,}, but the embedding has only {size:,} "
                    "rows. Use the tokenizer that the model was trained with, or call "
                    "resize_token_embeddings(len(tokenizer)) and save the model again"
                )
            if texts[id] is not None:
                raise DamagedFileError(
                    f"the tokenizer's files give id {id:,} to both {texts[id]!r:.80} and "
                    f"{text!r:.80}"
                )
            texts[id] = text
    for text, id in new.items():
        # The library gives a new token the next free id, whatever the file says.
        if tokenizer.json and id and texts[id - 1] is None:
            raise DamagedFileError(
                f"the added token {text!r:.80} has id {id:,}, but no token has {id - 1:,}, so "
                "transformers would renumber it. List a token for each id before it"
            )
    types = np.full(size, TokenType.NORMAL, np.int32)
    for id in [id for id, text in enumerate(texts) if text is None]:
        texts[id], types[id] = f"[PAD{id}]", TokenType.UNUSED
    return texts, types


def _merges(tokenizer: Tokenizer) -> object:
    assert tokenizer.json
    return stored_strings(read_merges(tokenizer.json.model.merges, tokenizer.ids))


def _require_no_unknown_bytes(tokenizer: Tokenizer) -> None:
    """llama.cpp drops a byte that has no token, as the model does only if it has no unk_token."""
    assert tokenizer.json
    # Each byte is written as a printable character. UTF-8 never uses C0, C1 and F5 to FF.
    characters = map(chr, [*range(33, 127), *range(161, 173), *range(174, 192), *range(194, 245)])
    stand_ins = map(chr, range(256, 324))
    if tokenizer.json.model.unk_token and not tokenizer.ids.keys() >= {*characters, *stand_ins}:
        raise DataError(
            "the vocabulary lacks some bytes, and llama.cpp would drop them where the model "
            "expects its unk_token. Use a tokenizer that was trained with ByteLevel.alphabet()"
        )


def _mark_bytes(tokenizer: Tokenizer, types: np.ndarray) -> None:
    for byte in range(256):
        name = f"<0x{byte:02X}>"
        if name in tokenizer.ids:
            types[tokenizer.ids[name]] = TokenType.BYTE
        elif not (byte < 128 and chr(byte) in tokenizer.ids):
            raise DataError(
                f"the vocabulary has no token {name}, and llama.cpp fails on text that needs "
                "it. Use a tokenizer that was trained with byte_fallback"
            )


def _scores(tokenizer: Tokenizer, types: np.ndarray) -> np.ndarray:
    """Also takes the types that tokenizer.model gives its pieces."""
    scores = np.where(types == TokenType.UNUSED, PADDING_SCORE, 0).astype(np.float32)
    if pieces := tokenizer.pieces:
        count, own = len(pieces.types), pieces.types
        scores[:count] = pieces.scores
        # Bytes are marked by their names, and user-defined pieces are among the added tokens.
        kept = np.isin(own, (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED))
        types[:count][kept] = own[kept]
    elif tokenizer.json and isinstance(scored := tokenizer.json.model.vocab, list):
        scores[: len(scored)] = [score for _, score in scored]
    else:
        assert tokenizer.json
        merges = read_merges(tokenizer.json.model.merges, tokenizer.ids)
        recovered = scores_from_merges(merges, tokenizer.ids, tokenizer.added)
        scores[: len(recovered)] += recovered
    return scores


def _gemma4_keys(tokenizer: Tokenizer) -> dict[str, Any]:
    """Gemma 4's files hold merges, where those of other SentencePiece models hold scores."""
    for text in tokenizer.ids:
        if "\n" in text and text.strip("\n") and text not in tokenizer.added:
            raise DataError(
                f"the token {text!r:.80} joins a line break to other text, which llama.cpp would "
                "keep apart. Convert from the model's tokenizer.model, without tokenizer.json"
            )
    return {"model": "gemma4", "merges": _merges(tokenizer), "add_space_prefix": False}


def _added(token: AddedToken, tokenizer: Tokenizer, *, merged: bool) -> tuple[str, TokenType]:
    """llama.cpp looks for an added token in the text as given, and prints it as it is stored."""
    text = token.content
    if text in SHOWN:
        return text, TokenType.USER_DEFINED
    if token.special or HIDDEN.fullmatch(text):
        return text, TokenType.CONTROL
    if tokenizer.pipeline.kind is Kind.SENTENCEPIECE and SPACE in text:
        is_piece = text in tokenizer.ids
        pieces = tokenizer.pieces if is_piece and not merged else None
        # SentencePiece looks for its user-defined pieces, such as Gemma's runs of spaces, whole.
        is_found_whole = pieces and pieces.types[token.id] == TokenType.USER_DEFINED
        if is_found_whole or (token.normalized and tokenizer.pipeline.normalizes_spaces):
            return text.replace(SPACE, " "), TokenType.USER_DEFINED
        if is_piece:
            return text, TokenType.NORMAL  # merging makes it from spaces, under this name
    return text, TokenType.USER_DEFINED


def _require_distinct(tokens: list[str]) -> None:
    """llama.cpp aborts on two tokens of one text, and ends a token at a NUL."""
    if len(set(tokens)) < len(tokens):
        [(text, _)] = Counter(tokens).most_common(1)
        first = tokens.index(text)
        raise DataError(
            f"tokens {first:,} and {tokens.index(text, first + 1):,} would both be {text!r:.80} "
            "in llama.cpp, which cannot load that. Rename one of them"
        )
    if "\0" in "".join(tokens):
        text = next(text for text in tokens if "\0" in text)
        raise DataError(f"the token {text!r:.80} holds a NUL, which llama.cpp cuts off. Rename it")
