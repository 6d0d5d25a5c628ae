"""What `verify_model` returns."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from q8codec.codec.arrays import Shape
from q8codec.codec.comparing import ErrorFigures
from q8codec.judging.report import CheckReport, explain_together

Status: TypeAlias = Literal[
    "exact", "equal", "within bound", "rounding", "plausible", "close", "finite", "unchecked",
    "failed",
]  # fmt: skip
FailureKind: TypeAlias = Literal[
    "damage", "tensor", "key", "contradiction", "inexact", "unloadable", "unrunnable", "unchecked"
]  # fmt: skip
Verdict: TypeAlias = Literal["ok", "no verdict", "failed"]
_SHOWN, _WIDTH = 3, 200


class Failure(str):
    """A sentence for the reader, with a kind for programs."""

    kind: FailureKind


def failures_of(kind: FailureKind, sentences: Iterable[str]) -> list[Failure]:
    failures = [Failure(sentence) for sentence in sentences]
    for failure in failures:
        failure.kind = kind
    return failures


def first_few(lines: Sequence[str], what: str) -> list[str]:
    """Indented lines for a repr."""
    shown = [textwrap.shorten(line, _WIDTH) for line in lines[:_SHOWN]]
    more = [f"and {len(lines) - _SHOWN:,} more {what}"] if len(lines) > _SHOWN else []
    return [f"  {line}" for line in shown + more]


@dataclass(frozen=True)
class TensorReport:
    """What was proved of one tensor.

    Attributes:
        name: Its name in the model.
        type: Its type in the model, such as "Q8_0".
        shape: Its shape, in NumPy's order.
        status: One of these.
            "exact": the bytes that `quantize_model` makes of the source, by `method`.
            "equal": the source, converted to the tensor's type.
            "within bound": Q8_0 with other bytes, and every value within the error bound.
            "rounding": another type, with bytes that differ from ours only as those of another
                build of llama.cpp would.
            "plausible": its importances are unknown, and it shows no gross damage. The model is
                then `ok` only with `unknown_imatrix`.
            "close": computed from the source, and equal to it but for rounding.
            "finite": there is no source, and no value is NaN or infinite.
            "unchecked": it cannot be decoded, or cannot be made anew. The model is then not `ok`.
            "failed": it is damaged, not made from its source, or absent from the source.
        detail: What failed and where, or the first block that is not the reference's.
        check: The report on a quantized tensor, against its source.
        error: The error of any quantized tensor against its source.
        through: "F16" or "BF16", if all this holds of the source rounded to that type.
        method: "reference", which is llama.cpp's, or "refined", if the tensor is "exact".
    """

    name: str
    type: str
    shape: Shape
    status: Status
    detail: str | None = None
    check: CheckReport | None = None
    error: ErrorFigures | None = None
    through: str | None = None
    method: str | None = None

    def __repr__(self) -> str:
        findings = "; ".join(str(part) for part in (self.status, self.error, self.detail) if part)
        return f"<TensorReport {self.name!r}, {self.type} {self.shape}: {findings}>"


@dataclass(frozen=True)
class VerifyReport:
    """What `verify_model` proved. It is true when `ok`.

    Attributes:
        path: The model, as it was named.
        failures: Each reason that it is not `ok`, as text that also has a `kind`: "damage",
            "tensor", "key", "contradiction", "inexact", "unloadable", "unrunnable" or "unchecked".
        ok: Nothing failed, and nothing was left unchecked.
        verdict: "ok", "failed", or "no verdict" if nothing failed but something was unchecked.
        limits: What an OK leaves out because less was asked for, such as "for the tensors only".
        exact: It is `ok`, and every tensor is "exact" or "equal". None without a source.
        is_gguf: False for a file of bare blocks.
        ggml_loads: llama.cpp's loader would read the container. That is not running the model.
        ggml_objections: Each reason that it would not.
        tensors: A report for each tensor, in the file's order.
        llama_cpp_objections: What shows that llama.cpp will not run the model, such as a missing
            architecture. An empty list is no proof that it will.
        matching_keys: How many metadata keys agree with the source. None if none was compared.
        notes: What a reader should know but is no failure, such as changed stamps, tensors of
            zeros, and what was left out.
        summary: The failures for a reader, worst first. Tensors that fail alike are counted
            together, with the likely cause and what to do.

    Example:
        >>> q8codec.verify_model("fixtures/models/tiny-q8.gguf", "fixtures/models/tiny-f16.gguf")
        <VerifyReport: ok; tensors: 14 exact, 5 equal>
    """

    path: str
    failures: list[Failure]
    ok: bool = field(init=False)
    verdict: Verdict = field(init=False)
    limits: list[str] = field(default_factory=list)
    exact: bool | None = None
    is_gguf: bool = True
    ggml_loads: bool = False
    ggml_objections: list[str] = field(default_factory=list)
    tensors: list[TensorReport] = field(default_factory=list)
    llama_cpp_objections: list[str] = field(default_factory=list)
    matching_keys: int | None = None
    notes: list[str] = field(default_factory=list)
    summary: list[Failure] = field(default_factory=list)

    def __post_init__(self) -> None:
        kinds = {failure.kind for failure in self.failures}
        verdict = "failed" if kinds - {"unchecked"} else "no verdict" if kinds else "ok"
        vars(self).update(ok=not kinds, verdict=verdict)  # the class is frozen

    def __bool__(self) -> bool:
        return self.ok

    def explain(self) -> str | None:
        """Name the known variant of the encoder that made the model's Q8_0 blocks, if one fits.

        Returns:
            One line, judged from a sample of the blocks of all tensors. None if no Q8_0 block
            differs from the reference's.
        """
        return explain_together(
            [tensor.check for tensor in self.tensors if tensor.check is not None]
        )

    def __repr__(self) -> str:
        counts = Counter(tensor.status for tensor in self.tensors).most_common()
        tensors = ", ".join(f"{count:,} {status}" for status, count in counts) or "none examined"
        head = f"<VerifyReport: {'ok' if self.ok else self.verdict.upper()}; tensors: {tensors}"
        return "\n".join([head, *first_few(self.failures, "failures")]) + ">"
