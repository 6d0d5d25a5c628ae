"""`q8 verify`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from q8codec.cli import options
from q8codec.cli.terminal import (
    ERROR_HEADS,
    error_cells,
    first_lines,
    progress_bar,
    show,
    show_json,
    table,
)
from q8codec.phrases import counted, some_of

if TYPE_CHECKING:
    from q8codec.verify.report import VerifyReport

_FAILURES_SHOWN, _FAILURES_OF_EACH, _NOTES_SHOWN = 4, 1, 3  # without --all
_MEANINGS = {  # in the order that they are told
    "failed": "failed",
    "unchecked": "not checked: a type that cannot be decoded or encoded",
    "exact": "exact: the bytes that llama.cpp's reference makes of the source",
    "equal": "equal to the source",
    "close": "computed from the source, and equal but for rounding",
    "within bound": "within the bound, but not the reference's bytes",
    "rounding": "rounded as another build of llama.cpp would, but not the reference's bytes",
    "plausible": "plausible: no gross damage, which is all that shows without the importances",
    "finite": "finite; with no source, nothing more is known of the values",
}
_OUR_OWN = {"exact": "exact: the bytes that `q8 quantize` makes of the source"}


def _table(report: "VerifyReport") -> Iterator[str]:
    rows = []
    for tensor in report.tensors:
        if tensor.error:
            differing = "" if tensor.check is None else f"{tensor.check.differing_blocks:,}"
            cells = error_cells(tensor.error)
            rows.append([tensor.name, tensor.type, *cells, differing, tensor.status])
    if rows:
        heads = ["tensor", "type", *ERROR_HEADS, "blocks differing", "result"]
        yield from (*table([heads, *rows], "<<>>>><"), "")


def _some(label: str, lines: Sequence[str], most: int | None) -> Iterator[str]:
    return first_lines([f"{label}: {line}" for line in lines], most, label)


def _of_tensors(report: "VerifyReport", *, has_imatrix: bool) -> Iterator[str]:
    counts = Counter[str](tensor.status for tensor in report.tensors)
    is_ours = has_imatrix or any(tensor.method == "refined" for tensor in report.tensors)
    for status, meaning in (_MEANINGS | (_OUR_OWN if is_ours else {})).items():
        if counts[status]:
            yield f"{counted(counts[status], 'tensor')} {meaning}"
    if unlike := next((t for t in report.tensors if t.status == "within bound"), None):
        yield f"first difference: tensor {unlike.name!r}, {unlike.detail}"
    if diagnosis := report.explain():
        yield f"diagnosis: {diagnosis}"
    if types := Counter(tensor.type for tensor in report.tensors if len(tensor.shape) > 1):
        yield "types of the matrices: " + ", ".join(f"{n:,} {t}" for t, n in types.most_common())


def _of_the_file(report: "VerifyReport") -> Iterator[str]:
    if report.matching_keys is not None:
        yield f"{counted(report.matching_keys, 'metadata key')} in agreement with the source"
    elif report.ggml_loads:
        yield "the metadata was not compared with a source's"
    yield from _objections(report)
    if report.ggml_loads and not report.llama_cpp_objections:
        yield "ggml would read the container; the model was not run"


def _objections(report: "VerifyReport") -> Iterator[str]:
    """Those that are not among the failures."""
    kinds = {failure.kind for failure in report.failures}
    if report.is_gguf and "unloadable" not in kinds:
        yield from (f"ggml would not read the container: {why}" for why in report.ggml_objections)
    if "unrunnable" not in kinds:
        yield from (f"llama.cpp will not run it: {why}" for why in report.llama_cpp_objections)


def _last_line(report: "VerifyReport") -> str:
    """An OK says what it is limited to."""
    if not report.ok:
        return report.verdict.upper()
    line = ", ".join(["OK", *report.limits])
    if report.is_gguf and (report.ggml_objections or report.llama_cpp_objections):
        return (
            f"{line if report.limits else 'OK as a file of tensors'}, but llama.cpp will not run it"
        )
    return line


def _heading(report: "VerifyReport") -> str:
    return "no verdict" if report.verdict == "no verdict" else "failure"


def _lines(report: "VerifyReport", *, has_imatrix: bool, everything: bool) -> Iterator[str]:
    if everything:
        yield from _table(report)
        yield from _some(
            _heading(report), [f for f in report.failures if f not in report.summary], None
        )
    yield from _some(_heading(report), report.summary, None if everything else _FAILURES_SHOWN)
    if report.summary:
        yield ""
    yield from _of_tensors(report, has_imatrix=has_imatrix)
    yield from _some("note", report.notes, None if everything else _NOTES_SHOWN)
    yield from _of_the_file(report)
    yield _last_line(report)


def _in_brief(reports: Sequence["VerifyReport"]) -> Iterator[str]:
    """Of several files: each one's first failure, and each note once."""
    whose = defaultdict(list)
    for report in reports:
        lines = [f"{report.path}: {failure}" for failure in report.summary]
        yield from _some(_heading(report), lines, _FAILURES_OF_EACH)
        for note in [*_objections(report), *report.notes]:
            whose[note].append(report.path)
    notes = [
        note if len(paths) == len(reports) else f"{some_of(paths, spell=str)}: {note}"
        for note, paths in whose.items()
    ]
    yield from _some("note", notes, _NOTES_SHOWN)


