"""What a conversion did, or in a dry run would do."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from q8codec.codec.arrays import Shape
from q8codec.files.source import Source
from q8codec.phrases import some_of
from q8codec.writing.plan import PlannedFile, PlannedTensor


class TensorSummary(NamedTuple):
    """One tensor of an output, with its type and its size in bytes before and after.

    `kept` says why it was not converted, and is None if it was.
    """

    name: str
    shape: Shape
    source_type: str
    type: str
    source_bytes: int
    bytes: int
    kept: str | None


@dataclass(frozen=True, repr=False)
class Summary:
    """What a call wrote or, in a dry run, would write.

    Attributes:
        outputs: The file, or its shards in order.
        source_bytes: The size of the source's files.
        bytes: The size of the outputs.
        tensors: A `TensorSummary` for each tensor, in the order of the output.
        notes: What else you should know of the output, as sentences.
        by_type: If several types were asked for, the summary of each. The fields above then
            cover them all.

    Example:
        >>> summary = q8codec.quantize_model("fixtures/models/tiny-f16.gguf", "q8.gguf")
        >>> summary
        <Summary of q8.gguf: 107,136 bytes; tensors: 14 Q8_0, 5 F32>
        >>> summary.tensors[1].name, summary.tensors[1].kept
        ('output_norm.weight', 'a single row')
    """

    outputs: list[Path]
    source_bytes: int
    bytes: int
    tensors: list[TensorSummary]
    notes: list[str]
    by_type: dict[str, "Summary"] = field(default_factory=dict)

    def __repr__(self) -> str:
        files = some_of(self.outputs, spell=str)
        counts = Counter(tensor.type for tensor in self.tensors).most_common()
        types = ", ".join(f"{count} {kind}" for kind, count in counts) or "none"
        notes = "".join(f"\n note: {note}" for note in self.notes)
        return f"<Summary of {files}: {self.bytes:,} bytes; tensors: {types}{notes}>"


def _row(tensor: PlannedTensor) -> TensorSummary:
    source = tensor.source
    return TensorSummary(
        tensor.name,
        tensor.shape,
        source.type,
        tensor.type,
        source.nbytes,
        tensor.nbytes,
        tensor.kept,
    )


def together(by_type: Mapping[str, Summary]) -> Summary:
    """A note that holds for only some of the types names them."""
    first, *others = summaries = list(by_type.values())
    if not others:
        return first
    notes = []
    for note in dict.fromkeys(note for summary in summaries for note in summary.notes):
        types = [name for name, summary in by_type.items() if note in summary.notes]
        notes.append(note if len(types) == len(by_type) else f"{', '.join(types)}: {note}")
    return Summary(
        outputs=[path for summary in summaries for path in summary.outputs],
        source_bytes=first.source_bytes,
        bytes=sum(summary.bytes for summary in summaries),
        tensors=[tensor for summary in summaries for tensor in summary.tensors],
        notes=notes,
        by_type=dict(by_type),
    )


def summarise(files: Sequence[PlannedFile], source: Source) -> Summary:
    return Summary(
        outputs=[file.path for file in files],
        source_bytes=sum(file.size for file in source.files),
        bytes=sum(file.layout.size for file in files),
        tensors=[_row(tensor) for file in files for tensor in file.tensors],
        notes=list(source.notes),
    )
