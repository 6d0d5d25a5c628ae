"""Prints what a command wrote, or in a dry run would write."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from q8codec.cli.terminal import shape_text, show, show_json, size_text, table, tell
from q8codec.phrases import counted, some_of

if TYPE_CHECKING:
    from q8codec.writing.summary import Summary, TensorSummary


def _sizes(tensors: "Sequence[TensorSummary]") -> list[str]:
    before, after = sum(t.source_bytes for t in tensors), sum(t.bytes for t in tensors)
    change = size_text(before) + f" -> {size_text(after)}" * (before != after)
    return [counted(len(tensors), "tensor"), change]


def _groups(summary: "Summary", verb: str) -> Iterator[list[str]]:
    """A row for each type that was made, and for each reason to keep a tensor."""
    groups: dict[tuple[str, str], list[TensorSummary]] = defaultdict(list)
    for tensor in summary.tensors:
        groups[(tensor.kept, "") if tensor.kept else ("", tensor.type)].append(tensor)
    for (reason, _), tensors in sorted(groups.items()):
        types = {f"{t.source_type} -> {t.type}" for t in tensors if t.source_type != t.type}
        detail = ", ".join(sorted(types))
        if reason:
            names = some_of([tensor.name for tensor in tensors], spell=str)
            detail = f"{reason}{f' ({detail})' if detail else ''}: {names}"
        yield ["kept" if reason else verb, *_sizes(tensors), detail]


def bits_per_weight(summary: "Summary") -> float:
    values = sum(math.prod(tensor.shape) for tensor in summary.tensors)
    return 8 * sum(tensor.bytes for tensor in summary.tensors) / max(values, 1)


def show_tensors(summary: "Summary") -> None:
    rows = [
        [t.name, shape_text(t.shape), t.source_type, t.type, t.kept or ""] for t in summary.tensors
    ]
    show(*table([["tensor", "shape", "from", "to", "kept because"], *rows], "<><<<"), "")


def _files(summary: "Summary") -> str:
    first, *others = summary.outputs
    return f"{first} and {counted(len(others), 'more shard')}" if others else str(first)


def _show_notes(summary: "Summary") -> None:
    for note in summary.notes:
        tell(f"note: {note}")


def _show_types(summary: "Summary", dry_run: bool, everything: bool) -> None:
    rows = [["type", "size", "bits a weight", "file"]]
    for name, each in summary.by_type.items():
        if everything:
            show(f"{name}:")
            show_tensors(each)
        rows.append([name, size_text(each.bytes), f"{bits_per_weight(each):.2f}", _files(each)])
    show(*table(rows, "<>><"))
    files = counted(len(summary.outputs), "file")
    show(f"{'would write' if dry_run else 'wrote'} {files}: {size_text(summary.bytes)}")
    _show_notes(summary)


def show_summary(
    summary: "Summary", verb: str, as_json: bool, dry_run: bool = False, everything: bool = False
) -> None:
    if as_json:
        show_json(summary)
        return
    if summary.by_type:
        _show_types(summary, dry_run, everything)
        return
    if everything:
        show_tensors(summary)
    total = ["in all", *_sizes(summary.tensors), f"{bits_per_weight(summary):.2f} bits a weight"]
    show(*table([*_groups(summary, verb), total], "<><<"))
    show_outputs(summary, dry_run)


def show_outputs(summary: "Summary", dry_run: bool) -> None:
    show(
        f"{'would write' if dry_run else 'wrote'} {_files(summary)}: {size_text(summary.bytes)},"
        f" {summary.bytes / summary.source_bytes:.0%} of the source",
    )
    _show_notes(summary)


def show_array(dest: str, shape: tuple[int, ...], as_json: bool, dry_run: bool, text: str) -> None:
    if as_json:
        show_json({"output": dest, "shape": shape})
    else:
        what = text.format(",".join(map(str, shape)))
        show(f"{'would write' if dry_run else 'wrote'} {dest}: {what}")
