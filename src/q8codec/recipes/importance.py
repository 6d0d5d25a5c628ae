"""Gives the tensors of a plan their weights from an importance matrix, as `--imatrix` asks."""

import functools
import math
from collections.abc import Iterable, Mapping, Set
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.importance import Importance, idle_columns, importance_for, require_importance
from q8codec.codec.packer import Packer, packer_for
from q8codec.errors import DataError, naming
from q8codec.files.gguf.metadata import entries_of
from q8codec.files.gguf.schema import (
    BALANCE_KEY,
    EMBEDDING,
    IMATRIX_PREFIX,
    JOINED_EXPERTS,
    JOINED_TENSORS,
    OUTPUT,
    bytes_of,
)
from q8codec.files.imatrix import Entry, ImportanceMatrix
from q8codec.files.source import Source
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import Q8_0
from q8codec.files.values import values_of
from q8codec.formats.encoder import MakeWeights
from q8codec.formats.registry import encoders_of
from q8codec.llama_cpp.exemptions import layer_of, output_layer
from q8codec.phrases import some_of
from q8codec.transforms.balancing import Balance

_FINAL_NORM = "output_norm"
# A layer's norms, the last first, each with a weight whose input is that norm's output.
_NORM_READERS = [
    ("ffn_norm", "ffn_up"),
    ("ffn_norm", "ffn_gate_inp"),
    ("attn_norm", "attn_q"),
    ("attn_norm", "attn_qkv"),
]
_STAMP_BYTES = 127  # where llama-quantize cuts the strings of its stamp
_Tensors = Mapping[str, StoredTensor]
_CACHED_ROWS = 32  # of weights; the threads work on neighbouring pieces


def _file_name(path: str) -> str:
    """Without its folders, whichever system wrote it."""
    return bytes_of(PureWindowsPath(path).name)[:_STAMP_BYTES].decode(errors="ignore")


def _keys_of(matrix: ImportanceMatrix) -> dict[str, Any]:
    keys = {
        "file": _file_name(matrix.file.path.name),
        "dataset": _file_name(matrix.dataset),
        "entries_count": np.uint32(len(matrix.entries)),
        "chunks_count": np.uint32(matrix.chunks if 0 < matrix.chunks < 2**32 else 0),
    }
    return {IMATRIX_PREFIX + key: value for key, value in keys.items() if value}


def _foreign(reason: str) -> DataError:
    return DataError(f"this importance matrix is for another model: {reason}")


def _fits(entry: Entry, tensor: StoredTensor) -> bool:
    sums, shape = entry.sums, tensor.shape
    has_rows = sums.shape[-1:] == shape[-1:] or math.prod(sums.shape[:-1]) == 1  # .dat's are flat
    return sums.size == math.prod(shape[:-2] + shape[-1:]) and has_rows


def _draft_layers(names: Iterable[str]) -> set[int]:
    """Those that predict further tokens."""
    return {layer_of(name) for name in names if ".nextn." in name}


def _in_models_layout(entries: Mapping[str, Entry], tensors: _Tensors) -> dict[str, Entry]:
    """Tensors that some files join have one input, so an entry serves them joined or apart.

    A draft layer's entries are dropped if the model comes without that layer.
    """
    lacking = _draft_layers(entries) - set(map(layer_of, tensors))
    laid_out = {name: entry for name, entry in entries.items() if layer_of(name) not in lacking}
    for name in [name for name in laid_out if name not in tensors]:
        layer = f"blk.{layer_of(name)}."
        for whole, parts in (JOINED_TENSORS | JOINED_EXPERTS).items():
            group = [layer + end for end in (whole, *parts)]
            if name in group and (present := [other for other in group if other in tensors]):
                laid_out |= dict.fromkeys(present, laid_out.pop(name))
    return laid_out


