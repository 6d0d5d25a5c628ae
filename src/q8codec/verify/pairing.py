"""Which tensor of one model stands for which of another. Verify and diff both pair them here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import dropwhile

from q8codec.codec.arrays import Shape
from q8codec.errors import FetchError, Q8Error
from q8codec.files.gguf.metadata import entries_of
from q8codec.files.source import Source, Tensors
from q8codec.recipes.importance import Weighing
from q8codec.recipes.stamp import ORIGINAL_SHAPE_PREFIX, SAFETENSORS_PREFIX
from q8codec.storage.identify import Format


@dataclass(frozen=True)
class Pairing:
    """A model beside what it should be, with tensors and keys under the same names."""

    expected: Source
    actual: Source
    tolerances: Mapping[str, float] = field(default_factory=dict)  # relative, of computed tensors
    tensors_only: bool = False  # the keys are not to be compared
    tokenizer_refusal: str | None = None  # why a Hugging Face model gave no tokenizer's keys
    weighing: Weighing | None = None  # the importances by which `expected` was balanced

    @property
    def shared(self) -> list[str]:
        return [name for name in self.actual.tensors if name in self.expected.tensors]

    @property
    def removed(self) -> list[str]:
        return [name for name in self.expected.tensors if name not in self.actual.tensors]

    @property
    def added(self) -> list[str]:
        return [name for name in self.actual.tensors if name not in self.expected.tensors]

    @property
    def notes(self) -> list[str]:
        """What is left out of the comparison."""
        return [*self.expected.notes, *self.actual.notes]

    def shapes_agree(self, name: str) -> bool:
        """Whether the values correspond in order. ggml drops dimensions of 1 from the front."""
        expected, actual = self.expected.tensors[name], self.actual.tensors[name]
        if expected.shape == actual.shape:
            return True
        first, second = (
            list(dropwhile(lambda size: size == 1, original_shape(model, name)))
            for model in (self.expected, self.actual)
        )
        return first == second and expected.size == actual.size


def original_shape(model: Source, name: str) -> Shape:
    """A tensor's shape before ComfyUI's converter reshaped it."""
    recorded = model.metadata.get(ORIGINAL_SHAPE_PREFIX + name)
    return tuple(recorded) if isinstance(recorded, list) else model.tensors[name].shape


def _under_names_of(other: Source, model: Source) -> Source:
    """With the names that its keys, or its only tensor, have in the other model's format."""
    if model.format == Format.SAFETENSORS and other.format == Format.GGUF:
        entries = entries_of(model.metadata)
        return model.changed(metadata={SAFETENSORS_PREFIX + key: entries[key] for key in entries})
    if model.format == Format.NPY and len(other.tensors) == 1:  # it has no name but its file's
        (name,), (tensor,) = other.tensors, model.tensors.values()
        return model.changed(tensors=Tensors({name: tensor}))
    return model


def _conversion(source: Source, model: Source, tensors_only: bool) -> Pairing | None:
    """None unless the source is a Hugging Face model, and the other a GGUF converted from one."""
    if (source.format, model.format) != (Format.SAFETENSORS, Format.GGUF):
        return None
    from q8codec.convert.pairing import as_converted, is_conversion  # only this case needs them

    if not is_conversion(model, source):
        return None
    refusal = None
    try:
        expected, tolerances = as_converted(model, source, with_tokenizer=not tensors_only)
    except FetchError:
        raise
    except Q8Error as error:  # if the tokenizer is not the cause, this raises it again
        expected, tolerances = as_converted(model, source, with_tokenizer=False)
        refusal = str(error)
    return Pairing(expected, model, tolerances, tensors_only, refusal)


def pair_models(source: Source, model: Source, tensors_only: bool = False) -> Pairing:
    """A Hugging Face source becomes the GGUF that `convert` would make of it."""
    if conversion := _conversion(source, model, tensors_only):
        return conversion
    expected = _under_names_of(model, source)
    return Pairing(expected, _under_names_of(expected, model), tensors_only=tensors_only)
