"""`q8 verify`."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from q8codec.cli import options
from q8codec.cli.terminal import (
    ERROR_HEADS,
    error_cells,
    progress_bar,
    show,
    show_json,
    table,
)
from q8codec.phrases import counted

if TYPE_CHECKING:
    from q8codec.verify.report import VerifyReport

_MEANINGS = {
    "exact": "within the bound, and the bytes of llama.cpp's reference",
    "within bound": "within the bound, but not the reference's bytes",
    "above floor": "above the type's floor of SNR, as a whole and in every region",
    "equal": "equal to the source",
    "close": "computed from the source, and equal but for rounding",
    "finite": "finite; with no source, nothing more is known of the values",
    "unchecked": "not checked: a type that cannot be decoded, here or in the source",
    "failed": "failed",
}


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


def _lines(report: "VerifyReport", *, is_bare: bool) -> Iterator[str]:
    yield from _table(report)
    yield from (f"note: {note}" for note in report.notes)
    for status, count in Counter(tensor.status for tensor in report.tensors).most_common():
        yield f"{counted(count, 'tensor')} {_MEANINGS[status]}"
    if unlike := next((t for t in report.tensors if t.status == "within bound"), None):
        yield f"first difference: tensor {unlike.name!r}, {unlike.detail}"
    if diagnosis := report.explain():
        yield f"diagnosis: {diagnosis}"
    if report.matching_keys is not None:
        yield f"{counted(report.matching_keys, 'metadata key')} in agreement with the source"
    elif report.ggml_loads:
        yield "the metadata was not compared with a source's"
    if not is_bare:
        yield from (f"ggml would not read the container: {why}" for why in report.ggml_objections)
    if report.ggml_loads:
        untested = "" if report.llama_cpp_objections else "; the model was not run"
        yield f"ggml would read the container{untested}"
    yield from (f"llama.cpp will not run it: {why}" for why in report.llama_cpp_objections)
    yield from (f"failure: {failure}" for failure in report.failures)


@click.command()
@click.argument("model")
@click.option("--source", help="The model or array that MODEL was made from.")
@options.base
@click.option(
    "--require-exact",
    is_flag=True,
    help="Also fail unless every tensor has the reference's bytes or equals its source.",
)
@click.option(
    "--require-ggml", is_flag=True, help="Also fail unless ggml would read the container."
)
@options.threads
@options.as_json
def verify(
    model: str,
    source: str | None,
    base: str | None,
    require_exact: bool,
    require_ggml: bool,
    threads: int | None,
    as_json: bool,
) -> None:
    """Prove a GGUF model sound. Exits with 1 on a failure.

    Alone, it checks the structure, that every value is finite, and that the file has no holes.
    With --source, it holds every tensor and the metadata against the source, and every Q8_0 block
    against the bytes of llama.cpp's reference. If the source is an npy file, MODEL can be a file of
    bare Q8_0 blocks.
    """
    if require_exact and source is None:
        raise click.UsageError("--require-exact needs --source.")
    from q8codec.verify.model import NOT_GGUF, verify_model

    with progress_bar("verifying") as progress:
        report = verify_model(
            model,
            source,
            base=base,
            require_exact=require_exact,
            require_ggml=require_ggml,
            threads=threads,
            progress=progress,
        )
    if as_json:
        show_json(vars(report) | {"diagnosis": report.explain()})
    else:
        lines = _lines(report, is_bare=NOT_GGUF in report.ggml_objections)
        show(*lines, "OK" if report.ok else "FAILED")
    if not report.ok:
        raise click.exceptions.Exit(options.CHECK_FAILED)
