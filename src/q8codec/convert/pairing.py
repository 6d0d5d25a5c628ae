"""A Hugging Face model as the GGUF that it converts to, for verifying and comparing.

The GGUF may come from llama.cpp's converter, which spells a few things in its own way.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from q8codec.convert.comparable import comparable_hyperparameters, comparable_tokenizer
from q8codec.convert.conversion import converted
from q8codec.convert.description import CONFIG, describe_model
from q8codec.convert.family import Family
from q8codec.errors import Q8Error
from q8codec.files.gguf.schema import ARCHITECTURE_KEY
from q8codec.files.source import Source
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import F16
from q8codec.storage.locating import Location
from q8codec.transforms import derived

# llama.cpp's converter works these out in float32, and does its arithmetic on a float16
# checkpoint in float16. Both errors are relative.
_BY_FORMULA, _FORMULA_ERROR = ("rope_freqs.weight", "ssm_a"), 1e-5
_FLOAT16_ERROR = 2.0**-10


class Converted(NamedTuple):
    tensors: dict[str, StoredTensor]  # all that the GGUF must hold
    tolerances: dict[str, float]
    metadata: dict[str, Any]  # keys that the GGUF must have, with these values
    undecided: set[str]  # its keys that the source does not decide; any other is one too many
    notes: list[str]


def is_conversion(gguf: Source, model: Source) -> bool:
    """Whether the GGUF has llama.cpp's names, and the safetensors a checkpoint's and a config."""
    return (
        ARCHITECTURE_KEY in gguf.metadata
        and gguf.tensors.keys().isdisjoint(model.tensors)
        and model.folder.expects(CONFIG)
    )


def _join_as_in(gguf: Source, family: Family, tensors: dict[str, StoredTensor]) -> None:
    for name in gguf.tensors:
        for whole, ends in family.joined_elsewhere.items():
            names = [name.removesuffix(whole) + end for end in ends]
            if name.endswith(whole) and all(part in tensors for part in names):
                parts = [tensors.pop(part) for part in names]
                rows = sum(part.shape[0] for part in parts)
                tensors[name] = derived.joined(parts, (rows, parts[0].shape[1]))


def _tolerances(tensors: Mapping[str, StoredTensor], source: Source) -> dict[str, float]:
    found = {name: _FORMULA_ERROR for name in tensors if name.endswith(_BY_FORMULA)}
    for name, tensor in tensors.items():
        origin = source.tensors.get(tensor.name)
        if origin and origin.type == F16 and tensor.type != F16 and len(tensor.shape) == 1:
            found[name] = _FLOAT16_ERROR
    return found


def as_converted(gguf: Source, model: Source) -> Converted:
    """What a sound conversion of `model` holds.

    Raises:
        Q8Error: `convert_model` would refuse the model, for a reason other than its tokenizer.
    """
    source = describe_model(Location(model.folder, None, model.place))
    family, theirs = source.family, gguf.metadata
    has_draft = f"{family.architecture}.nextn_predict_layers" in theirs
    conversion = converted(model, source, draft=has_draft)
    tensors, config = dict(conversion.tensors), source.config
    tolerances = _tolerances(tensors, model)
    notes = [note for note in conversion.notes if note.startswith("left out")]
    _join_as_in(gguf, family, tensors)

    keys = conversion.metadata
    metadata, undecided = comparable_hyperparameters(family, config, keys, theirs)
    try:
        tokenizer, differing = comparable_tokenizer(source.tokenizer_keys(), theirs)
    except Q8Error as error:
        notes.append(f"the tokenizer was not compared: {error}")
    else:
        metadata |= tokenizer
        if differing:
            notes.append(f"`q8 convert` would write these keys otherwise: {', '.join(differing)}")
    return Converted(tensors, tolerances, metadata, undecided - metadata.keys(), notes)
