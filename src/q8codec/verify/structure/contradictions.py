"""Where a GGUF model disagrees with itself, which needs no source to see."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from q8codec.convert.blueprint import blueprint, families_of
from q8codec.convert.family import Family
from q8codec.errors import DataError
from q8codec.files.gguf.schema import EMBEDDING, FILE_TYPE_KEY
from q8codec.files.source import Source
from q8codec.llama_cpp.keys import KEYS
from q8codec.llama_cpp.loaded import Loaded
from q8codec.llama_cpp.objections import is_companion
from q8codec.llama_cpp.tensors import BESIDE_A_WEIGHT, OPTIONAL, SEGMENTS
from q8codec.llama_cpp.vocabulary import KIND, SCORES, TOKEN_ID_KEY, TOKENS, TYPES
from q8codec.phrases import counted, some_of
from q8codec.recipes.stamp import falsely_claimed
from q8codec.storage.identify import Format
from q8codec.verify.keys.mending import edit_command

_MOST_LAYERS = 1000
_IN_A_LAYER = re.compile(r"blk\.(0|[1-9][0-9]{0,2})\.(.+)")


class Contradiction(NamedTuple):
    key: str | None  # the one at fault, if that is known
    what: str
    mending: tuple[str, ...] = ()  # options of `q8 edit`


def _of_key(model: Loaded, key: str, but: str, *mending: str) -> Contradiction:
    items = model.length(key)
    value = f"is {model.keys[key]!r:.20}" if key in model.keys and items is None else "is missing"
    state = value if items is None else f"has {counted(items, 'item')}"
    return Contradiction(key, f"key {key!r} {state}, but {but}", mending)


def _of_vocabulary(model: Loaded) -> Iterator[Contradiction]:
    size = model.length(TOKENS)
    if size is None:
        return
    vocabulary = f"the vocabulary has {counted(size, 'token')}"
    for key in model.keys:
        is_an_id = TOKEN_ID_KEY.fullmatch(key) and model.is_used(key)
        if is_an_id and not 0 <= model.count(key) < size:
            yield _of_key(model, key, vocabulary, "--set", f"{key}=ID")
        if key in (TYPES, SCORES) and model.length(key) != size:
            yield _of_key(model, key, vocabulary)
    # llama.cpp reads a token up to any NUL, and gives empty ones names of their own.
    texts = Counter(str(token).partition("\0")[0] for token in model.items(TOKENS) if model.kind)
    if twice := [text for text, count in texts.items() if text and count > 1]:
        what = f"two tokens have one text, on which llama.cpp aborts: {some_of(twice):.80}"
        yield Contradiction(TOKENS, what)
    shape = model.tensors[EMBEDDING].shape if EMBEDDING in model.tensors else ()
    # Some architectures pad it. For those that we know, the shapes are checked below.
    if len(shape) == 2 and shape[0] < size and not families_of(model.architecture):
        rows = counted(shape[0], "row")
        yield Contradiction(TOKENS, f"tensor {EMBEDDING!r} has {rows}, but {vocabulary}")


def _of_hyperparameters(model: Loaded) -> Iterator[Contradiction]:
    layers = model.count(".block_count")
    for name, row in KEYS.items():
        if not (name.startswith(".") and model.is_used(name)):
            continue
        is_a_number = isinstance(model[name], float | list) or model.count(name) > 0
        if model.is_needed(name) and not is_a_number:
            yield _of_key(model, model.key(name), "llama.cpp needs a number above 0")
        elif row.other_types and model.length(name) not in (None, layers):  # a list by layer
            yield _of_key(model, model.key(name), f"the model has {counted(layers, 'layer')}")
    experts, used = model.count(".expert_count"), ".expert_used_count"
    if model.count(used) > experts or (experts and not model[used]):
        yield _of_key(model, model.key(used), f"the model has {counted(experts, 'expert')}")


def _misfits(family: Family, model: Loaded, layers: Mapping[int, set[str]]) -> dict[str, list[str]]:
    """The tensors that are lacking, those that are too many, and those of a wrong shape."""
    in_order = [layers.get(number, set()) for number in range(model.count(".block_count"))]
    slots = dict(blueprint(family, model, in_order))
    absent = [name for name in slots if slots[name].is_required and name not in model.tensors]
    lacking = [repr(name) for name in absent if name != SEGMENTS and not OPTIONAL.fullmatch(name)]
    further, misshapen = [], []
    for name, tensor in model.tensors.items():
        stem, _, end = name.rpartition(".")
        if OPTIONAL.fullmatch(name):
            continue
        if name in slots:
            shape = slots[name].shape
            if shape and [n for n in shape if n != 1] != [n for n in tensor.shape if n != 1]:
                misshapen.append(f"{name!r} is {tensor.shape} in place of {shape}")
        elif not (end in BESIDE_A_WEIGHT and f"{stem}.weight" in slots):
            further.append(repr(name))
    return {
        "the file lacks tensors that its keys call for": lacking,
        "the file has tensors that its keys do not call for": further,
        "the file has tensors of other shapes than its keys call for": misshapen,
    }


def _of_tensors(
    families: list[Family], model: Loaded, layers: Mapping[int, set[str]]
) -> Iterator[Contradiction]:
    """Several families can share an architecture, so the one that fits best is taken."""
    has_experts = model.count(".expert_count") > 0
    families = [f for f in families if ("expert_count" in f.keys) == has_experts] or families
    try:
        found = [_misfits(family, model, layers) for family in families]
    except DataError:  # a model that we do not convert, so nothing is known of it
        return
    for what, names in min(found, key=lambda each: sum(map(len, each.values()))).items():
        if names:
            yield Contradiction(None, f"{what}: {some_of(names, spell=str)}")


def _of_network(model: Loaded) -> list[Contradiction]:
    """The first kind of fault that is found, since the others would follow from it."""
    families, layers = families_of(model.architecture), defaultdict(set)
    for match in filter(None, map(_IN_A_LAYER.fullmatch, model.tensors)):
        layers[int(match[1])].add(match[2])
    is_draft_alone = model.count(".nextn_predict_layers") and 0 not in layers
    if not families or is_companion(model.keys) or not model.tensors or is_draft_alone:
        return []
    known = {weight.name for family in families for weight in family.layer_weights}
    key, held = model.key(".block_count"), max(layers, default=0) + 1
    if any(names & known for names in layers.values()) and model.keys.get(key) != held:
        but = f"the tensors are those of {counted(held, 'layer')}"
        return [_of_key(model, key, but, "--set", f"{key}={held}")]
    has_parts_to_run = KIND in model.keys or model[".attention.head_count"]
    if not (has_parts_to_run and 0 < model.count(key) <= _MOST_LAYERS):
        return []  # some tensors under llama.cpp's names, which make no claim to be a model
    return list(_of_hyperparameters(model)) or list(_of_tensors(families, model, layers))


def _of_file_type(model: Loaded) -> Iterator[Contradiction]:
    tensors = [(tensor.type, tensor.shape) for tensor in model.tensors.values()]
    if claimed := falsely_claimed(model.keys.get(FILE_TYPE_KEY), tensors):
        but = f"that means {claimed}, and no matrix has that type: most have fewer bits"
        yield _of_key(model, FILE_TYPE_KEY, but, "--delete", FILE_TYPE_KEY)


def find_contradictions(model: Loaded) -> list[Contradiction]:
    return [*_of_vocabulary(model), *_of_network(model), *_of_file_type(model)]


def contradictions(model: Source) -> list[str]:
    """Each as a whole sentence, with what to do."""
    if model.format != Format.GGUF:
        return []
    return [
        f"{what}. If only the key is wrong, mend it: {edit_command(model.place, mending)}"
        if mending
        else f"{what}. Make the file again, or give --source to find a wrong key"
        for _, what, mending in find_contradictions(Loaded.of(model))
    ]
