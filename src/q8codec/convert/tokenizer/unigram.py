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
    _require_blanks_as_spaces(character_map)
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


def _require_blanks_as_spaces(character_map: bytes) -> None:
    # Imported here, because most models have no such map and need not wait for it.
    from sentencepiece import SentencePieceNormalizer
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto(normalizer_spec={"precompiled_charsmap": character_map})
    try:
        normalizer = SentencePieceNormalizer(model_proto=model.SerializeToString())
        words = normalizer.normalize("a\tb\nc\rd").replace(SPACE, " ").strip().split(" ")
    except (RuntimeError, UnicodeError):
        raise DamagedFileError("tokenizer.json's precompiled_charsmap is damaged") from None
    if words != list("abcd"):
        raise DataError(
            "tokenizer.json's precompiled_charsmap does not turn tabs and line breaks into spaces, "
            "and llama.cpp ends a word only at a space. Run this model with transformers"
        )