def _line_for_each(reports: Sequence["VerifyReport"]) -> list[str]:
    def tensors(report: "VerifyReport") -> str:
        counts = Counter(tensor.status for tensor in report.tensors).most_common()
        return ", ".join(f"{count:,} {status}" for status, count in counts) or "none examined"

    rows = [[report.path, tensors(report), _last_line(report)] for report in reports]
    return table([["file", "tensors", "verdict"], *rows], "<<<")


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--source", help="The model or array that MODEL was made from.")
@options.base
@click.option("--type", help="The type of bare blocks, if it is not Q8_0.")
@click.option("--imatrix", metavar="FILE", help="The importance matrix that MODEL was made with.")
@click.option(
    "--unknown-imatrix",
    is_flag=True,
    help="Without that matrix, look only for gross damage in the quantized tensors.",
)
@click.option("--tensors-only", is_flag=True, help="Do not compare the metadata with the source's.")
@click.option(
    "--require-exact",
    is_flag=True,
    help="Also fail unless every tensor has the reference's bytes or equals its source.",
)
@click.option(
    "--require-ggml", is_flag=True, help="Also fail unless ggml would read the container."
)
@click.option(
    "--require-runnable", is_flag=True, help="Also fail if llama.cpp is known not to run it."
)
@click.option("--all", "everything", is_flag=True, help="List every tensor, failure and note.")
@options.remote
@options.threads
@options.as_json
def verify(
    models: tuple[str, ...], everything: bool, threads: int | None, as_json: bool, **asked: Any
) -> None:
    """Prove GGUF models sound. Exits with 1 if any fails, or else 2 if any has no verdict.

    Alone, it checks the structure, that every value is finite, that the file has no holes, and
    that it does not contradict itself. With --source, it works out what every tensor and key should
    be, and fails any difference that is not shown to be harmless. The source is read once for all
    the models. If it is an npy file, a model can be a file of bare blocks.
    """
    from q8codec.verify.model import verify_each
    from q8codec.verify.report import VerifyReport, failures_of
    from q8codec.verify.request import Request

    request, reports = Request(**asked), []
    with progress_bar("verifying") as progress:
        outcomes = verify_each(models, request, threads, progress)
    for path, outcome in zip(models, outcomes, strict=True):
        if isinstance(outcome, VerifyReport):
            reports.append(outcome)
        elif len(models) == 1:
            raise outcome
        else:
            reason = failures_of("unchecked", [str(outcome)])
            reports.append(VerifyReport(path, reason, summary=reason))
    in_full = partial(_lines, has_imatrix=bool(request.imatrix), everything=everything)
    if as_json:
        objects = [vars(report) | {"diagnosis": report.explain()} for report in reports]
        show_json(objects if len(objects) > 1 else objects[0])
    elif len(reports) == 1:
        show(*in_full(reports[0]))
    else:
        each = (line for report in reports for line in (f"{report.path}:", *in_full(report), ""))
        show(*(each if everything else _in_brief(reports)), *_line_for_each(reports))
    verdicts = {report.verdict for report in reports}
    if verdicts != {"ok"}:
        status = options.CHECK_FAILED if "failed" in verdicts else options.COULD_NOT_RUN
        raise click.exceptions.Exit(status)
