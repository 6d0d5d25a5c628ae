"""An adapter as the small GGUF that llama.cpp's --lora applies while it runs the base.

That format has a pair of factors for each matrix, one alpha for them all, and nothing else.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.convert.adapters.base import (
    no_such_weight,
    open_base,
    require_same_network,
    wrong_shape,
)
from q8codec.convert.adapters.changes import HEAD, Changes, TensorChange, is_tied
from q8codec.convert.adapters.folder import AdaptedFolder, no_adapter
from q8codec.convert.config import Config
from q8codec.convert.description import Description, read_description
from q8codec.convert.embedders_rerankers.modules import with_dense_layers
from q8codec.convert.family import Family, Weight
from q8codec.convert.metadata import hyperparameters
from q8codec.convert.steps import transpose
from q8codec.convert.tensors import EXPERT, by_table_name, idle_weights, sources_of, tables
from q8codec.errors import DataError
from q8codec.files.gguf.schema import ARCHITECTURE_KEY, EMBEDDING
from q8codec.files.gguf.writer import stored_entries
from q8codec.files.opening import closing_on_error
from q8codec.files.source import Source, Tensors
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import F32
from q8codec.phrases import some_of
from q8codec.recipes.recipe import Recipe
from q8codec.storage.locating import Location
from q8codec.transforms import derived
from q8codec.transforms.low_rank import Factors, Update, finite_rows, have_same_values
from q8codec.writing.destination import Destination

_TYPES = ("Q8_0", "F16", "BF16", "F32")
# llama.cpp would load factors for any other tensor, and then not use them.
_APPLIED_TO = re.compile(r"(token_embd|output|blk\.\d+\.\w+)\.weight")
# What a trainer changes on purpose. Merely saving a tokenizer again can change its other keys.
_DECIDES_TEXT = re.compile(r"tokenizer\.(chat_template.*|ggml\.(tokens|(bos|eos|eot)_token_id))")


def _refuse(what: str) -> NoReturn:
    raise DataError(
        f"llama.cpp's adapter files cannot hold {what}; without --as-adapter (in Python,"
        " as_adapter=), the adapter is merged into its base"
    )


def _require_bases_keys(folder: AdaptedFolder, described: Description) -> None:
    """llama.cpp takes the tokenizer and the settings from the base's file."""

    def deciding(model: Description) -> Mapping[str, Any]:
        keys = model.tokenizer.metadata
        keys = {key: keys[key] for key in filter(_DECIDES_TEXT.fullmatch, keys)}
        return stored_entries(keys | hyperparameters(model.family, model.config), False)

    base = read_description(folder.base.folder, folder.base.place)
    if (size := described.config.count("vocab_size")) != base.config.count("vocab_size"):
        _refuse(f"a vocabulary that was resized, as this one was to {size:,} tokens")
    own, bases = deciding(described), deciding(base)
    if keys := sorted(key for key in {*own, *bases} if own.get(key) != bases.get(key)):
        _refuse(f"keys of their own, and this adapter changes {some_of(keys, 3, str)}")


def _require_bases_dense_layers(folder: AdaptedFolder, described: Description) -> None:
    """Sentence Transformers trains them along with an adapter, and saves them beside it."""
    own, bases = (
        with_dense_layers(Source(each, each.place()), described.head.modules, each).tensors
        for each in (folder, folder.base.folder)
    )
    if own.keys() != bases.keys() or not all(have_same_values(own[n], bases[n]) for n in own):
        _refuse("the dense layers that were trained with this one")


def _require_only_updates(folder: AdaptedFolder, family: Family, changes: Changes) -> None:
    for name, change in changes.by_name.items():
        for what, present in [
            ("DoRA's magnitudes", change.norms),
            ("a bias", change.added_bias),
            ("trainable tokens", change.token_rows),
            ("a module that was trained whole", change.copy),
        ]:
            if present:
                _refuse(f"{what}, as this one has for {name!r}")
    # PEFT saves an embedding that it adapts, changed or not. Only this reads the base's weights.
    if originals := {name: c.original for name, c in changes.by_name.items() if c.original}:
        base = by_table_name(family, open_base(folder))
        if embedding := base.get(family.weights[0].source):
            base.setdefault(HEAD, embedding)
        for name, original in originals.items():
            if not (name in base and have_same_values(original, base[name])):
                _refuse(f"a tensor that replaces the base's, as {original.place} does")


