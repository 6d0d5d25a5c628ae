"""A Hugging Face tokenizer as the GGUF keys that make llama.cpp tokenize the same way.

`source` gathers the files and `pipelines` recognises what they do. `vocabulary`, `special` and
`templates` each write their keys, and `matching` refuses added tokens that GGUF cannot describe.
"""

from collections.abc import Mapping
from typing import Any

from q8codec.convert.tokenizer.matching import name_for_llama_cpp, require_same_matches
from q8codec.convert.tokenizer.pipelines import Kind
from q8codec.convert.tokenizer.reading import checked, read_settings
from q8codec.convert.tokenizer.schema import ModelConfig
from q8codec.convert.tokenizer.source import read_source
from q8codec.convert.tokenizer.special import encoder_keys, special_keys
from q8codec.convert.tokenizer.templates import template_keys
from q8codec.convert.tokenizer.vocabulary import vocabulary_keys
from q8codec.errors import DataError
from q8codec.storage.folders import Folder

MOST_TOKENS = 2_000_000


def tokenizer_metadata(
    folder: Folder,
    *,
    vocabulary_size: int,
    config: Mapping[str, Any],
    architecture: str,
    name: str | None = None,
    ranks_pairs: bool = False,
) -> dict[str, Any]:
    """Every `tokenizer.*` key of a model's GGUF file.

    Args:
        folder: Holds the model's files.
        vocabulary_size: The rows of the embedding. Those that have no token get a placeholder.
        config: The content of config.json, with or without a `text_config`.
        architecture: The value of `general.architecture`.
        name: The model's name. If given, the result also has `general.name`, because llama.cpp
            decides by that key whether Phi-3's special tokens take the white space after them.
        ranks_pairs: The model is a BERT that scores a pair of texts, so llama-server must put the
            same tokens around the pair as the tokenizer does.

    Returns:
        Values for the GGUF writer. The tokens and merges are already `Stored` bytes.

    Raises:
        FileError: The tokenizer is missing, damaged or past a limit.
        DataError: llama.cpp would tokenize differently, or the tokenizer does not fit the model.
    """
    if not 0 < vocabulary_size <= MOST_TOKENS:
        raise DataError(f"a vocabulary has 1 to {MOST_TOKENS:,} tokens, not {vocabulary_size:,}")
    source = read_source(folder)
    require_same_matches(source)

    model = _model_config(config)
    generation = read_settings(folder, "generation_config.json", ModelConfig)
    is_encoder = architecture == "bert"
    keys = special_keys(source, vocabulary_size, model, generation, is_encoder=is_encoder)
    gemma4 = architecture == "gemma4"
    if gemma4 and source.pipeline.kind is Kind.SENTENCEPIECE and "bos_token_id" in keys:
        keys["add_bos_token"] = True  # the model needs it, though its first tokenizers left it out
    keys |= vocabulary_keys(source, vocabulary_size, adds_bos=keys["add_bos_token"], gemma4=gemma4)
    if is_encoder:
        keys |= encoder_keys(source, vocabulary_size, model, ranks_pairs=ranks_pairs)
    cleans = source.config.clean_up_tokenization_spaces
    if cleans is not None or source.pipeline.kind is Kind.BYTE_LEVEL:
        keys["clean_spaces"] = bool(cleans)

    metadata = {} if name is None else {"general.name": name_for_llama_cpp(name, source)}
    ggml_keys = {f"tokenizer.ggml.{key}": value for key, value in sorted(keys.items())}
    return metadata | ggml_keys | template_keys(source.templates)


def _model_config(config: Mapping[str, Any]) -> ModelConfig:
    inner = config.get("text_config")
    stated = {
        key: level[key]
        for level in (inner if isinstance(inner, dict) else {}, config)
        for key in ModelConfig.__struct_fields__
        if level.get(key) is not None
    }
    return checked(stated, ModelConfig, "config.json")
