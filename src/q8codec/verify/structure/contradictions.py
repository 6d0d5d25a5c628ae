"""Where a GGUF model disagrees with itself, which needs no source to see."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from q8codec.codec.arrays import Shape
from q8codec.convert.family import Family
from q8codec.errors import DataError
from q8codec.files.gguf.metadata import Metadata
from q8codec.files.gguf.schema import ARCHITECTURE_KEY, EMBEDDING, FILE_TYPE_KEY
from q8codec.files.source import Source
from q8codec.llama_cpp.objections import is_companion
from q8codec.llama_cpp.readings import PER_LAYER, count, hyperparameter, length, text
from q8codec.llama_cpp.vocabulary import KIND, SCORES, TOKEN_ID_KEY, TOKENS, TYPES
from q8codec.phrases import counted, some_of
from q8codec.recipes.stamp import claimed_file_type, falsely_claimed
from q8codec.storage.identify import Format
from q8codec.verify.keys.differences import keys_of
from q8codec.verify.keys.mending import edit_command
from q8codec.verify.structure.blueprint import blueprint, families_of

_MOST_LAYERS = 1000
_IN_A_LAYER = re.compile(r"blk\.(0|[1-9][0-9]{0,2})\.(.+)")
# llama.cpp uses these if they are there, and no key says whether they are.
_OPTIONAL = re.compile(
    r"(rope_\w+|cls(\.\w+)?|dense_\d|blk\.\d+\.nextn\.(embed_tokens|shared_head_head))\.\w+"
)
_SEGMENTS = "token_types.weight"  # DistilBERT has none
_BESIDE_A_WEIGHT = ("bias", "scale", "input_scale")
_SIZES = ("context_length", "embedding_length", "feed_forward_length", "attention.head_count")
_NO_CURE = "Convert the model again, unless its source shows that a key is wrong"


def _value_of(keys: Metadata, key: str) -> str:
    return f"{keys[key]!r:.20}" if key in keys else "missing"


def _of_vocabulary(model: Source, keys: Metadata) -> Iterator[str]:
    size = length(keys, TOKENS)
    if size is None:
        return
    vocabulary = f"the vocabulary has {counted(size, 'token')}"
    for key in keys:
        if TOKEN_ID_KEY.fullmatch(key) and isinstance(keys[key], int) and not 0 <= keys[key] < size:
            yield (
                f"key {key!r} is {keys[key]}, but {vocabulary}, so llama.cpp would use another"
                f" token or none. To mend it: {edit_command(model, ['--set', f'{key}=ID'])}"
            )
        if key in (TYPES, SCORES) and length(keys, key) != size:
            held = counted(length(keys, key) or 0, "item")
            yield f"key {key!r} has {held}, but {vocabulary}. {_NO_CURE}"
    shape = model.tensors[EMBEDDING].shape if EMBEDDING in model.tensors else ()
    # Some architectures pad it. For those that we know, the shapes are checked below.
    if len(shape) == 2 and shape[0] < size and not families_of(text(keys, ARCHITECTURE_KEY)):
        yield f"tensor {EMBEDDING!r} has {counted(shape[0], 'row')}, but {vocabulary}. {_NO_CURE}"


def _layers(model: Source) -> dict[int, set[str]]:
    layers = defaultdict(set)
    for match in filter(None, map(_IN_A_LAYER.fullmatch, model.tensors)):
        layers[int(match[1])].add(match[2])
    return layers


def _of_layer_count(model: Source, keys: Metadata, held: int) -> Iterator[str]:
    key, stated = f"{keys[ARCHITECTURE_KEY]}.block_count", hyperparameter(keys, "block_count")
    if stated != held:
        yield (
            f"key {key!r} is {_value_of(keys, key)}, but the tensors are those of"
            f" {counted(held, 'layer')}, so llama.cpp would not load the file. If no layer was"
            f" lost, mend it: {edit_command(model, ['--set', f'{key}={held}'])}"
        )


def _of_hyperparameters(family: Family, keys: Metadata) -> Iterator[str]:
    prefix, layers = family.architecture, count(keys, "block_count")
    for name, formula in family.keys.items():
        key = f"{prefix}.{name}"
        is_needed = name.endswith("_epsilon") or (name in _SIZES and isinstance(formula, str))
        is_usable = count(keys, name) > 0 or length(keys, key) if name in _SIZES else key in keys
        if is_needed and not is_usable:
            yield f"key {key!r} is {_value_of(keys, key)}, and llama.cpp needs it. {_NO_CURE}"
        is_by_layer = name in PER_LAYER or name.endswith(("_pattern", "recurrent_layers"))
        if is_by_layer and (items := length(keys, key)) not in (None, layers):
            yield f"key {key!r} has {items:,} items, for {counted(layers, 'layer')}. {_NO_CURE}"
    experts, used = count(keys, "expert_count"), count(keys, "expert_used_count")
    if used > experts or (experts and not hyperparameter(keys, "expert_used_count")):
        key = f"{prefix}.expert_used_count"
        yield f"key {key!r} is {used}, but the model has {counted(experts, 'expert')}. {_NO_CURE}"


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _misfits(
    family: Family, model: Source, keys: Metadata, layers: Mapping[int, set[str]]
) -> dict[str, list[str]]:
    """The tensors that are lacking, those that are too many, and those of a wrong shape."""
    in_order = [layers.get(number, set()) for number in range(count(keys, "block_count"))]
    slots = dict(blueprint(family, keys, in_order))
    absent = [name for name in slots if slots[name].is_required and name not in model.tensors]
    lacking = [repr(name) for name in absent if name != _SEGMENTS and not _OPTIONAL.fullmatch(name)]
    further, misshapen = [], []
    for name, tensor in model.tensors.items():
        stem, _, end = name.rpartition(".")
        if _OPTIONAL.fullmatch(name):
            continue
        if name in slots:
            shape = slots[name].shape
            if shape and _without_ones(shape) != _without_ones(tensor.shape):
                misshapen.append(f"{name!r} is {tensor.shape} in place of {shape}")
        elif not (end in _BESIDE_A_WEIGHT and f"{stem}.weight" in slots):
            further.append(repr(name))
    return {
        "the file lacks tensors that its keys call for": lacking,
        "the file has tensors that its keys do not call for": further,
        "the file has tensors of other shapes than its keys call for": misshapen,
    }


def _of_tensors(
    families: list[Family], model: Source, keys: Metadata, layers: Mapping[int, set[str]]
) -> Iterator[str]:
    """Several families can share an architecture, so the one that fits best is taken."""
    try:
        found = [_misfits(family, model, keys, layers) for family in families]
    except DataError:  # a model that we do not convert, so nothing is known of it
        return
    for what, names in min(found, key=lambda each: sum(map(len, each.values()))).items():
        if names:
            yield f"{what}: {some_of(names, spell=str)}. {_NO_CURE}"


def _of_network(model: Source, keys: Metadata) -> list[str]:
    """The first kind of fault that is found, since the others would follow from it."""
    families, layers = families_of(text(keys, ARCHITECTURE_KEY)), _layers(model)
    if not families or is_companion(model) or not model.tensors:
        return []
    if count(keys, "nextn_predict_layers") and 0 not in layers:  # a file of the draft layer alone
        return []
    known = {weight.name for family in families for weight in family.layer_weights}
    has_layers = any(names & known for names in layers.values())
    if has_layers and (faults := list(_of_layer_count(model, keys, max(layers) + 1))):
        return faults
    has_parts_to_run = KIND in keys or hyperparameter(keys, "attention.head_count")
    if not (has_parts_to_run and 0 < count(keys, "block_count") <= _MOST_LAYERS):
        return []  # some tensors under llama.cpp's names, which make no claim to be a model
    has_experts = count(keys, "expert_count") > 0
    families = [f for f in families if ("expert_count" in f.keys) == has_experts] or families
    faults = list(_of_hyperparameters(families[0], keys))
    return faults or list(_of_tensors(families, model, keys, layers))


def _of_file_type(model: Source) -> Iterator[str]:
    number = claimed_file_type(model)
    if claimed := falsely_claimed(number, [(t.type, t.shape) for t in model.tensors.values()]):
        yield (
            f"key {FILE_TYPE_KEY!r} is {number}, which means {claimed}, but no matrix has that type"
            " and most have fewer bits. If this is the file that you meant, mend it:"
            f" {edit_command(model, ['--delete', FILE_TYPE_KEY])}"
        )


def contradictions(model: Source) -> list[str]:
    """Each as a whole sentence."""
    if model.format != Format.GGUF:
        return []
    keys = keys_of(model)
    return [*_of_vocabulary(model, keys), *_of_network(model, keys), *_of_file_type(model)]
