"""`q8 verify`."""

from collections import Counter
from collections.abc import Iterator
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
from q8codec.phrases import counted

if TYPE_CHECKING:
    from q8codec.verify.report import VerifyReport

_FAILURES_SHOWN, _NOTES_SHOWN = 6, 3  # without --all
_MEANINGS = {  # in the order that they are told
    "failed": "failed",
    "unchecked": "not checked: a type that cannot be decoded, here or in the source",
    "exact": "exact: the bytes that llama.cpp's reference makes of the source",
    "equal": "equal to the source",
    "close": "computed from the source, and equal but for rounding",
    "within bound": "within the bound, but not the reference's bytes",
    "rounding": "rounded from the source about as well as the reference does, but not its bytes",
    "finite": "finite; with no source, nothing more is known of the values",
}
_WITH_IMATRIX = {"exact": "exact: the bytes that `q8 quantize --imatrix` makes of the source"}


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


def _some(label: str, lines: list[str], most: int | None) -> Iterator[str]:
    return first_lines([f"{label}: {line}" for line in lines], most, label)


def _of_tensors(report: "VerifyReport", *, has_imatrix: bool) -> Iterator[str]:
    counts = Counter[str](tensor.status for tensor in report.tensors)
    for status, meaning in (_MEANINGS | (_WITH_IMATRIX if has_imatrix else {})).items():
        if counts[status]:
            yield f"{counted(counts[status], 'tensor')} {meaning}"
    if unlike := next((t for t in report.tensors if t.status == "within bound"), None):
        yield f"first difference: tensor {unlike.name!r}, {unlike.detail}"
    if diagnosis := report.explain():
        yield f"diagnosis: {diagnosis}"
    if types := Counter(tensor.type for tensor in report.tensors if len(tensor.shape) > 1):
        yield "types of the matrices: " + ", ".join(f"{n:,} {t}" for t, n in types.most_common())


def _of_the_file(report: "VerifyReport", *, is_bare: bool) -> Iterator[str]:
    if report.matching_keys is not None:
        yield f"{counted(report.matching_keys, 'metadata key')} in agreement with the source"
    elif report.ggml_loads:
        yield "the metadata was not compared with a source's"
    # What was required has been told among the failures.
    for start, objections in [
        ("ggml would not read the container", [] if is_bare else report.ggml_objections),
        ("llama.cpp will not run it", report.llama_cpp_objections),
    ]:
        untold = [why for why in objections if not any(why in told for told in report.summary)]
        yield from (f"{start}: {why}" for why in untold)
    if report.ggml_loads and not report.llama_cpp_objections:
        yield "ggml would read the container; the model was not run"
    if measured := [tensor.type for tensor in report.tensors if tensor.status == "above floor"]:
        yield (
            f"{counted(len(measured), 'tensor')} only measured, and above the floors of SNR:"
            f" q8codec does not encode {', '.join(sorted(set(measured)))}"
        )


def _lines(
    report: "VerifyReport", *, is_bare: bool, has_imatrix: bool, everything: bool
) -> Iterator[str]:
    if everything:
        yield from _table(report)
        yield from _some("failure", [f for f in report.failures if f not in report.summary], None)
    yield from _some("failure", report.summary, None if everything else _FAILURES_SHOWN)
    if report.summary:
        yield ""
    yield from _of_tensors(report, has_imatrix=has_imatrix)
    yield from _some("note", report.notes, None if everything else _NOTES_SHOWN)
    yield from _of_the_file(report, is_bare=is_bare)


@click.command()
@click.argument("model")
@click.option("--source", help="The model or array that MODEL was made from.")
@options.base
@click.option("--type", help="The type of bare blocks, if it is not Q8_0.")
@click.option("--imatrix", metavar="FILE", help="The importance matrix that MODEL was made with.")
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
@options.threads
@options.as_json
def verify(model: str, everything: bool, as_json: bool, **arguments: Any) -> None:
    """Prove a GGUF model sound. Exits with 1 on a failure, and 2 if there is no verdict.

    Alone, it checks the structure, that every value is finite, that the file has no holes, and
    that it does not contradict itself. With --source, it works out what every tensor and key should
    be, and fails any difference that is not shown to be harmless. If the source is an npy file,
    MODEL can be a file of bare blocks.
    """
    for name in ("require_exact", "imatrix", "tensors_only"):
        if arguments[name] and arguments["source"] is None:
            raise click.UsageError(f"--{name.replace('_', '-')} needs --source.")
    from q8codec.verify.model import NOT_GGUF, verify_model

    with progress_bar("verifying") as progress:
        report = verify_model(model, **arguments, progress=progress)
    unchecked = sum(tensor.status == "unchecked" for tensor in report.tensors)
    if report.ok:
        verdict, status = "OK, for the tensors only" if arguments["tensors_only"] else "OK", 0
    elif unchecked == len(report.failures):
        verdict, status = "NO VERDICT", options.COULD_NOT_RUN
    else:
        verdict, status = "FAILED", options.CHECK_FAILED
    if as_json:
        show_json(vars(report) | {"diagnosis": report.explain()})
    else:
        is_bare = NOT_GGUF in report.ggml_objections
        show(
            *_lines(
                report,
                is_bare=is_bare,
                has_imatrix=bool(arguments["imatrix"]),
                everything=everything,
            ),
            verdict,
        )
    if status:
        raise click.exceptions.Exit(status)
