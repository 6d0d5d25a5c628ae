"""The weights of an adapter's base, and the refusals of a base that is not the adapter's."""

import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from q8codec.codec.arrays import Shape
from q8codec.convert.adapters.changes import TensorChange
from q8codec.convert.adapters.folder import GIVE_BASE, AdaptedFolder, unusable_base
from q8codec.convert.adapters.settings import MERGE_WITH_PEFT
from q8codec.convert.config import Config
from q8codec.convert.family import Family
from q8codec.convert.metadata import hyperparameters
from q8codec.convert.rope import rope_of
from q8codec.convert.tensors import EXPERT
from q8codec.errors import DataError, Q8Error, naming
from q8codec.files.source import Source
from q8codec.phrases import some_of
from q8codec.storage.identify import Format
from q8codec.storage.json_files import read_json
from q8codec.storage.weights import ADAPTER_CONFIG, CONFIG, choose_base, has_adapter, is_usual_name
from q8codec.transforms.weights import open_weights

_OTHER_BASE = f"if it was trained on another model, name that one {GIVE_BASE}"
_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")


def wrong_shape(change: TensorChange, shape: Shape, base: Shape) -> DataError:
    return DataError(
        f"{change.place} is for a weight of shape {shape}, but the base's has {base}; {_OTHER_BASE}"
    )


def no_such_weight(name: str, change: TensorChange, family: Family) -> DataError:
    """The base is blamed only if another model of its family could have the weight."""
    name = re.sub(r"(?<=experts\.)\d+", EXPERT, name)
    if change.added_bias:
        return DataError(
            f"{change.place} is a bias (lora_bias) for a layer that has none in the base, so"
            " nothing can merge it; run the adapter with PEFT"
        )
    if any(name.endswith(row.source) for row in (*family.weights, *family.layer_weights)):
        return DataError(f"{change.place} belongs to no weight of the base; {_OTHER_BASE}")
    return DataError(
        f"{change.place} is not named after any weight of a {family.architecture} model; merge it"
        " with the program that trained it, and convert the result"
    )


def _network(family: Family, config: Config) -> dict[str, Any]:
    """What the settings decide of the model's results."""
    decided = hyperparameters(family, config) | dict(rope_of(family, config).tensors)
    del decided[f"{family.architecture}.context_length"]
    return {key: np.asarray(value).tolist() for key, value in decided.items()}


def require_same_network(folder: AdaptedFolder) -> None:
    """That the adapter was trained on the network that its base's config describes."""
    family, config, head = folder.described.family, folder.described.config, folder.described.head
    if folder.settings.get("task_type") == "SEQ_CLS" and not head.is_classifier:
        folder.settings.refuse("task_type", f"its base is no classifier; {MERGE_WITH_PEFT}")
    # Without a task_type, PEFT records the class of the model that was trained.
    trained_as = str(folder.settings.section("auto_mapping").get("base_model_class"))
    is_classifier = trained_as.endswith("ForSequenceClassification")
    if trained_as.endswith(_OTHER_HEADS) or (is_classifier and not head.is_classifier):
        folder.settings.refuse(
            "auto_mapping", f"its base lacks the head of a {trained_as!r:.80}; {MERGE_WITH_PEFT}"
        )
    # Some trainers save a config.json too, which may tell of a longer rope that they set.
    if not folder.own.expects(CONFIG):
        return
    decided_elsewhere = head.settings(family, config) | {"vocab_size": config.get("vocab_size")}
    with naming(folder.own.place()):
        saved = family.settings(Config(read_json(folder.own.open(CONFIG))))
        trained = _network(family, saved.changed(decided_elsewhere))
    bases = _network(family, config)
    if differing := sorted(key for key in {*bases, *trained} if bases.get(key) != trained.get(key)):
        raise DataError(
            f"{folder.own.place(CONFIG)} and the base's differ in {some_of(differing, 3, str)}:"
            f" name a base with the settings that it was trained with {GIVE_BASE}, or delete the"
            f" adapter's {CONFIG} if it is wrong"
        )


def _unused_neighbours(folder: AdaptedFolder) -> Iterator[str]:
    own, base = folder.layers
    if has_adapter(base):
        if os.path.samefile(own.fetch(ADAPTER_CONFIG), base.fetch(ADAPTER_CONFIG)):
            return
        yield f"left out the other adapter, which was saved beside the base in {base.place()}"
    # These may be a copy of the base or its merge with the adapter, and nothing tells which.
    if any(map(is_usual_name, own.listing.files)):
        yield (
            f"left out the model in {own.place()}, which the adapter does not name as its base;"
            f" if it is the base, name it {GIVE_BASE}"
        )


def open_base(folder: AdaptedFolder) -> Source:
    base = folder.base
    try:
        name = base.name if base.name and not base.is_adapter else choose_base(base.folder)
        model = open_weights(base._replace(name=name), is_base=True)
        if model.format != Format.SAFETENSORS:
            raise DataError(f"{base.place} is {model.format}, not safetensors")
    except Q8Error as error:
        raise unusable_base(error, folder.own, folder.settings) from None
    return model.changed(notes=_unused_neighbours(folder))
