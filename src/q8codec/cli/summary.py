"""Prints what a command wrote, or in a dry run would write."""

from collections import defaultdict
from typing import TYPE_CHECKING

from q8codec.cli.terminal import shape_text, show, show_json, size_text, table, tell
from q8codec.phrases import counted

if TYPE_CHECKING:
    from q8codec.writing.summary import Summary, TensorSummary

_NAMED = 3


def _groups(summary: "Summary", verb: str) -> list[list[str]]:
    groups: dict[tuple[str, str], list[TensorSummary]] = defaultdict(list)
    for tensor in summary.tensors:
        groups[(tensor.kept, "") if tensor.kept else ("", tensor.type)].append(tensor)
    rows = []
    for (reason, _), tensors in sorted(groups.items()):
        before, after = sum(t.source_bytes for t in tensors), sum(t.bytes for t in tensors)
        types = {f"{t.source_type} -> {t.type}" for t in tensors if t.source_type != t.type}
        detail = ", ".join(sorted(types))
        if reason:
            names = ", ".join(t.name for t in tensors[:_NAMED]) + ", ..." * (len(tensors) > _NAMED)
            detail = f"{reason}{f' ({detail})' if detail else ''}: {names}"
        sizes = size_text(before) + f" -> {size_text(after)}" * (before != after)
        rows.append(["kept" if reason else verb, counted(len(tensors), "tensor"), sizes, detail])
    return rows


def show_summary(summary: "Summary", verb: str, as_json: bool, dry_run: bool = False) -> None:
    if as_json:
        show_json(summary)
        return
    if dry_run:
        rows = [
            [t.name, shape_text(t.shape), t.source_type, t.type, t.kept or ""]
            for t in summary.tensors
        ]
        show(*table([["tensor", "shape", "from", "to", "kept because"], *rows], "<><<<"), "")
    show(*table(_groups(summary, verb), "<><<"))
    show_outputs(summary, dry_run)


def show_outputs(summary: "Summary", dry_run: bool) -> None:
    first, *others = summary.outputs
    files = f"{first} and {counted(len(others), 'more shard')}" if others else first
    show(
        f"{'would write' if dry_run else 'wrote'} {files}: {size_text(summary.bytes)},"
        f" {summary.bytes / summary.source_bytes:.0%} of the source",
    )
    for note in summary.notes:
        tell(f"note: {note}")


def show_array(dest: str, shape: tuple[int, ...], as_json: bool, dry_run: bool, text: str) -> None:
    if as_json:
        show_json({"output": dest, "shape": shape})
    else:
        what = text.format(",".join(map(str, shape)))
        show(f"{'would write' if dry_run else 'wrote'} {dest}: {what}")