def _matched_entries(
    entries: Mapping[str, Entry], tensors: _Tensors, output: str
) -> dict[str, Entry]:
    """The entry of each tensor that has one. Refuses entries that do not fit the model."""
    matched = {}
    for measured, entry in entries.items():
        # Only products are measured, so either name stands for the output layer, tied or not.
        name = output if measured in (EMBEDDING, OUTPUT) else measured
        if name not in tensors:
            # Views and adapters get entries too, with more after the name of their weight.
            if name.endswith(".weight"):
                raise _foreign(
                    f"it has an entry for {measured!r}, and the model has no such tensor"
                )
        elif _fits(entry, tensors[name]):
            matched[name] = entry
        elif measured != EMBEDDING:  # llama-quantize excuses this one entry too
            shape = tensors[name].shape
            raise _foreign(
                f"its entry for {measured!r} has the shape {entry.sums.shape}, and a tensor of"
                f" shape {shape} needs {shape[:-2] + shape[-1:]}"
            )
    if not matched:
        raise _foreign("none of its entries is named after a tensor of the model")
    return matched


def _require_same_depth(entries: Mapping[str, Entry], tensors: _Tensors, packed: Set[str]) -> None:
    """A shallower model of the same width has entries that all fit, for the first layers only."""
    last = max(map(layer_of, entries))
    idle = _draft_layers(tensors)  # calibration need not run them
    layers = {name: layer_of(name) for name in packed}
    deepest = max(set(layers.values()) - idle, default=-1)
    covered = [name in entries for name, layer in layers.items() if 0 <= layer <= last]
    if deepest > last and covered and all(covered):
        raise _foreign(f"it ends with layer {last}, and the model with layer {deepest}")


def _says_something(name: str, entry: Entry) -> bool:
    """False for an entry of zeros, which is as good as none. Refuses sums that cannot be real."""
    largest = 0.0
    with naming(f"the entry for {name!r}"):
        for piece in entry.sums.pieces():
            values = entry.sums.items(entry.sums.read(piece))
            require_importance(values, piece.first)
            largest = max(largest, values.max())
    return largest > 0


def _norm_squares(tensors: _Tensors, norm: str, width: int) -> Array | None:
    """The squares of a norm's weight and of its bias, as two rows."""
    squares = np.zeros((2, width))
    for row, part in zip(squares, ("weight", "bias"), strict=True):
        if (tensor := tensors.get(f"{norm}.{part}")) and tensor.shape == (width,):
            row[:] = values_of(tensor).astype(np.float64) ** 2
    # A norm that is not finite is refused when it is copied, with its name and the index.
    return squares if squares[0].any() and np.isfinite(squares).all() else None


def _last_hidden_squares(entries: Mapping[str, Entry], tensors: _Tensors, width: int) -> Array:
    """The mean squares of the normalised hidden state, as near the output as they were measured."""
    layer = f"blk.{max(map(layer_of, entries))}."
    for norm, reader in _NORM_READERS:
        squares = _norm_squares(tensors, layer + norm, width)
        entry = entries.get(f"{layer}{reader}.weight")
        if squares is not None and entry and entry.sums.size == width:
            gain = squares[0] + squares[1]
            hidden = np.divide(entry.importances(0, width), gain, np.zeros(width), where=gain > 0)
            if total := math.fsum(hidden):
                return np.where(gain > 0, hidden * (width / total), 1)
    return np.ones(width)


def _output_importance(entries: Mapping[str, Entry], tensors: _Tensors, width: int) -> Array | None:
    """An estimate of the output layer's sums, which llama-imatrix does not record by default.

    The layer's input is the normalised hidden state times the final norm's weight, plus its bias.
    """
    squares = _norm_squares(tensors, _FINAL_NORM, width)
    if squares is None:
        return None
    return np.asarray(squares[0] * _last_hidden_squares(entries, tensors, width) + squares[1])