def _stacked(updates: Sequence[Update | None], shape: tuple[int, ...]) -> Update:
    """An expert with a lower rank, or with no factors, is filled up with zeros."""
    present = list(filter(None, updates))
    rank = max(update.rank for update in present)
    scale = max(update.scale for update in present) or 1

    def padded(factor: StoredTensor | None, shape: tuple[int, int], times: float) -> StoredTensor:
        def fill(rows: Array, first: int) -> None:
            whole = np.zeros(shape, np.float32)
            if factor:
                whole[: factor.shape[0], : factor.shape[1]] = finite_rows(factor) * times
            rows.view(np.float32)[...] = whole[first : first + len(rows)]

        return derived.by_rows(factor or present[0].left, shape, F32, fill)

    tall, wide = (shape[0], rank), (rank, shape[1])
    lefts = [padded(u and u.left, tall, u.scale / scale if u else 0) for u in updates]
    rights = [padded(u and u.right, wide, 1) for u in updates]
    count = len(updates)
    return Update(
        derived.joined(lefts, (count, *tall)), derived.joined(rights, (count, *wide)), scale
    )


def _update_of(row: Weight, config: Config, changes: Changes) -> Update | None:
    """For one of llama.cpp's tensors. The step that reorders the tensor reorders one factor."""
    found = [changes.by_name.get(name, TensorChange()) for name in sources_of(row, config)]
    updates = [change.update for change in found]
    if not (update := next(filter(None, updates), None)):
        return None
    shape = tuple(map(config.size, row.shape))
    for change in found:
        if change.update and change.update.shape != shape:
            raise wrong_shape(change, change.update.shape, shape)
    if not _APPLIED_TO.fullmatch(row.name):
        _refuse(f"a change to {row.name}, which llama.cpp would load and not apply")
    if EXPERT in row.source:
        update = _stacked(updates, shape)
    if not row.step:
        return update
    if row.step is transpose:
        return changes.factors.transposed(update)
    if row.reorders_columns:
        return update._replace(right=row.step(update.right, config))
    return update._replace(left=row.step(update.left, config))


def _updates(described: Description, changes: Changes) -> Iterator[tuple[str, Update]]:
    family, config = described.family, described.config
    idle = idle_weights(family, config)  # llama.cpp refuses factors for a tensor that it lacks
    unused = {n: change for n, change in changes.by_name.items() if change.update and n not in idle}
    if is_tied(family, config):
        for name in sorted({HEAD, family.weights[0].source} & unused.keys()):
            _refuse(f"a change to a tied embedding or output layer, such as {unused[name].place}")
    for rows, settings in tables(family, config):
        scaled = [row.name.replace(".scale", ".weight") for row in rows if "exps.scale" in row.name]
        for row in rows:
            is_used = row.when(settings) and row.source not in idle
            if is_used and (update := _update_of(row, settings, changes)):
                if row.name in scaled:
                    _refuse(f"a change to {row.name}, which newer llama.cpp would not scale")
                yield row.name, update
                for name in sources_of(row, settings):
                    unused.pop(name, None)
    for name, change in unused.items():
        raise no_such_weight(name, change, family)


def _pair(name: str, update: Update, alpha: float, factors: Factors) -> dict[str, StoredTensor]:
    """llama.cpp scales by alpha / rank, or by 1 if alpha is 0. Any other scale goes into B."""
    # Of the embedding it looks a token's row up in A, and then multiplies by B.
    a = update.left if name == EMBEDDING else update.right
    b = factors.transposed(update).left if name == EMBEDDING else update.left
    if (rest := update.scale / (alpha / update.rank or 1)) != 1:
        b = derived.computed(b, lambda values: values * np.float32(rest))
    return {f"{name}.lora_a": a, f"{name}.lora_b": b}


def require_plain_file(recipe: Recipe, destination: Destination) -> None:
    if destination.split_bytes:
        raise DataError("llama.cpp loads an adapter only from one file, so give no split size")
    if recipe.imatrix or recipe.overrides or recipe.mix.name not in _TYPES:
        raise DataError(
            f"an adapter's file is all of one type, {', '.join(_TYPES)}, and takes no mix, no"
            " importance matrix and no types for single tensors"
        )


def open_separate(location: Location) -> Source:
    """`location` is from `with_base`."""
    folder = location.folder
    with closing_on_error(location):
        if not isinstance(folder, AdaptedFolder):
            raise no_adapter("--as-adapter (in Python, as_adapter=)", location)
        described, changes = folder.described, folder.changes
        require_same_network(folder)
        _require_bases_keys(folder, described)
        _require_bases_dense_layers(folder, described)
        alpha, tensors = folder.settings.number("lora_alpha", least=0), Tensors()
        for name, update in _updates(described, changes):
            tensors |= _pair(name, update, alpha, changes.factors)
        _require_only_updates(folder, described.family, changes)
        if not tensors:
            raise DataError(f"{location.place} changes no weight of its base")
    keys = {
        ARCHITECTURE_KEY: described.family.architecture,
        "general.type": "adapter",
        "general.name": folder.title,
        **described.card.keys,
        "adapter.type": "lora",
        "adapter.lora.alpha": np.float32(alpha),
    }
    note = f"this adapter is for a GGUF of its base, {folder.base.place}, with llama.cpp's --lora"
    return folder.adapter.changed(
        place=location.place,
        metadata=keys,
        tensors=tensors,
        notes=[note, *changes.notes, *described.card.notes],
        is_converted=True,
    )
