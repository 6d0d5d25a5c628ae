"""`q8 diff`."""

from bisect import bisect
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from q8codec.cli import options
from q8codec.cli.terminal import (
    ERROR_HEADS,
    error_cells,
    first_lines,
    progress_bar,
    shape_text,
    show,
    show_json,
    table,
)
from q8codec.phrases import counted

if TYPE_CHECKING:
    from q8codec.verify.diff.report import DiffReport, TensorDiff

_SCREEN = 24  # lines


def _some(lines: list[str], most: int | None, noun: str) -> Iterator[str]:
    if lines:
        yield from first_lines(lines, most, noun)
        yield ""


def _types_text(tensor: "TensorDiff") -> str:
    return " -> ".join(dict.fromkeys(tensor.types))


def _unmeasured_text(tensor: "TensorDiff") -> str:
    shapes = " -> ".join(map(shape_text, dict.fromkeys(tensor.shapes)))
    return f"tensor {tensor.name!r} ({_types_text(tensor)}, {shapes}): {tensor.detail}"


def _lines(report: "DiffReport", a: str, b: str, most: int | None) -> Iterator[str]:
    yield from _some([str(change) for change in report.metadata], most, "key")
    for model, names in [(a, report.only_in_a), (b, report.only_in_b)]:
        yield from _some([f"tensor {name!r} is only in {model}" for name in names], most, "tensor")
    yield from _some([_unmeasured_text(t) for t in report.tensors if not t.error], most, "tensor")
    if report.total:
        rows = [[t.name, _types_text(t), *error_cells(t.error)] for t in report.tensors if t.error]
        head, *lines = table([["tensor, worst first", "type", *ERROR_HEADS], *rows], "<<>>>")
        yield from (head, *_some(lines, most, "tensor"))
        kinds = [[k.kind, f"{k.tensors:,}", *error_cells(k.error)] for k in report.kinds]
        total = ["all of these", f"{len(rows):,}", *error_cells(report.total)]
        head, *lines, last = table([["kind", "tensors", *ERROR_HEADS], *kinds, total], "<>>>>")
        yield from (head, *list(_some(lines, most, "kind"))[:-1], last, "")
    yield from (f"note: {note}" for note in report.notes)
    counts = {
        "identical": len(report.identical),
        "different": len(report.tensors),
        "in only one model": len(report.only_in_a) + len(report.only_in_b),
    }
    parts = [f"{counted(count, 'tensor')} {what}" for what, count in counts.items() if count]
    yield ", ".join([*parts, f"{counted(len(report.metadata), 'metadata key')} different"])
    yield "SAME" if report.same else "DIFFERENT"


def _on_one_screen(report: "DiffReport", a: str, b: str) -> Iterator[str]:
    """With as much of each list as fits, and at least its first item."""
    lengths = range(1, _SCREEN)
    most = bisect(lengths, _SCREEN, key=lambda most: len(list(_lines(report, a, b, most))))
    return _lines(report, a, b, max(most, 1))


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--all", "show_all", is_flag=True, help="List every difference.")
@options.base
@options.remote
@options.threads
@options.as_json
def diff(
    a: str,
    b: str,
    base: str | None,
    show_all: bool,
    remote: bool,
    threads: int | None,
    as_json: bool,
) -> None:
    """Compare two models. Exits with 1 if they differ.

    It lists the metadata that differs and the tensors that only one has. For the rest it gives
    the error of B against A, worst first, with totals for each kind of tensor.
    """
    from q8codec.verify.diff.models import diff_models

    with progress_bar("comparing") as progress:
        report = diff_models(a, b, base=base, remote=remote, threads=threads, progress=progress)
    if as_json:
        show_json(report)
    else:
        show(*(_lines(report, a, b, None) if show_all else _on_one_screen(report, a, b)))
    if not report.same:
        raise click.exceptions.Exit(options.CHECK_FAILED)
