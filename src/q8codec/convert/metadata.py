"""The keys of a converted model, other than the tokenizer's."""

from typing import Any

import numpy as np

from q8codec.convert.config import Config
from q8codec.convert.family import Family
from q8codec.convert.rope import rope_of
from q8codec.storage.folders import Folder
from q8codec.storage.json_files import read_optional_json

GENERATION_CONFIG = "generation_config.json"
_SAMPLING_NUMBERS = {
    "top_p": "top_p",
    "min_p": "min_p",
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
}


def shortened_context(family: Family, config: Config) -> int | None:
    """Within its sliding window, a model gives the same results whether that is applied or not."""
    window = family.ignored_window(config)
    return window if window and window < config.count("max_position_embeddings") else None


def hyperparameters(family: Family, config: Config) -> dict[str, Any]:
    """The keys that llama.cpp builds the model from."""
    rope = rope_of(family, config)
    keys = {
        key: config.size(value) if isinstance(value, str) else value(config)
        for key, value in family.keys.items()
    }
    keys |= rope.keys | {"pooling_type": config.get("pooling_type")}
    keys["context_length"] = shortened_context(family, config) or keys["context_length"]
    return {f"{family.architecture}.{key}": v for key, v in keys.items() if v is not None}


def sampling_defaults(folder: Folder) -> dict[str, Any]:
    """The settings that the model's authors recommend, which llama.cpp takes as its defaults."""
    settings = Config(read_optional_json(folder, GENERATION_CONFIG), place=GENERATION_CONFIG)
    keys: dict[str, Any] = {}
    if settings.get("top_k") is not None:
        keys["top_k"] = np.int32(settings.count("top_k", least=-1))
    for source, key in _SAMPLING_NUMBERS.items():
        if settings.get(source) is not None:
            keys[key] = settings.number(source, least=0)
    return {f"general.sampling.{key}": value for key, value in keys.items()}