class Weighing:
    """An importance matrix that fits a model, of whose tensors `packed` are to be encoded."""

    def __init__(self, matrix: ImportanceMatrix, source: Source, packed: Set[str]) -> None:
        self._matrix, self._tensors = matrix, source.tensors
        self._entries = _in_models_layout(matrix.entries, source.tensors)
        self._output = output_layer(source.tensors)
        with naming(matrix.file.path):
            matched = _matched_entries(self._entries, source.tensors, self._output)
            _require_same_depth(matched, source.tensors, packed)
            self._telling = {name: e for name, e in matched.items() if _says_something(name, e)}
            if packed.isdisjoint(self._telling):
                raise DataError(
                    "it has only zeros, or nothing, for the tensors that would be packed"
                )
        self._estimated: list[str] = []
        self._unweighted: list[str] = []
        self._with_idle_columns: list[str] = []
        self._is_used = False
        self._balance: Balance | None = None
        # A large model's matrix is a gigabyte, so each row is read when its tensor's turn comes.
        self._weights_of = functools.lru_cache(_CACHED_ROWS)(_weights_of)

    @property
    def entries(self) -> Mapping[str, Entry]:
        """Those that say something, by the names of the model's tensors."""
        return self._telling

    def follow(self, balance: Balance) -> None:
        """From now on, give the importances of the model as it is balanced."""
        self._balance, self._is_used = balance, True

    def weighted(self, name: str, packer: Packer) -> Packer:
        """The same type and method with the tensor's importances, if it has any to use."""
        kind, method = packer.format.name, packer.encoder.method
        # A balanced mix cannot have llama-quantize's bytes, so its output layer may gain too.
        may_estimate = self._balance is not None and name == self._output
        if may_estimate and kind == Q8_0:
            method = "refined"
        if not any(e.weights and e.method == method for e in encoders_of(kind)):
            return packer
        self._is_used = True
        importance = self._for_refining(name) if method == "refined" else self._measured(name)
        if may_estimate:
            importance = importance or self._for_refining(name)
        if importance is None:
            self._unweighted.append(name)
            return packer
        if method == "reference" and self._has_idle_columns(name, packer.format.lost_group):
            self._with_idle_columns.append(name)
        return packer_for(kind, method, weighted=True)._replace(importance=importance)

    def _has_idle_columns(self, name: str, group: int | None) -> bool:
        if name in self._estimated:
            return False
        entry, width = self._entries[name], self._tensors[name].shape[-1]
        rows = (entry.importances(row, width) for row in range(entry.sums.size // width))
        return any(idle_columns(row, group).any() for row in rows)

    def _from(self, entry: Entry, name: str) -> Importance:
        width = self._tensors[name].shape[-1]
        weights_of = functools.partial(self._weights_of, entry, width, self._balance, name)
        return Importance(entry.sums.size // width, weights_of)

    def _measured(self, name: str) -> Importance | None:
        """As llama-quantize finds them: under the tensor's own name."""
        entry = self._entries.get(name)
        return self._from(entry, name) if entry and _fits(entry, self._tensors[name]) else None

    def _for_refining(self, name: str) -> Importance | None:
        if name in self._telling:
            return self._from(self._telling[name], name)
        shape = self._tensors[name].shape
        if name != self._output:
            return None
        if (estimate := _output_importance(self._telling, self._tensors, shape[-1])) is None:
            return None
        self._estimated.append(name)
        return importance_for(shape, estimate, block_values=1)

    def recorded_in(self, source: Source) -> Source:
        """With our notes, and with llama-quantize's four keys last, unless they were set."""
        absent = "not in the importance matrix, so"
        notes = [f"{absent} weighted from the final norm: {name}" for name in self._estimated]
        if self._unweighted:
            notes.append(f"{absent} packed without weights: {some_of(self._unweighted, 8, str)}")
        if self._with_idle_columns:
            notes.append(
                "whole groups of columns have no importance, and their weights are kept where"
                f" llama-quantize may lose them: {some_of(self._with_idle_columns, 8, str)}"
            )
        if not self._is_used:
            notes.append(
                "the importances changed nothing: give --method refined for Q8_0 to use them"
            )
        if BALANCE_KEY in source.metadata and not self._balance:
            notes.append(
                "the source is balanced, so the importance matrix must have been measured on it:"
                " one of the plain model does not fit"
            )
        entries = entries_of(source.metadata)
        keys = {key: value for key, value in _keys_of(self._matrix).items() if key not in entries}
        return source.changed(metadata=entries | keys, notes=notes)


def _weights_of(
    entry: Entry,
    width: int,
    balance: Balance | None,
    name: str,
    make_weights: MakeWeights,
    row: int,
) -> Array:
    importances = entry.importances(row, width)
    require_importance(importances, row * width)
    return make_weights(balance.importances(name, row, importances) if balance else importances)
