"""Gives each tensor of a source its type by a recipe and, if it is not converted, the reason."""

from collections.abc import Sequence

from q8codec.files.gguf.schema import ARCHITECTURE_KEY, OUTPUT
from q8codec.files.gguf.writer import gguf_type_for
from q8codec.files.source import Source, matching
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import BF16, F16, F32, TensorType, type_named
from q8codec.llama_cpp.exemptions import NEEDS_F32, Exemptions, file_order, needs_f32
from q8codec.llama_cpp.mixes import FALLBACKS, Mixer, Role, role_of
from q8codec.recipes.choice import ALREADY_QUANTIZED, ASKED_TO_KEEP, UNDECODABLE, TypeChoice
from q8codec.recipes.overrides import AskedTypes, writable_type
from q8codec.recipes.recipe import COPY, Recipe
from q8codec.storage.identify import Format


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


def _follows_converter(recipe: Recipe, source: Source) -> bool:
    """Whether llama.cpp's converter could write this file alone. Its rules and order then hold.

    Any other file it would hand on to llama-quantize, which exempts more tensors and sorts them.
    """
    return source.is_converted and not (recipe.has_rows or recipe.overrides)


class _Chooser:
    """Three questions for each tensor: is it exempt, which type is wanted, and does that fit?"""

    def __init__(self, recipe: Recipe, source: Source, asked: AskedTypes) -> None:
        self._recipe, self._source, self._asked = recipe, source, asked
        self._main_type = recipe.main_type
        self._kept = _matching(source, recipe.keep)
        self._kept |= {OUTPUT} if recipe.leave_output_tensor else set()
        self._exemptions = self._mixer = None
        if not (asked.example or _follows_converter(recipe, source)):
            tensors = source.tensors
            named = tensors.keys() if _has_bare_names(source) else _matching(source, recipe.pack)
            self._exemptions = Exemptions(source.metadata.get(ARCHITECTURE_KEY), named)
        if recipe.has_rows and not recipe.pure:
            self._mixer = Mixer(recipe.mix, source, has_imatrix=recipe.imatrix is not None)
        self._has_one_type = not (self._mixer or recipe.overrides)

    def choose(self, name: str, tensor: StoredTensor) -> TypeChoice:
        if self._source.is_converted and needs_f32(name, tensor):
            return TypeChoice(F32, None if self._main_type == F32 else NEEDS_F32)
        if reason := self._exemption(name, tensor):
            return TypeChoice(self._own_type(tensor), reason)
        wanted = self._main_type if self._has_one_type else self._wanted(name, tensor)
        return self._fitted(name, tensor, wanted)

    def _exemption(self, name: str, tensor: StoredTensor) -> str | None:
        if name in self._kept or self._recipe.mix is COPY:
            return ASKED_TO_KEEP
        if tensor.type.dtype is not None and not tensor.type.form:
            return "not floating-point"
        if 0 in tensor.shape:
            return "empty"
        return self._exemptions.reason(name, tensor) if self._exemptions else None

    def _wanted(self, name: str, tensor: StoredTensor) -> TensorType:
        role, recipe = role_of(name), self._recipe
        if kind := self._asked.type_for(name, role):
            return kind
        # An embedding that is also the output layer is treated as that, except by --pure.
        if role is Role.EMBEDDING and OUTPUT not in self._source.tensors and not recipe.pure:
            role = Role.OUTPUT
            if recipe.overrides.output_type:
                return recipe.overrides.output_type
        if self._asked.example:
            return self._asked.example.types[name]
        if self._mixer:
            return self._mixer.next_type(name, role, tensor.shape[-1])
        return self._main_type

    def _fitted(self, name: str, tensor: StoredTensor, wanted: TensorType) -> TypeChoice:
        width = tensor.shape[-1] if tensor.shape else 1
        kind = type_named(FALLBACKS.get(wanted, wanted)) if width % wanted.block_values else wanted
        if tensor.type.dtype is None:
            if tensor.type == kind or not self._recipe.allow_requantize:
                return TypeChoice(self._own_type(tensor), ALREADY_QUANTIZED, kind)
            if not tensor.type.format:
                return TypeChoice(self._own_type(tensor), UNDECODABLE, kind)
        if width % kind.block_values:
            # Both of llama.cpp's tools go to F16 where they go on at all.
            narrow = F16 if self._source.is_converted or kind != wanted else self._own_type(tensor)
            return TypeChoice(narrow, f"rows are not a multiple of {kind.block_values}", wanted)
        if kind != tensor.type:
            writable_type(kind, name)  # an example may hold any type
        is_unpacked = self._asked.example and not kind.format
        return TypeChoice(kind, "not packed in the example" if is_unpacked else None, wanted)

    def _own_type(self, tensor: StoredTensor) -> TensorType:
        if self._source.is_converted:  # llama.cpp runs no other floats
            return tensor.type if tensor.type in (BF16, F16) else F32
        return gguf_type_for(tensor)


def choose_types(
    recipe: Recipe, source: Source, asked: AskedTypes, *, keep_order: bool
) -> dict[str, TypeChoice]:
    """In the order of the output, which matters to a mix: it counts the matrices as they come."""
    tensors, chooser = source.tensors, _Chooser(recipe, source, asked)
    keep_order |= _follows_converter(recipe, source)
    names = tensors if keep_order else sorted(tensors, key=file_order)
    return {name: chooser.choose(name, tensors[name]) for name in names}
