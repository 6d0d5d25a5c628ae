"""Gives the tensors of a plan their weights from an importance matrix, as `--imatrix` asks."""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.importance import Importance, importance_for, require_importance
from q8codec.errors import DataError, naming
from q8codec.files.gguf.schema import IMATRIX_PREFIX, bytes_of
from q8codec.files.imatrix import ImportanceMatrix, open_imatrix
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.types import Q8_0
from q8codec.formats.encoder import MakeWeights
from q8codec.models.plan import PlannedTensor
from q8codec.storage.stores import InputFile, PathLike

EMBEDDING, _OUTPUT, _FINAL_NORM = "token_embd.weight", "output.weight", "output_norm"
# A layer's norms, the last first, each with a weight whose input is that norm's output.
_NORM_READERS = [
    ("ffn_norm", "ffn_up"),
    ("ffn_norm", "ffn_gate_inp"),
    ("attn_norm", "attn_q"),
    ("attn_norm", "attn_qkv"),
]
_LAYER = re.compile(r"blk\.(\d{1,9})\.")
_STAMP_BYTES = 127  # where llama-quantize cuts the strings of its stamp
_CACHED_ROWS = 32  # of weights; the threads work on neighbouring pieces


class Weighing(NamedTuple):
    """What an importance matrix adds to a plan, besides the weights."""

    stamp: dict[str, Any]
    files: list[InputFile]
    notes: list[str]

    def stamped(self, metadata: dict[str, Any]) -> dict[str, Any]:
        """With the stamp last, in place of any earlier matrix's."""
        if not self.stamp:
            return metadata
        return {k: v for k, v in metadata.items() if not k.startswith(IMATRIX_PREFIX)} | self.stamp


def _file_name(path: str) -> str:
    """Without its folders, whichever system wrote it."""
    return bytes_of(PureWindowsPath(path).name)[:_STAMP_BYTES].decode(errors="ignore")


def _stamp(matrix: ImportanceMatrix) -> dict[str, Any]:
    stamp = {
        "file": _file_name(matrix.files[0].path.name),
        "dataset": _file_name(matrix.dataset),
        "entries_count": np.uint32(len(matrix.sums)),
        "chunks_count": np.uint32(matrix.chunks if 0 < matrix.chunks < 2**32 else 0),
    }
    return {IMATRIX_PREFIX + key: value for key, value in stamp.items() if value}


def _foreign(reason: str) -> DataError:
    return DataError(f"this importance matrix is for another model: {reason}")


def _layer_of(name: str) -> int:
    return int(layer[1]) if (layer := _LAYER.match(name)) else -1


def _is_packed(tensor: PlannedTensor) -> bool:
    return tensor.type == Q8_0 and tensor.source.type != Q8_0


def _matched_sums(
    matrix: ImportanceMatrix, tensors: Mapping[str, PlannedTensor], output: str
) -> dict[str, StoredTensor]:
    """The sums of each tensor that has some. Refuses entries that do not fit the model."""
    matched = {}
    for entry, sums in matrix.sums.items():
        # Only products are measured, so either name stands for the output layer, tied or not.
        name = output if entry in (EMBEDDING, _OUTPUT) else entry
        if name not in tensors:
            # Views and adapters get entries too, with more after the name of their weight.
            if name.endswith(".weight"):
                raise _foreign(f"it has an entry for {entry!r}, and the model has no such tensor")
            continue
        shape = tensors[name].shape
        needed = math.prod(shape[:-2] + shape[-1:])
        has_experts = math.prod(sums.shape[:-1]) > 1
        if sums.size != needed or (has_experts and sums.shape[-1:] != shape[-1:]):
            if entry == EMBEDDING:  # llama-quantize excuses this one entry too
                continue
            raise _foreign(
                f"its entry for {entry!r} has the shape {sums.shape}, and a tensor of shape {shape}"
                f" needs {shape[:-2] + shape[-1:]}"
            )
        matched[name] = sums
    if not matched:
        raise _foreign("none of its entries is named after a tensor of the model")
    return matched


def _require_same_depth(
    sums: Mapping[str, StoredTensor], tensors: Mapping[str, PlannedTensor]
) -> None:
    """A shallower model of the same width has entries that all fit, for the first layers only."""
    last = max(map(_layer_of, sums))
    # Layers that predict further tokens do not run during calibration.
    idle = {_layer_of(name) for name in tensors if ".nextn." in name}
    layers = {name: _layer_of(name) for name, tensor in tensors.items() if _is_packed(tensor)}
    deepest = max(set(layers.values()) - idle, default=-1)
    covered = [name in sums for name, layer in layers.items() if 0 <= layer <= last]
    if deepest > last and covered and all(covered):
        raise _foreign(f"it ends with layer {last}, and the model with layer {deepest}")


