"""SentencePiece's Unigram tokenizer, which llama.cpp calls "t5" whichever model uses it."""

from typing import Any

import numpy as np

from q8codec.convert.tokenizer.pipelines import SPACE
from q8codec.convert.tokenizer.schema import TokenizerJson
from q8codec.errors import DamagedFileError, DataError


def unigram_keys(json: TokenizerJson) -> dict[str, Any]:
    """The keys under `tokenizer.ggml.`, but for the tokens and their scores."""
    assert json.normalizer
    assert isinstance(json.model.vocab, list)
    _require_words_apart([text for text, _ in json.model.vocab])
    first_step = (json.normalizer.normalizers or [json.normalizer])[0]
    character_map = first_step.precompiled_charsmap or b""
    for blank in "\t\n\r":
        if _replacement(character_map, blank) != b" ":
            raise DataError(
                f"tokenizer.json's precompiled_charsmap does not turn {blank!r} into a space, and "
                "llama.cpp ends a word only at a space. Run this model with transformers"
            )
    return {
        "model": "t5",
        "add_space_prefix": True,
        "remove_extra_whitespaces": True,
        "precompiled_charsmap": np.frombuffer(character_map, np.uint8),
    }


def _require_words_apart(texts: list[str]) -> None:
    """The model's tokenizer cuts one word at a time, and llama.cpp the whole text at once."""
    joining = next((text for text in texts if SPACE in text[1:]), None)
    if joining or SPACE not in texts:
        fault = f"has the token {joining!r:.80}" if joining else f"has no token {SPACE!r}"
        raise DataError(
            f"the Unigram vocabulary {fault}, so llama.cpp would join words that the model's "
            "tokenizer keeps apart. Run this model with transformers"
        )


def _replacement(character_map: bytes, character: str) -> bytes | None:
    """What SentencePiece's map puts in place of an ASCII character.

    The map is the size of a trie, the trie as a darts-clone double array, and the replacements,
    each ended by a NUL.
    """
    size = int.from_bytes(character_map[:4], "little")

    def unit(index: int) -> int:
        if not 4 * index + 4 <= size < len(character_map) - 4 or character_map[-1]:
            raise DamagedFileError("tokenizer.json's precompiled_charsmap is damaged")
        return int.from_bytes(character_map[4 + 4 * index : 8 + 4 * index], "little")

    def offset(index: int) -> int:
        return (unit(index) >> 10) << (8 if unit(index) & 0x200 else 0)

    node = offset(0) ^ ord(character)
    label, has_leaf = unit(node) & 0x800000FF, unit(node) & 0x100
    if label != ord(character) or not has_leaf:
        return None
    start = 4 + size + (unit(node ^ offset(node)) & 0x7FFFFFFF)
    return character_map[start:].partition(b"\0")[0]
