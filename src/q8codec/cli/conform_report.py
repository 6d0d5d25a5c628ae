"""The report of `q8 conform`, as lines of text and as JSON."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from q8codec.cli.terminal import table
from q8codec.phrases import counted

if TYPE_CHECKING:
    from q8codec.conform.trial import CaseReport, ConformReport
    from q8codec.conform.wrong_block import Field, WrongBlock

_APART = "Not counted, since the spec refuses the input or C leaves the result undefined:"
_BYTES_IN_LINE = 16
_STDERR_LINES = 12
_VALUES_SHOWN = 4


def _is_apart(case: "CaseReport") -> bool:
    return not case.failed and case.kind in ("undefined", "refused")


def _case_lines(cases: list["CaseReport"]) -> Iterator[str]:
    ordered = sorted(cases, key=_is_apart)
    rows = [[case.name, case.kind, f"{case.blocks:,}", case.detail] for case in ordered]
    lines = table([["case", "kind", "blocks", "result"], *rows], "<<><")
    judged = 1 + sum(not _is_apart(case) for case in cases)
    yield from lines[:judged]
    if lines[judged:]:
        yield from ("", _APART, *lines[judged:])


def _joined(words: list[str], count: int) -> list[str]:
    return [" ".join(words[start : start + count]) for start in range(0, len(words), count)]


def _with_number(hex_bytes: str, number: float) -> str:
    return f"{hex_bytes}  ({number:.9g})"  # nine digits give the same float32 again


def _field_lines(field: "Field") -> list[str]:
    if len(field.numbers) == 1:
        return [_with_number(field.hex, field.numbers[0])]
    return _joined(field.hex.split(), _BYTES_IN_LINE)


def _input_rows(field: "Field") -> Iterator[list[str]]:
    lines = _field_lines(field)
    if field.name == "values":
        lines = _joined([f"{number:15.9g}" for number in field.numbers], 4)
    for number, line in enumerate(lines):
        yield ["", "", line] if number else ["input", field.name, line]


def _block_rows(expected: "Field", actual: "Field") -> Iterator[list[str]]:
    """A field of an encoder's block, with a mark under each byte that differs."""
    pairs = zip(expected.hex.split(), actual.hex.split(), strict=True)
    marks = _joined(["  " if right == wrong else "^^" for right, wrong in pairs], _BYTES_IN_LINE)
    lines = zip(_field_lines(expected), _field_lines(actual), marks, strict=True)
    for number, (right, wrong, mark) in enumerate(lines):
        name, first = expected.name, number * _BYTES_IN_LINE
        if len(marks) > 1:
            name += f" {first}-{first + _BYTES_IN_LINE - 1}"
        yield from (["expected", name, right], ["actual", name, wrong])
        if mark.strip():
            yield ["", "", mark]


def _value_rows(expected: "Field", actual: "Field") -> Iterator[list[str]]:
    """The first of a decoder's values that differ."""
    right, wrong = (_joined(field.hex.split(), 4) for field in (expected, actual))
    unlike = [i for i in range(len(right)) if right[i] != wrong[i]]
    for i in unlike[:_VALUES_SHOWN]:
        yield ["expected", f"value {i}", _with_number(right[i], expected.numbers[i])]
        yield ["actual", f"value {i}", _with_number(wrong[i], actual.numbers[i])]


def _evidence_lines(evidence: "WrongBlock") -> Iterator[str]:
    rows = [row for field in evidence.input for row in _input_rows(field)]
    for expected, actual in zip(evidence.expected, evidence.actual, strict=True):
        rows += (_value_rows if expected.name == "values" else _block_rows)(expected, actual)
    yield f"Block {evidence.block:,} of the case {evidence.case!r}:"
    yield from (f"  {line}" for line in table(rows, "<<<"))
    yield f"  {evidence.summary}"


def _fault_lines(case: "CaseReport") -> Iterator[str]:
    yield f"On the case {case.name!r}, the program {case.detail}."
    if stderr := case.stderr.strip().splitlines()[-_STDERR_LINES:]:
        yield "The end of its stderr:"
        # The bar keeps the program's words from passing for ours.
        yield from (f"  | {line.expandtabs(4)}" for line in stderr)


def _verdict(report: "ConformReport") -> str:
    if report.ok:
        blocks = sum(case.blocks for case in report.cases if not _is_apart(case))
        return f"OK: {blocks:,} {report.type} blocks, and every byte agrees with {report.reference}"
    failed = sum(case.failed for case in report.cases)
    return f"FAILED: {counted(failed, 'case')} did not agree with {report.reference}"


def report_lines(report: "ConformReport") -> Iterator[str]:
    yield from _case_lines(report.cases)
    if fault := next((c for c in report.cases if c.failed and c.status != "differs"), None):
        yield from ("", *_fault_lines(fault))
    if report.evidence and report.diagnosis:
        yield from ("", *_evidence_lines(report.evidence), "", f"Diagnosis: {report.diagnosis}")
        for name, rule in report.diagnosis.mistakes:
            yield f"  {name}: in the spec, {rule}"
    yield from ("", _verdict(report))


def report_json(report: "ConformReport") -> dict[str, Any]:
    diagnosis = report.diagnosis and {
        "names": report.diagnosis.names,
        "fits": [[mistake.name for mistake in fit] for fit in report.diagnosis.fits],
        "text": str(report.diagnosis),
    }
    shown = ("ok", "type", "reference", "cases", "evidence")
    return {name: getattr(report, name) for name in shown} | {"diagnosis": diagnosis}