def _values(tensor: StoredTensor, piece: Piece) -> Array:
    return tensor.items(tensor.read(piece))


def _says_something(name: str, entry: StoredTensor) -> bool:
    """False for an entry of zeros, which is as good as none. Refuses sums that cannot be real."""
    largest = 0.0
    with naming(f"the entry for {name!r}"):
        for piece in entry.pieces():
            values = _values(entry, piece)
            require_importance(values, piece.first)
            largest = max(largest, values.max())
    return largest > 0


def _norm_squares(tensors: Mapping[str, PlannedTensor], norm: str, width: int) -> Array | None:
    """The squares of a norm's weight and of its bias, as two rows."""
    squares = np.zeros((2, width))
    for row, part in zip(squares, ("weight", "bias"), strict=True):
        if (tensor := tensors.get(f"{norm}.{part}")) and tensor.shape == (width,):
            row[:] = tensor.source.decode().astype(np.float64) ** 2
    # A norm that is not finite is refused when it is copied, with its name and the index.
    return squares if squares[0].any() and np.isfinite(squares).all() else None


def _last_hidden_squares(
    sums: Mapping[str, StoredTensor], tensors: Mapping[str, PlannedTensor], width: int
) -> Array:
    """The mean squares of the normalised hidden state, as near the output as they were measured."""
    layer = f"blk.{max(map(_layer_of, sums))}."
    for norm, reader in _NORM_READERS:
        squares = _norm_squares(tensors, layer + norm, width)
        entry = sums.get(f"{layer}{reader}.weight")
        if squares is not None and entry and entry.size == width:
            gain = squares[0] + squares[1]
            hidden = np.divide(entry.decode().reshape(-1), gain, np.zeros(width), where=gain > 0)
            if total := math.fsum(hidden):
                return np.where(gain > 0, hidden * (width / total), 1)
    return np.ones(width)


def _output_importance(
    sums: Mapping[str, StoredTensor], tensors: Mapping[str, PlannedTensor], width: int
) -> Array | None:
    """An estimate of the output layer's sums, which llama-imatrix does not record by default.

    The layer's input is the normalised hidden state times the final norm's weight, plus its bias.
    """
    squares = _norm_squares(tensors, _FINAL_NORM, width)
    if squares is None:
        return None
    return np.asarray(squares[0] * _last_hidden_squares(sums, tensors, width) + squares[1])


def _weigh(matrix: ImportanceMatrix, tensors: Mapping[str, PlannedTensor]) -> list[str]:
    """Returns the notes for the summary."""
    output = _OUTPUT if _OUTPUT in tensors else EMBEDDING
    with naming(matrix.files[0].path):
        sums = _matched_sums(matrix, tensors, output)
        _require_same_depth(sums, tensors)
        sums = {name: entry for name, entry in sums.items() if _says_something(name, entry)}
        if not any(_is_packed(tensors[name]) for name in sums):
            raise DataError("it has only zeros, or nothing, for the tensors that would be packed")

    # A large model's matrix is a gigabyte, so each row is read when its tensor's turn comes.
    @functools.lru_cache(_CACHED_ROWS)
    def weights_of(name: str, make_weights: MakeWeights, number: int) -> Array:
        width = tensors[name].shape[-1]
        return make_weights(_values(sums[name], Piece(number * width, width)))

    notes, unweighted = [], []
    for name, tensor in tensors.items():
        if not _is_packed(tensor):
            continue
        width = tensor.shape[-1]
        if name in sums:
            matrices = sums[name].size // width
            tensor.importance = Importance(matrices, functools.partial(weights_of, name))
        elif name == output and (estimate := _output_importance(sums, tensors, width)) is not None:
            tensor.importance = importance_for(tensor.shape, estimate, tensor.type.block_values)
            notes.append(f"not in the importance matrix, so weighted from the final norm: {name}")
        else:
            unweighted.append(name)
    if unweighted:
        names = ", ".join(unweighted)
        notes.append(f"not in the importance matrix, so refined without weights: {names}")
    return notes


@contextmanager
def open_weighing(imatrix: PathLike | None, tensors: Sequence[PlannedTensor]) -> Iterator[Weighing]:
    """Set the tensors' `importance`. The plan must be carried out while the matrix is open."""
    if imatrix is None:
        yield Weighing({}, [], [])
        return
    with open_imatrix(imatrix) as matrix:
        notes = _weigh(matrix, {tensor.name: tensor for tensor in tensors})
        yield Weighing(_stamp(matrix), matrix.files, notes)
