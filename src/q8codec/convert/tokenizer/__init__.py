"""A Hugging Face tokenizer as the GGUF keys that make llama.cpp tokenize the same way.

`gathering` reads the files and `pipelines` recognises what they do. `vocabulary`, `special` and
`templates` each write their keys. `settings` and `matching` refuse what GGUF cannot describe, and
`notes` says where llama.cpp can still differ.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from q8codec.convert.tokenizer.gathering import read_tokenizer
from q8codec.convert.tokenizer.matching import name_for_llama_cpp, require_same_matches
from q8codec.convert.tokenizer.notes import tokenizer_notes
from q8codec.convert.tokenizer.pipelines import Kind, require_usual_decoder
from q8codec.convert.tokenizer.reading import checked, read_settings
from q8codec.convert.tokenizer.schema import ModelConfig
from q8codec.convert.tokenizer.special import encoder_keys, special_keys, templates_for_llama_cpp
from q8codec.convert.tokenizer.templates import template_keys
from q8codec.convert.tokenizer.vocabulary import vocabulary_keys
from q8codec.errors import DataError
from q8codec.storage.folders import Folder

MOST_TOKENS = 2_000_000


class TokenizerKeys(NamedTuple):
    metadata: dict[str, Any]  # for the GGUF writer; the tokens and merges are `Stored` bytes
    notes: list[str]  # for the summary


def tokenizer_metadata(
    folder: Folder,
    *,
    vocabulary_size: int,
    config: Mapping[str, Any],
    architecture: str,
    name: str | None = None,
    ranks_pairs: bool = False,
) -> TokenizerKeys:
    """Every `tokenizer.*` key of a model's GGUF file, and what its user must know of them.

    Args:
        vocabulary_size: The rows of the embedding. Those that have no token get a placeholder.
        config: The text model's settings.
        name: The model's name. If given, the result also has `general.name`, because llama.cpp
            decides by that key whether Phi-3's special tokens take the white space after them.
        ranks_pairs: The model is a BERT that scores a pair of texts, so llama-server must put the
            same tokens around the pair as the tokenizer does.

    Raises:
        FileError: The tokenizer is missing, damaged or past a limit.
        DataError: llama.cpp would tokenize differently, or the tokenizer does not fit the model.
    """
    if not 0 < vocabulary_size <= MOST_TOKENS:
        raise DataError(f"a vocabulary has 1 to {MOST_TOKENS:,} tokens, not {vocabulary_size:,}")
    tokenizer = read_tokenizer(folder)
    require_same_matches(tokenizer)

    stated = {key: value for key, value in config.items() if value is not None}
    model = checked(stated, ModelConfig, "config.json")
    generation = read_settings(folder, "generation_config.json", ModelConfig)
    is_encoder = architecture == "bert"
    keys = special_keys(tokenizer, vocabulary_size, model, generation, is_encoder=is_encoder)
    gemma4 = architecture == "gemma4" and "bos_token_id" in keys
    if gemma4 and tokenizer.pipeline.kind is Kind.SENTENCEPIECE:
        keys["add_bos_token"] = True  # the model needs it, though its first tokenizers left it out
    keys |= vocabulary_keys(tokenizer, vocabulary_size, gemma4=gemma4)
    if is_encoder:
        keys |= encoder_keys(tokenizer, vocabulary_size, model, ranks_pairs=ranks_pairs)
    elif tokenizer.json:  # only a model that writes text has a use for its decoder
        require_usual_decoder(tokenizer.json.decoder, tokenizer.pipeline.kind)
    cleans = tokenizer.config.clean_up_tokenization_spaces
    if cleans is not None or tokenizer.pipeline.kind is Kind.BYTE_LEVEL:
        keys["clean_spaces"] = bool(cleans)

    named = {} if name is None else {"general.name": name_for_llama_cpp(name, tokenizer)}
    ggml_keys = {f"tokenizer.ggml.{key}": value for key, value in sorted(keys.items())}
    metadata = named | ggml_keys | template_keys(templates_for_llama_cpp(tokenizer))
    return TokenizerKeys(metadata, list(tokenizer_notes(tokenizer, model)))
