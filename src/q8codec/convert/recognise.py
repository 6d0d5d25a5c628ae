"""Which family a folder's config.json describes."""

from pathlib import Path

from q8codec.convert.config import OTHER_CONVERTER, Config, shown
from q8codec.convert.families import FAMILIES
from q8codec.convert.family import Family
from q8codec.errors import DataError, FileError, Q8Error
from q8codec.storage.json_files import read_json
from q8codec.storage.locating import find_model
from q8codec.storage.stores import PathLike

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.model_types}
# A model with vision keeps the rest of its text model's settings in `text_config`.
_DECIDED_OUTSIDE = ("model_type", "architectures", "tie_word_embeddings")


def _read_settings(folder: Path, place: object) -> Config:
    if (folder / CONFIG).exists():
        outer = Config(read_json(folder / CONFIG))
        decided = {key: outer.get(key) for key in _DECIDED_OUTSIDE if outer.get(key) is not None}
        return outer.changed({**outer.section("text_config"), **decided})
    if (folder / ADAPTER_CONFIG).exists():
        raise DataError(
            f"{place} is a LoRA adapter, not a whole model: merge it into its base with PEFT's"
            " merge_and_unload() and convert that, or use llama.cpp's convert_lora_to_gguf.py"
        )
    raise FileError(
        f"{place} has no {CONFIG}, so it is not a model as transformers saves one;"
        " `q8 quantize` takes GGUF files and bare weights"
    )


def _family_of(config: Config) -> Family:
    classes = [] if config.get("architectures") is None else config.items("architectures")
    model_type = config.get("model_type")
    family = _BY_MODEL_TYPE.get(model_type) if isinstance(model_type, str) else None
    if not family:
        named = f" ({shown(classes[0])})" if classes else ""
        raise DataError(
            f"q8codec does not convert the model type {shown(model_type)}{named}; try"
            f" {OTHER_CONVERTER}. It converts {', '.join(_BY_MODEL_TYPE)}"
        )
    if classes and classes[0] not in family.classes:
        known = ", ".join(family.classes)
        config.refuse("architectures", f"q8codec converts only {known}; try {OTHER_CONVERTER}")
    return family


def recognise(folder: Path, place: object) -> tuple[Family, Config]:
    """The family, and the settings over its defaults. Refuses what llama.cpp would run wrongly."""
    settings = _read_settings(folder, place)
    family = _family_of(settings)
    # Whether there is a draft layer is for the weights to say.
    config = Config({**settings.values, "draft_layers": 0}, family.defaults)
    family.layers(config)  # bounds their number, before any check loops over them
    for key, allowed in family.requires.items():
        config.require(key, *allowed)
    for check in family.checks:
        check(config)
    return family, config


def is_convertible(source: PathLike) -> bool:
    """Whether the source is safetensors of a known family. No weights are downloaded."""
    try:
        folder, name, _ = find_model(source)
        if ".safetensors" not in name or not folder.has(CONFIG):
            return False
        return bool(_family_of(Config(read_json(folder.fetch(CONFIG)))))
    except Q8Error:
        return False
