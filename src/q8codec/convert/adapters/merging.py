"""A base with an adapter's changes: the checkpoint that PEFT would save, but only as it is read."""

from collections.abc import Mapping, Set
from dataclasses import replace

from q8codec.convert.adapters.base import (
    no_such_weight,
    open_base,
    require_same_network,
    wrong_shape,
)
from q8codec.convert.adapters.changes import HEAD, TensorChange, is_tied
from q8codec.convert.adapters.experts import match_experts
from q8codec.convert.adapters.folder import AdaptedFolder
from q8codec.convert.adapters.settings import Settings
from q8codec.convert.description import Description
from q8codec.convert.tensors import by_table_name, idle_weights, tables
from q8codec.errors import DataError
from q8codec.files.opening import closing_on_error
from q8codec.files.source import Source, Tensors
from q8codec.files.tensor import StoredTensor
from q8codec.storage.locating import Location
from q8codec.transforms import derived, low_rank
from q8codec.transforms.low_rank import Factors, have_same_values
from q8codec.transforms.weights import open_weights

_UNTIED = (
    "the base ties its output layer to its embedding, and the adapter trained them apart, so the"
    " merged model has both"
)


def _resized(matrix: StoredTensor, change: TensorChange, tokens: int) -> StoredTensor:
    """Rows can be dropped, but new ones started at random, so the adapter must hold them."""
    height = matrix.shape[0]
    new_ids = [id for id in change.token_rows[0] if id >= height] if change.token_rows else []
    if tokens > height + len(new_ids):
        raise DataError(
            f"the adapter was trained with {tokens:,} tokens, and {matrix.place} has {height:,};"
            " save it again with save_embedding_layers=True, so that it holds the new rows"
        )
    return derived.row_range(matrix, 0, min(height, tokens))


def _changed(
    base: StoredTensor, change: TensorChange, factors: Factors, tokens: int | None
) -> StoredTensor:
    """`tokens` is given for a matrix that has a row for each token, and is their number."""
    if not base.type.form:
        raise DataError(f"the base's {base.place} is {base.type}, not floating-point")
    tensor = change.copy or change.original or base
    if tokens and len(base.shape) == 2 and tensor.shape[1:] == base.shape[1:]:
        tensor = _resized(tensor, change, tokens)
    elif tensor.shape != base.shape:
        raise wrong_shape(change, tensor.shape, base.shape)
    if change.token_rows:
        ids, rows = change.token_rows
        if max(ids) >= (tokens or tensor.shape[0]) or rows.shape[1:] != tensor.shape[1:]:
            raise wrong_shape(change, (max(ids) + 1, *rows.shape[1:]), tensor.shape)
        tensor = low_rank.with_rows(tensor, ids, rows)
    if change.update:
        if change.update.shape != tensor.shape:
            raise wrong_shape(change, change.update.shape, tensor.shape)
        tensor = factors.added(tensor, change.update)
    if change.norms:
        by_columns = change.outputs_are_columns
        scaled = low_rank.with_column_norms if by_columns else low_rank.with_row_norms
        tensor = scaled(tensor, change.norms)
    if change.added_bias:
        bias, scale = change.added_bias
        if bias.shape != tensor.shape:
            raise wrong_shape(change, bias.shape, tensor.shape)
        tensor = low_rank.plus_vector(tensor, bias, scale)
    return derived.named(tensor, base.name)


def _untie(
    embedding: str,
    weights: dict[str, StoredTensor],
    changes: dict[str, TensorChange],
    settings: Settings,
) -> str | None:
    """Give each use of a tied matrix what it saw in training. Returns the name that this adds.

    Both saw a resized matrix and trainable tokens. Factors and copies belong to one use alone.
    """
    inputs, outputs = changes.get(embedding, TensorChange()), changes.get(HEAD, TensorChange())
    if settings.flag("ensure_weight_tying") and outputs == TensorChange():
        outputs = inputs
    changes[embedding] = replace(inputs, original=inputs.original or outputs.original)
    changes[HEAD] = replace(
        outputs,
        original=outputs.original or inputs.original,
        token_rows=outputs.token_rows or (None if outputs.copy else inputs.token_rows),
    )
    for name, other in [(HEAD, embedding), (embedding, HEAD)]:
        if name not in weights and other in weights:
            weights[name] = derived.named(weights[other], name)
            return name
    return None


def _require_saved_modules(
    described: Description,
    settings: Settings,
    changes: Mapping[str, TensorChange],
    weights: Set[str],
) -> None:
    for rows, config in tables(described.family, described.config):
        used = [
            row for row in rows if row.when(config) and (row.required(config) or row.source == HEAD)
        ]
        for name in (row.source for row in used if row.source in weights):
            if (
                settings.saves(name.rpartition(".")[0])
                and changes.get(name, TensorChange()) == TensorChange()
            ):
                settings.refuse("modules_to_save", f"the adapter has no tensor for {name!r}")


def _merged(folder: AdaptedFolder, place: str) -> Source:
    """The tensors keep the base's names, and are F32 wherever they are computed."""
    family, config = folder.described.family, folder.described.config
    require_same_network(folder)
    found, base = folder.changes, open_base(folder)
    weights, changes = by_table_name(family, base), dict(found.by_name)
    embedding = family.weights[0].source
    twin = _untie(embedding, weights, changes, folder.settings) if is_tied(family, config) else None
    match_experts(weights, changes)
    _require_saved_modules(folder.described, folder.settings, changes, weights.keys())

    by_token = [row.source for row in family.weights if row.shape[0] == "vocab_size"]
    changes = {name: TensorChange() for name in by_token if name in weights} | changes
    idle = idle_weights(family, config)
    for name, change in changes.items():
        if name in weights:
            tokens = config.count("vocab_size") if name in by_token else None
            weights[name] = _changed(weights[name], change, found.factors, tokens)
        elif change != TensorChange() and name not in idle:
            raise no_such_weight(name, change, family)

    notes = [f"merged the adapter into its base, {base.place}", *found.notes]
    if twin:
        is_alike = changes[embedding] == changes[HEAD]  # which spares reading them
        if is_alike or have_same_values(weights[embedding], weights[HEAD]):
            del weights[twin]
        else:
            notes.append(_UNTIED)
    return base.changed(
        folder=folder,
        place=place,
        tensors=Tensors({tensor.name: tensor for tensor in weights.values()}),
        files=[*base.files, *folder.adapter.files],
        notes=notes,
    )


def open_merged(location: Location) -> Source:
    """As `open_weights`, but an adapter, once `with_base` has found its base, is merged."""
    if not isinstance(location.folder, AdaptedFolder):
        return open_weights(location)
    with closing_on_error(location):
        return _merged(location.folder, location.place)
