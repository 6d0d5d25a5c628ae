"""Notes on an adapter that does less than its settings promise. PEFT loads it all the same."""

import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping

from q8codec.convert.adapters.settings import Settings
from q8codec.convert.config import Config
from q8codec.convert.family import Family, Weight
from q8codec.convert.tensors import EXPERT, sources_of, table_name
from q8codec.files.tensor import StoredTensor
from q8codec.phrases import some_of
from q8codec.transforms import derived

_IN_LAYER = re.compile(r"(.*?)\.\d+\..*")
_ZERO_AT_FIRST = ("lora_B.weight", "lora_embedding_A")


def _is_targeted(row: Weight, name: str, settings: Settings) -> bool:
    """`name` is the weight's in the model that was trained."""
    if settings.targets_parameter(name):
        return True
    is_matrix = len(row.shape) == 2 and name.endswith(".weight")
    is_router = row.name == "ffn_gate_inp.weight"  # often no linear layer
    is_passed_over = is_router and settings.targets_all_linear
    return is_matrix and not is_passed_over and settings.targets(name.removesuffix(".weight"))


def on_missing_factors(
    modules: Collection[str],
    changed: Container[str],
    settings: Settings,
    family: Family,
    config: Config,
) -> Iterator[str]:
    """`modules` have the trained model's names, and the `changed` weights those of the tables."""
    ends = [row for row in family.weights if row.name in ("token_embd.weight", "output.weight")]
    missing = [
        row.source
        for row in ends
        if row.source not in changed and not settings.flag("ensure_weight_tying")
        if _is_targeted(row, row.source, settings)
    ]
    lists = sorted({found[1] for found in map(_IN_LAYER.fullmatch, modules) if found})
    # Experts are modules only in older versions of transformers, and then some have factors.
    are_apart = any(re.search(r"\.experts\.\d", module) for module in modules)
    rows = [row for row in family.layer_weights if are_apart or EXPERT not in row.source]
    for number, layer in enumerate(family.layers(config)):
        prefix = family.layer_prefix.format(number)
        starts = [f"{name}.{number}." for name in lists]
        start = next((s for s in starts if table_name(family, s) == prefix), prefix)
        missing += [
            start + source
            for row in rows
            if row.when(layer) and row.required(layer)
            for source in sources_of(row, layer)
            if prefix + source not in changed and _is_targeted(row, start + source, settings)
        ]
    if names := list(dict.fromkeys(name.removesuffix(".weight") for name in missing)):
        yield (
            f"the adapter may be incomplete: it has no factors for {some_of(names)}, which its"
            " config targets, so those weights stay as they are in the base"
        )


def _is_zero(tensor: StoredTensor) -> bool:
    values = derived.computed(tensor, lambda values: values)
    return not any(values.read(piece).view("f4").any() for piece in values.pieces())


def on_zero_factors(modules: Iterable[Mapping[str, StoredTensor]]) -> Iterator[str]:
    """One factor of each pair starts at zero. They are read only up to the first that moved."""
    factors = [parts[name] for parts in modules for name in _ZERO_AT_FIRST if name in parts]
    if factors and all(map(_is_zero, factors)):
        yield (
            "the adapter may be untrained: its B factors are all zero, as they are before"
            " training, so they add nothing to the base"
        )
