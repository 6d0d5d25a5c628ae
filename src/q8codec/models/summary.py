"""What a conversion did, or in a dry run would do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from q8codec.codec.arrays import Shape
from q8codec.files.model import StoredModel
from q8codec.models.streamer import Conversion, Layout


class TensorSummary(NamedTuple):
    name: str
    shape: Shape
    source_type: str
    type: str
    source_bytes: int
    bytes: int
    kept: str | None  # why it was not converted, if it was not


@dataclass(frozen=True)
class Summary:
    outputs: list[Path]
    source_bytes: int
    bytes: int
    tensors: list[TensorSummary]
    notes: list[str]


def summarise(
    model: StoredModel, layouts: Sequence[Layout], kept: dict[str, str | None], notes: Iterable[str]
) -> Summary:
    def row(conversion: Conversion) -> TensorSummary:
        tensor = conversion.tensor
        types, sizes = (tensor.type, conversion.type), (tensor.nbytes, conversion.nbytes)
        return TensorSummary(tensor.name, tensor.shape, *types, *sizes, kept.get(tensor.name))

    rows = [row(conversion) for layout in layouts for conversion, _ in layout.placed]
    source_bytes = sum(file.size for file in model.files)
    size = sum(layout.size for layout in layouts)
    return Summary([layout.path for layout in layouts], source_bytes, size, rows, list(notes))
