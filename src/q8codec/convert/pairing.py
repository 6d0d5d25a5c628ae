"""A Hugging Face model as the GGUF that it converts to, for verifying and comparing.

The GGUF may come from llama.cpp's converter, which spells a few things in its own way.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from q8codec.convert.comparable import comparable_hyperparameters, comparable_tokenizer
from q8codec.convert.family import Family
from q8codec.convert.metadata import hyperparameters
from q8codec.convert.source import CONFIG, read_source
from q8codec.convert.tensors import rename_tensors
from q8codec.errors import Q8Error
from q8codec.files.gguf.schema import ARCHITECTURE_KEY
from q8codec.files.model import StoredModel
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import F16
from q8codec.models import derived
from q8codec.models.left_out import left_out_notes
from q8codec.storage.locating import model_folder
from q8codec.storage.stores import PathLike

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


def is_conversion(gguf: StoredModel, model: StoredModel, address: PathLike) -> bool:
    """Whether the GGUF has llama.cpp's names, and the safetensors a checkpoint's and a config."""
    return (
        ARCHITECTURE_KEY in gguf.metadata
        and gguf.tensors.keys().isdisjoint(model.tensors)
        and (model_folder(address, [CONFIG]) / CONFIG).exists()
    )


def _join_as_in(gguf: StoredModel, family: Family, tensors: dict[str, StoredTensor]) -> None:
    for name in gguf.tensors:
        for whole, ends in family.joined_elsewhere.items():
            names = [name.removesuffix(whole) + end for end in ends]
            if name.endswith(whole) and all(part in tensors for part in names):
                parts = [tensors.pop(part) for part in names]
                rows = sum(part.shape[0] for part in parts)
                tensors[name] = derived.joined(parts, (rows, parts[0].shape[1]))


def _tolerances(tensors: Mapping[str, StoredTensor], source: StoredModel) -> dict[str, float]:
    found = {name: _FORMULA_ERROR for name in tensors if name.endswith(_BY_FORMULA)}
    for name, tensor in tensors.items():
        origin = source.tensors.get(tensor.name)
        if origin and origin.type == F16 and tensor.type != F16 and len(tensor.shape) == 1:
            found[name] = _FLOAT16_ERROR
    return found


def as_converted(gguf: StoredModel, model: StoredModel, address: PathLike) -> Converted:
    """What a sound conversion of `model`, which was opened from `address`, holds.

    Raises:
        Q8Error: `convert_model` would refuse the model, for a reason other than its tokenizer.
    """
    source = read_source(address)
    family, theirs = source.family, gguf.metadata
    has_draft = f"{family.architecture}.nextn_predict_layers" in theirs
    tensors, config, left_out = rename_tensors(family, source.config, model, draft=has_draft)
    tolerances, notes = _tolerances(tensors, model), left_out_notes(left_out)
    _join_as_in(gguf, family, tensors)

    keys = hyperparameters(family, config)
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
