"""What `diff_models` returns."""

from dataclasses import dataclass

from q8codec.codec.arrays import Shape
from q8codec.codec.comparing import ErrorFigures
from q8codec.verify.keys.differences import KeyChange
from q8codec.verify.report import first_few


@dataclass(frozen=True)
class TensorDiff:
    """A tensor that both models have, with another type, shape or bytes.

    Attributes:
        name: Its name.
        types: Its type in the first model, and in the second.
        shapes: Its shapes likewise.
        error: The error of the second against the first, if that could be measured.
        detail: Why it could not.
    """

    name: str
    types: tuple[str, str]
    shapes: tuple[Shape, Shape]
    error: ErrorFigures | None
    detail: str | None

    def __repr__(self) -> str:
        return f"<TensorDiff {self.name!r}, {' -> '.join(self.types)}: {self.error or self.detail}>"


@dataclass(frozen=True)
class KindTotal:
    """The differing tensors whose names are the same but for the numbers of layers and experts.

    Attributes:
        kind: Their name, with `*` for each such number.
        tensors: How many they are.
        values: How many values they hold.
        error: The error over all those values.
    """

    kind: str
    tensors: int
    values: int
    error: ErrorFigures


@dataclass(frozen=True)
class DiffReport:
    """How two models differ.

    Attributes:
        same: They have the same metadata, and tensors of the same names, types, shapes and bytes.
        metadata: The keys that differ.
        only_in_a: The names of the tensors that only the first model has.
        only_in_b: Those that only the second has.
        identical: Those that are the same in both.
        tensors: The rest. Those that could not be measured come first, and then the lowest SNR.
        kinds: The measured ones added up by kind, with the lowest SNR first.
        total: The error over all the measured ones. None if there is none.
        notes: What was left out of the comparison.

    Example:
        >>> q8codec.diff_models("fixtures/models/tiny-q8.gguf", "fixtures/models/tiny-q8.gguf")
        <DiffReport: the same; 19 tensors>
    """

    same: bool
    metadata: list[KeyChange]
    only_in_a: list[str]
    only_in_b: list[str]
    identical: list[str]
    tensors: list[TensorDiff]
    kinds: list[KindTotal]
    total: ErrorFigures | None
    notes: list[str]

    def __repr__(self) -> str:
        if self.same:
            return f"<DiffReport: the same; {len(self.identical):,} tensors>"
        head = (
            f"<DiffReport: {len(self.metadata):,} keys differ;"
            f" tensors: {len(self.tensors):,} different, {len(self.identical):,} identical,"
            f" {len(self.only_in_a):,} only in a, {len(self.only_in_b):,} only in b"
        )
        worst = [f"{tensor.name!r}: {tensor.error or tensor.detail}" for tensor in self.tensors]
        return "\n".join([head, *first_few(worst, "tensors")]) + ">"
