"""Which tensor of one model stands for which of another. Verify and diff both pair them here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import NamedTuple

from q8codec.codec.arrays import Shape
from q8codec.files.gguf.metadata import Stored, entries_of
from q8codec.files.source import Source
from q8codec.files.tensor import StoredTensor
from q8codec.recipes.stamp import ORIGINAL_SHAPE_PREFIX, SAFETENSORS_PREFIX
from q8codec.storage.identify import Format
from q8codec.verify.metadata import KeyChange, as_entries, is_stamp, key_changes


@dataclass
class Side:
    """One model, under the names that the other uses."""

    tensors: Mapping[str, StoredTensor]
    entries: dict[str, Stored]
    shapes: dict[str, Shape] = field(default_factory=dict)  # before ComfyUI's converter reshaped
    is_converted: bool = False  # a Hugging Face model, seen as the GGUF that it converts to
    tolerances: Mapping[str, float] = field(default_factory=dict)  # relative, of computed tensors
    undecided: set[str] = field(default_factory=set)  # keys of the GGUF that it has no say in
    notes: list[str] = field(default_factory=list)


class Pairing(NamedTuple):
    old: Side
    new: Side

    @property
    def shared(self) -> list[str]:
        return [name for name in self.new.tensors if name in self.old.tensors]

    @property
    def removed(self) -> list[str]:
        return [name for name in self.old.tensors if name not in self.new.tensors]

    @property
    def added(self) -> list[str]:
        return [name for name in self.new.tensors if name not in self.old.tensors]

    @property
    def notes(self) -> list[str]:
        """What is left out of the comparison."""
        undecided = sorted(self.old.undecided | self.new.undecided)
        keys = ", ".join(key for key in undecided if not is_stamp(key))
        left_out = [f"these keys were not compared with the source: {keys}"] if keys else []
        return self.old.notes + self.new.notes + left_out

    def key_changes(self) -> list[KeyChange]:
        undecided = self.old.undecided | self.new.undecided
        changes = key_changes(self.old.entries, self.new.entries)
        return [change for change in changes if change.key not in undecided]

    def shapes_agree(self, name: str) -> bool:
        """Whether the values correspond in order. ggml drops dimensions of 1 from the front."""
        old, new = self.old.tensors[name], self.new.tensors[name]
        if old.shape == new.shape:
            return True
        shapes = [side.shapes.get(name, side.tensors[name].shape) for side in self]
        first, second = (list(dropwhile(lambda size: size == 1, shape)) for shape in shapes)
        return first == second and old.size == new.size


def _converted_side(model: Source, gguf: Source) -> Side | None:
    from q8codec.convert.pairing import as_converted, is_conversion  # only this case needs them

    if not is_conversion(gguf, model):
        return None
    converted = as_converted(gguf, model)
    return Side(
        converted.tensors,
        as_entries(converted.metadata),
        is_converted=True,
        tolerances=converted.tolerances,
        undecided=converted.undecided,
        notes=converted.notes,
    )


def _side(model: Source, other: Source) -> Side:
    entries = entries_of(model.metadata)
    if model.format == Format.SAFETENSORS and other.format == Format.GGUF:
        if side := _converted_side(model, other):
            return side
        entries = {SAFETENSORS_PREFIX + key: value for key, value in entries.items()}
    side = Side(model.tensors, as_entries(entries), notes=list(model.notes))
    for key, entry in side.entries.items():
        if key.startswith(ORIGINAL_SHAPE_PREFIX) and entry.item_type is not None:
            side.shapes[key.removeprefix(ORIGINAL_SHAPE_PREFIX)] = tuple(entry.decode())
    return side


def pair_models(old: Source, new: Source) -> Pairing:
    pairing = Pairing(_side(old, new), _side(new, old))
    # An npy file has no name for its array but the file's own.
    if len(old.tensors) == len(new.tensors) == 1:
        for model, side, other in [(old, *pairing), (new, *pairing[::-1])]:
            if model.format == Format.NPY:
                side.tensors = dict(zip(other.tensors, side.tensors.values(), strict=True))
    return pairing
