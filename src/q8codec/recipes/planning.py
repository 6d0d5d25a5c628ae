"""From a source and a recipe to a written GGUF: what `quantize` and `convert` have in common."""

from collections.abc import Mapping
from contextlib import nullcontext

from q8codec.codec.packer import Packer, packer_for
from q8codec.errors import DataError, naming
from q8codec.files.imatrix import open_imatrix
from q8codec.files.source import Source
from q8codec.files.types import Q8_0, TensorType
from q8codec.formats.registry import needs_importances
from q8codec.llama_cpp.mixes import demands_importances
from q8codec.phrases import some_of
from q8codec.recipes.balancing import balanced, exponent_for
from q8codec.recipes.choosing import choose_types
from q8codec.recipes.importance import Weighing
from q8codec.recipes.order import Order
from q8codec.recipes.recipe import COPY, Recipe
from q8codec.recipes.refusals import require_effect, shortfall_notes
from q8codec.recipes.stamp import (
    claimed_file_type,
    copies_weighted_tensors,
    stamped,
    true_file_type,
)
from q8codec.transforms.keys import KeyChanges
from q8codec.writing.destination import Destination
from q8codec.writing.plan import PlannedModel, PlannedTensor
from q8codec.writing.summary import Summary
from q8codec.writing.write import planned_gguf, write_types


def _require_importances(recipe: Recipe, packers: Mapping[str, Packer]) -> None:
    lacking = {
        name: kind
        for name, packer in packers.items()
        for kind in [packer.format.name]
        if not packer.importance
        and (needs_importances(kind) or demands_importances(recipe.mix, name, kind))
    }
    if not lacking:
        return
    which = f"{some_of(list(lacking))} would be {' or '.join(sorted(set(lacking.values())))}"
    if recipe.imatrix is None:
        raise DataError(
            f"{which}, which needs an importance matrix: give one from llama-imatrix as --imatrix"
            " (in Python, imatrix=)"
        )
    raise DataError(
        f"{which}, which needs importances, and {recipe.imatrix} has no entry to use: give a matrix"
        " that has, or another type with --tensor-type NAME=q4_k (in Python, tensor_types=)"
    )


def _packers(
    recipe: Recipe, types: Mapping[str, TensorType], weighing: Weighing | None
) -> dict[str, Packer]:
    plain = {
        kind: packer_for(kind, recipe.method_for(kind), needs_importances(kind))
        for kind in set(types.values())
    }
    packers = {name: plain[kind] for name, kind in types.items()}
    if weighing:
        packers = {name: weighing.weighted(name, packer) for name, packer in packers.items()}
    _require_importances(recipe, packers)
    return packers


def _planned(
    source: Source, recipe: Recipe, keys: KeyChanges, destination: Destination
) -> PlannedModel:
    """Choose each tensor's type and importances, and say so in the keys."""
    asked = recipe.overrides.read(source)
    # A mix reads the number of layers and heads, so it too must see any keys that are changed.
    changed = keys.applied_to(source)
    choices = choose_types(recipe, changed, asked, keep_order=destination.keep_split)
    if not source.is_converted:  # a conversion is worth making even if it packs nothing
        require_effect(recipe, source, choices)
    types, weighing = {name: choice.type for name, choice in choices.items()}, None
    packed = {
        n: kind for n, kind in types.items() if kind.format and kind != source.tensors[n].type
    }
    if recipe.imatrix is not None:
        weighed = types if recipe.balance and not packed else packed  # floats can be balanced too
        weighing = Weighing(open_imatrix(recipe.imatrix, source.inputs), source, weighed.keys())
        if recipe.balance:
            exponent = exponent_for(source, types)
            source = balanced(source, changed.metadata, types, weighing, exponent)
    packers = _packers(recipe, packed, weighing)
    tensors = [
        PlannedTensor(
            name, kind, source.tensors[name], kept, finite_only=True, packer=packers.get(name)
        )
        for name, (kind, kept, _) in choices.items()
    ]

    notes = [
        *asked.notes(source, has_imatrix=weighing is not None),
        *shortfall_notes(recipe, source, choices),
    ]
    if recipe.method == "refined" and all(p.format.name != Q8_0 for p in packers.values()):
        notes.append("only Q8_0 has a refined method, and no tensor is packed as Q8_0")
    if recipe.mix is COPY:
        file_type = claimed_file_type(source)
    else:
        own_number = asked.example.file_type if asked.example else recipe.mix.file_type
        file_type = true_file_type(source, choices, own_number)
    keep_imatrix = not weighing and copies_weighted_tensors(source, choices)
    output = stamped(source.changed(notes=notes), file_type, keep_imatrix=keep_imatrix)
    output = keys.for_writing(output, tensors)  # after the stamp, as in llama-quantize
    if weighing:
        output = weighing.recorded_in(output)
    return planned_gguf(output, tensors, destination)


def write_order(source: Source, order: Order) -> Summary:
    """Every type is planned before any is written, so that none is refused after hours."""
    models = {}
    for recipe, destination in order.outputs:
        with naming(recipe.mix.name) if len(order.outputs) > 1 else nullcontext():
            models[recipe.mix.name] = _planned(source, recipe, order.keys, destination)
    return write_types(models, destination)
