"""`q8 verify`."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from q8codec.cli import options
from q8codec.cli.terminal import (
    ERROR_HEADS,
    counted,
    error_cells,
    progress_bar,
    show,
    show_json,
    table,
)

if TYPE_CHECKING:
    from q8codec.models.verify import VerifyReport

_MEANINGS = {
    "exact": "within the bound, and the bytes of llama.cpp's reference",
    "within bound": "within the bound, but not the reference's bytes: rounded differently",
    "equal": "equal to the source",
    "finite": "finite",
    "unchecked": "not checked: a type that cannot be decoded, here or in the source",
    "failed": "failed",
}


def _lines(report: "VerifyReport") -> Iterator[str]:
    rows = [
        [t.name, *error_cells(c), f"{c.differing_blocks:,}", t.status]
        for t in report.tensors
        if (c := t.check) is not None
    ]
    if rows:
        heads = ["tensor", *ERROR_HEADS, "blocks differing", "result"]
        yield from (*table([heads, *rows], "<>>>><"), "")
    for status, count in Counter(tensor.status for tensor in report.tensors).most_common():
        yield f"{counted(count, 'tensor')} {_MEANINGS[status]}"
    if unlike := next((t for t in report.tensors if t.status == "within bound"), None):
        yield f"first difference: tensor {unlike.name!r}, {unlike.detail}"
    if report.ggml_loads:
        yield "stock ggml would load this model"
    yield from (f"stock ggml would not load this model: {why}" for why in report.ggml_objections)
    yield from (f"failure: {failure}" for failure in report.failures)


@click.command()
@click.argument("model")
@click.option("--source", help="The model that MODEL was quantized from.")
@click.option(
    "--require-exact", is_flag=True, help="Also fail unless every block has the reference's bytes."
)
@click.option("--require-ggml", is_flag=True, help="Also fail unless stock ggml would load it.")
@options.threads
@options.as_json
def verify(
    model: str,
    source: str | None,
    require_exact: bool,
    require_ggml: bool,
    threads: int | None,
    as_json: bool,
) -> None:
    """Check a GGUF model's structure and values. Exits with 1 on a failure.

    With --source, every value is held against the error bound, and every block against the bytes
    of llama.cpp's reference.
    """
    if require_exact and not source:
        raise click.UsageError("--require-exact needs --source.")
    from dataclasses import replace

    from q8codec.models.verify import verify_model

    with progress_bar("verifying") as progress:
        report = verify_model(model, source, threads=threads, progress=progress)
    unmet = {
        "--require-exact is not met": require_exact and not report.exact,
        "--require-ggml is not met": require_ggml and not report.ggml_loads,
    }
    if report.ok and any(unmet.values()):
        report = replace(report, ok=False, failures=[text for text in unmet if unmet[text]])
    if as_json:
        show_json(report)
    else:
        show(*_lines(report), "OK" if report.ok else "FAILED")
    if not report.ok:
        raise click.exceptions.Exit(options.CHECK_FAILED)
