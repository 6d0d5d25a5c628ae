"""A Hugging Face model apart from its weights: its family, its settings and its tokenizer."""

from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from q8codec.convert.card import Card, read_card
from q8codec.convert.config import OTHER_CONVERTER, Config, shown
from q8codec.convert.embedders_rerankers.head import Head, read_head, refuse_unrunnable
from q8codec.convert.families import BY_MODEL_TYPE
from q8codec.convert.family import Family
from q8codec.convert.tokenizer import TokenizerKeys, tokenizer_metadata
from q8codec.errors import DataError, FileError
from q8codec.files.quantized import refuse_quantized_config
from q8codec.storage.folders import Folder
from q8codec.storage.json_files import read_json
from q8codec.storage.weights import ADAPTER, ADAPTER_CONFIG, CONFIG


@dataclass(frozen=True)
class Description:
    folder: Folder
    family: Family
    config: Config
    head: Head
    card: Card

    @cached_property
    def tokenizer(self) -> TokenizerKeys:
        """With `general.name`, which bears on how llama.cpp tokenizes."""
        keys = tokenizer_metadata(
            self.folder,
            vocabulary_size=self.config.count("vocab_size"),
            config=self.config.values,
            architecture=self.family.architecture,
            name=self.folder.title,
            ranks_pairs=self.head.is_classifier,
        )
        metadata = self.head.tokenizer_keys(self.folder, self.config, keys.metadata)
        return keys._replace(metadata=metadata)


def refuse_adapter(place: object) -> NoReturn:
    raise DataError(
        f"{place} is only a part of a LoRA adapter: q8codec merges one from a folder with"
        f" {ADAPTER_CONFIG} and {ADAPTER}, as PEFT's save_pretrained() writes it"
    )


def _read_settings(folder: Folder, place: object) -> Config:
    if folder.expects(CONFIG):
        settings = read_json(folder.open(CONFIG))
        if isinstance(classes := settings.get("architectures"), list):
            # Training on several GPUs wraps the class, and transformers 4 saved that name.
            settings["architectures"] = [str(name).removeprefix("FSDP") for name in classes]
        return Config(settings)
    if folder.expects(ADAPTER_CONFIG) or folder.expects(ADAPTER):
        refuse_adapter(place)
    raise FileError(
        f"{place} has no {CONFIG}, so it is not a model as transformers saves one;"
        " `q8 quantize` takes GGUF files and bare weights"
    )


def _family_of(config: Config) -> Family:
    refuse_unrunnable(config)
    classes = [] if config.get("architectures") is None else config.items("architectures")
    model_type = config.get("model_type")
    family = BY_MODEL_TYPE.get(model_type) if isinstance(model_type, str) else None
    if not family:
        named = f" ({shown(classes[0])})" if classes else ""
        raise DataError(
            f"q8codec does not convert the model type {shown(model_type)}{named}, only"
            f" {', '.join(BY_MODEL_TYPE)}. If llama.cpp runs this model, make a GGUF file with its"
            " convert_hf_to_gguf.py, and give that to `q8 quantize`. To pack the bare weights for a"
            " program of your own, give `q8 quantize` this model"
        )
    if classes and classes[0] not in family.classes:
        known = ", ".join(family.classes)
        config.refuse("architectures", f"q8codec converts only {known}; try {OTHER_CONVERTER}")
    return family


def read_description(folder: Folder, place: str) -> Description:
    """Refuses what llama.cpp would run wrongly. No weights are downloaded."""
    refuse_quantized_config(folder, place)
    settings = _read_settings(folder, place)
    family, card = _family_of(settings), read_card(folder)
    head = read_head(folder, settings, card)
    family = head.variant_of(family, settings)
    config = family.settings(settings)
    return Description(folder, family, config.changed(head.settings(family, config)), head, card)
