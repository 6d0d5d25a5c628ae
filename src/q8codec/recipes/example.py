"""The file that `--like` names, as a type for each tensor of the source."""

from typing import NamedTuple

from q8codec.errors import DataError
from q8codec.files.gguf.schema import JOINED_EXPERTS, JOINED_TENSORS
from q8codec.files.opening import open_model
from q8codec.files.source import Source
from q8codec.files.types import TensorType
from q8codec.llama_cpp.exemptions import layer_of, output_layer
from q8codec.phrases import some_of
from q8codec.recipes.stamp import claimed_file_type, claims_imatrix
from q8codec.storage.identify import Format
from q8codec.storage.locating import locate
from q8codec.storage.stores import PathLike

# Converters differ in whether they join these.
_JOINED = JOINED_TENSORS | JOINED_EXPERTS


class Example(NamedTuple):
    types: dict[str, TensorType]  # by the source's names
    file_type: int | None
    had_imatrix: bool


def _counterpart(name: str, source: Source, example: Source) -> str:
    """A fine-tune may have tied its output layer, or untied it."""
    if name == output_layer(source.tensors):
        return output_layer(example.tensors)
    layer = f"blk.{layer_of(name)}."
    for whole, parts in _JOINED.items():
        group = [layer + end for end in (whole, *parts)]
        if name in group and name not in example.tensors:
            return next((other for other in group if other in example.tensors), name)
    return name


def read_example(address: PathLike, source: Source) -> Example:
    example = open_model(locate(address, source.inputs, remote=True), Format.GGUF)
    theirs = {name: _counterpart(name, source, example) for name in source.tensors}

    def unlike(difference: str) -> DataError:
        return DataError(f"{example.place} cannot give this model its types: {difference}")

    if lacking := [name for name in theirs.values() if name not in example.tensors]:
        hint = "; `q8 convert --no-draft` leaves that layer out"
        raise unlike(f"it lacks {some_of(lacking)}" + hint * any(".nextn." in n for n in lacking))
    depths = [max(map(layer_of, model.tensors), default=-1) + 1 for model in (example, source)]
    if depths[0] > depths[1] + any(".nextn." in name for name in example.tensors):
        raise unlike(f"it has {depths[0]} layers, and this model {depths[1]}")
    for name, other in theirs.items():
        ours, its = source.tensors[name].shape, example.tensors[other].shape
        if len(ours) > 1 and ours[-1:] != its[-1:]:  # rows may be added, as tokens are
            raise unlike(f"its {other!r} has the shape {its}, and this model's {ours}")
    return Example(
        {name: example.tensors[other].type for name, other in theirs.items()},
        claimed_file_type(example),
        claims_imatrix(example),
    )
