"""A recipe gives each tensor of a source its type and, if it is not converted, the reason."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from q8codec.codec.packer import packer_for, require_method
from q8codec.errors import DataError
from q8codec.files.gguf.schema import ARCHITECTURE_KEY
from q8codec.files.gguf.writer import gguf_type_for
from q8codec.files.source import Source, matching
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import BF16, F16, F32, Q8_0, TensorType, type_named
from q8codec.formats.encoder import Method
from q8codec.recipes.exemptions import NEEDS_F32, Exemptions, needs_f32
from q8codec.recipes.mixes import FALLBACKS, Mix, Mixer, Role, role_of
from q8codec.recipes.overrides import Overrides, writable_type
from q8codec.storage.identify import Format
from q8codec.storage.stores import PathLike

ALREADY_QUANTIZED = "already quantized"
ASKED_TO_KEEP = "asked to keep"
UNDECODABLE = "a type that cannot be decoded"


class Choice(NamedTuple):
    type: TensorType
    kept: str | None = None  # why the tensor is not converted
    wanted: TensorType | None = None  # what the recipe asks for, unless the tensor is exempt

    @property
    def is_followed(self) -> bool:
        return self.kept is None or self.type == self.wanted


@dataclass(frozen=True)
class Recipe:
    """The options of `quantize_model` and `convert_model` that decide types and bytes."""

    mix: Mix
    method: Method | None = None
    imatrix: PathLike | None = None
    keep: Sequence[str] = ()
    pack: Sequence[str] = ()
    pure: bool = False
    overrides: Overrides = field(default_factory=Overrides)
    leave_output_tensor: bool = False
    allow_requantize: bool = False

    def __post_init__(self) -> None:
        require_method(self.method)
        if self.overrides.like and (self.mix.name != Q8_0 or self.pure):
            raise DataError("--like (in Python, like=) chooses the types, so give no type with it")
        if self.is_only_q8_0:
            packer_for(Q8_0, self.method, self.imatrix is not None)
        elif not (self.main_type.format or self.overrides) and (
            self.imatrix or self.method == "refined"
        ):
            raise DataError(
                f"a method or an importance matrix is for quantized types, not for {self.mix.name}"
            )

    @property
    def main_type(self) -> TensorType:
        return type_named(self.mix.main_type)

    @property
    def is_only_q8_0(self) -> bool:
        return self.mix.name == Q8_0 and not self.overrides

    def method_for(self, kind: TensorType) -> Method:
        """Q8_0's reference has no use for importances, so they refine it, except in a mix."""
        by_importances = self.imatrix is not None and self.is_only_q8_0
        refines = kind == Q8_0 and (self.method == "refined" or by_importances)
        return "refined" if refines else "reference"


def _matching(source: Source, shell_patterns: Sequence[str]) -> set[str]:
    """A converted tensor also answers to its name in the checkpoint."""
    if not shell_patterns:
        return set()
    tensors = source.tensors
    found = matching(shell_patterns, {*tensors, *(t.name for t in tensors.values())}, "tensor")
    return {name for name, tensor in tensors.items() if name in found or tensor.name in found}


def _has_bare_names(source: Source) -> bool:
    """Plain arrays are seldom named as a network's weights are."""
    is_network = any(name.endswith("weight") for name in source.tensors)
    return source.format == Format.NPY or (source.format == Format.NPZ and not is_network)


class Chooser:
    """A recipe at work on one source. It must be asked in llama-quantize's order."""

    def __init__(self, recipe: Recipe, source: Source) -> None:
        self._recipe, self._is_converted = recipe, source.is_converted
        self._main_type = recipe.main_type
        self.asked = recipe.overrides.read(source)
        self._kept = _matching(source, recipe.keep)
        self._kept |= {"output.weight"} if recipe.leave_output_tensor else set()
        named = source.tensors.keys() if _has_bare_names(source) else _matching(source, recipe.pack)
        # Q8_0 and the floats come straight from llama.cpp's converter, and a mix by way of
        # llama-quantize, which leaves more alone.
        is_mix = recipe.mix.name != Q8_0 and self._main_type.format is not None
        self._exemptions = None
        if not recipe.overrides.like and (is_mix or not source.is_converted):
            self._exemptions = Exemptions(source.metadata.get(ARCHITECTURE_KEY), named)
        uses_rows = is_mix and not recipe.pure
        self._mixer = Mixer(recipe.mix, source, recipe.imatrix is not None) if uses_rows else None
        self._has_roles = bool(self._mixer or recipe.overrides)
        self._is_tied = "output.weight" not in source.tensors

    def choose(self, name: str, tensor: StoredTensor) -> Choice:
        if self._is_converted and needs_f32(name, tensor):
            return Choice(F32, None if self._main_type == F32 else NEEDS_F32)
        if reason := self._exemption(name, tensor):
            return Choice(self._own_type(tensor), reason)
        wanted = self._wanted(name, tensor) if self._has_roles else self._main_type
        kind, width = wanted, tensor.shape[-1] if tensor.shape else 1
        if width % kind.block_values:
            kind = type_named(FALLBACKS.get(kind, kind))
        if tensor.type.dtype is None:
            if tensor.type == kind or not self._recipe.allow_requantize:
                return Choice(self._own_type(tensor), ALREADY_QUANTIZED, kind)
            if not tensor.type.format:
                return Choice(self._own_type(tensor), UNDECODABLE, kind)
        if width % kind.block_values:
            # Both of llama.cpp's tools go to F16 where they go on at all.
            narrow = F16 if self._is_converted or kind != wanted else self._own_type(tensor)
            return Choice(narrow, f"rows are not a multiple of {kind.block_values}", wanted)
        return Choice(kind if kind == tensor.type else writable_type(kind, name), None, wanted)

    def _own_type(self, tensor: StoredTensor) -> TensorType:
        if self._is_converted:
            return tensor.type if tensor.type in (BF16, F16) else F32
        return gguf_type_for(tensor)

    def _exemption(self, name: str, tensor: StoredTensor) -> str | None:
        if name in self._kept:
            return ASKED_TO_KEEP
        if tensor.type.dtype is not None and not tensor.type.form:
            return "not floating-point"
        if 0 in tensor.shape:
            return "empty"
        return self._exemptions.reason(name, tensor) if self._exemptions else None

    def _wanted(self, name: str, tensor: StoredTensor) -> TensorType:
        role, overrides = role_of(name), self._recipe.overrides
        if kind := self.asked.type_for(name, role):
            return kind
        # An embedding that is also the output layer is treated as that, except by --pure.
        if role is Role.EMBEDDING and self._is_tied and not self._recipe.pure:
            role = Role.OUTPUT
            if overrides.output_type:
                return overrides.output_type
        if overrides.like:
            return self.asked.type_in_example(name)
        return (
            self._mixer.next_type(name, role, tensor.shape[-1]) if self._mixer else self._main_type
        )
