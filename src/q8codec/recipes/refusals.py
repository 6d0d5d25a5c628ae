"""Choices that would not give what was asked for: refused, or else remarked on."""

from collections.abc import Iterator, Mapping

from q8codec.errors import DataError
from q8codec.files.source import Source, matching
from q8codec.llama_cpp.exemptions import NAME_LEFT_ALONE, NAME_NOT_WEIGHT
from q8codec.llama_cpp.mixes import FOR_TRAINED_LEVELS, Role, role_of
from q8codec.phrases import counted
from q8codec.recipes.choice import ALREADY_QUANTIZED, UNDECODABLE, TypeChoice
from q8codec.recipes.recipe import COPY, Recipe

_PACK_BY_NAME = "; --pack PATTERN (in Python, pack=) packs tensors whatever their names"
_ADVICE = {
    NAME_NOT_WEIGHT: _PACK_BY_NAME,
    NAME_LEFT_ALONE: _PACK_BY_NAME,
    ALREADY_QUANTIZED: "; --allow-requantize (in Python, allow_requantize=True) packs it anew",
}


def _why_kept(source: Source, choices: Mapping[str, TypeChoice], names: list[str]) -> str:
    """Of the largest of these tensors."""
    name = max(names, key=lambda name: source.tensors[name].size)
    tensor, reason = source.tensors[name], choices[name].kept or ""
    return f"{tensor.place}, of {tensor.type}, is kept: {reason}{_ADVICE.get(reason, '')}"


def require_effect(recipe: Recipe, source: Source, choices: Mapping[str, TypeChoice]) -> None:
    """Refuse a run, or a pattern to pack, whose output would not be what its name says."""
    if recipe.mix is COPY:
        return
    asked = "as asked" if recipe.overrides.like else recipe.mix.name
    for pattern in recipe.pack:
        names = sorted(matching(pattern, choices, "tensor"))
        if not any(choices[name].is_followed for name in names):
            why = _why_kept(source, choices, names)
            raise DataError(f"the pattern {pattern!r} would pack nothing: {why}")
    kept = [name for name, choice in choices.items() if not choice.is_followed]
    if len(kept) == len(choices):
        why = (
            f"the largest, {_why_kept(source, choices, kept)}"
            if kept
            else "the source has no tensors"
        )
        raise DataError(f"no tensor would be {asked}: {why}")
    # Q8_0 may stand beside experts that came quantized. A mix is defined by all of its types.
    foreign = [name for name in kept if choices[name].kept in (ALREADY_QUANTIZED, UNDECODABLE)]
    packs_some = any(choice.kept is None for choice in choices.values())
    if foreign and not (packs_some and recipe.is_q8_0):
        raise DataError(f"the output would not be {asked}: {_why_kept(source, choices, foreign)}")


def shortfall_notes(
    recipe: Recipe, source: Source, choices: Mapping[str, TypeChoice]
) -> Iterator[str]:
    kept = [name for name, choice in choices.items() if not choice.is_followed]
    total = sum(tensor.size for tensor in source.tensors.values())
    followed = total - sum(source.tensors[name].size for name in kept)
    if 2 * followed < total and not (source.is_converted or recipe.mix is COPY):
        why = _why_kept(source, choices, kept)
        yield f"only {followed / total:.0%} of the values are {recipe.mix.name}: {why}"
    is_mixed = recipe.has_rows and not recipe.pure
    is_even = all(choice.wanted in (None, recipe.main_type) for choice in choices.values())
    if is_mixed and is_even and all(role_of(name) is Role.OTHER for name in choices):
        yield (
            f"a mix goes by llama.cpp's names for tensors, and this model has others, so it is"
            f" {recipe.main_type} throughout, as with --pure"
        )
    if (
        is_mixed
        and not recipe.overrides
        and all(c.wanted != recipe.main_type for c in choices.values())
    ):
        yield f"{recipe.mix.name} gives no tensor of this model its main type, {recipe.main_type}"
    if coarse := {c.type for c in choices.values() if not c.kept and c.type in FOR_TRAINED_LEVELS}:
        yield (
            f"{' or '.join(sorted(coarse))} is only for models that were trained for it, and ruins"
            " others: give those an IQ mix and --imatrix"
        )
    if fallen := [c for c in choices.values() if not c.kept and c.wanted not in (None, c.type)]:
        swaps = ", ".join(sorted({f"{choice.type} for {choice.wanted}" for choice in fallen}))
        block = max(choice.wanted.block_values for choice in fallen if choice.wanted)
        yield (
            f"the rows of {counted(len(fallen), 'tensor')} are no multiple of {block}, so the file"
            f" has {swaps} there, and is larger than usual"
        )
