"""`--balance`: which places of a model are balanced and how strongly, and the record of it."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from q8codec.errors import DataError
from q8codec.files.gguf.metadata import entries_of
from q8codec.files.gguf.schema import BALANCE_KEY
from q8codec.files.source import Source
from q8codec.files.types import TensorType
from q8codec.llama_cpp.channels import Place, places_in
from q8codec.llama_cpp.exemptions import layer_of
from q8codec.llama_cpp.mixes import FOR_TRAINED_LEVELS
from q8codec.phrases import counted, some_of
from q8codec.recipes.importance import Weighing
from q8codec.transforms.balancing import Balance

# Rounded activations gain most from 1/4, and rounded weights from 1/8. The coarser a type is, the
# more of its error is the weights'. spec/balancing.md has the measurements.
_USUAL_EXPONENT = 2 / 16
_EXPONENTS = {
    **dict.fromkeys(["F32", "F16", "BF16", "Q8_0"], 4 / 16),
    "Q6_K": 3 / 16,
    # IQ1 only loses by it, and it would move trained weights off their levels.
    **dict.fromkeys(["IQ1_S", "IQ1_M", *FOR_TRAINED_LEVELS], 0),
}
_OF_NO_HELP = "balancing would not help this type, so no channel is changed"

_Types = Mapping[str, TensorType]  # of the output's tensors


def exponent_for(source: Source, types: _Types) -> float:
    """That of the type which most of the layers' values get."""
    values = Counter[str]()
    for name, kind in types.items():
        values[kind] += source.tensors[name].size if layer_of(name) >= 0 else 0
    return _EXPONENTS.get(max(values, key=values.__getitem__), _USUAL_EXPONENT)


def _obstacle(place: Place, source: Source, types: _Types, weighing: Weighing) -> str | None:
    if place.obstacle:
        return place.obstacle
    for name in (*place.makers, *place.readers):
        kind = source.tensors[name].type
        if not (kind.form or (kind.format and kind != types.get(name))):
            return "it or a neighbour is copied as it was quantized"
    if weighing.entries.keys().isdisjoint(place.readers):
        return "the importance matrix has nothing for it"
    return None


def balanced(
    source: Source, keys: Mapping[str, Any], types: _Types, weighing: Weighing, exponent: float
) -> Source:
    """With its channels evened out, a key that says so, and notes. `weighing` follows suit.

    `keys` are the output's metadata, by which llama.cpp will run it.

    Raises:
        DataError: The model is balanced already, or it cannot be.
    """
    if BALANCE_KEY in source.metadata:
        raise DataError(
            f"{source.place} is balanced already: leave out --balance (in Python, balance=),"
            " or start from the plain model"
        )
    places, left = [], defaultdict(list)
    for place in places_in(keys, source.tensors):
        if obstacle := _obstacle(place, source, types, weighing):
            left[obstacle].append(place.readers[0])
        else:
            places.append(place)
    notes = [f"not balanced, as {why}: {some_of(names, 3, str)}" for why, names in left.items()]
    if not places:
        raise DataError("; ".join(["no layer of this model can be balanced", *notes]))
    balance = Balance(places if exponent else [], weighing.entries, exponent)
    weighing.follow(balance)
    inputs = counted(sum(len(place.readers) for place in places), "tensor")
    done = (
        f"balanced the inputs of {inputs}, but not the output layer's. A separate adapter or an"
        " importance matrix of the plain model does not fit this file"
    )
    notes = [done, *notes] if exponent else [_OF_NO_HELP]
    record = entries_of(source.metadata) | {BALANCE_KEY: np.float32(exponent)}
    return balance.applied_to(source).changed(metadata=record, notes=notes)
