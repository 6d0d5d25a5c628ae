"""`q8 quantize` and `q8 dequantize`."""

import os
import re
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import click

from q8codec.cli import options
from q8codec.cli.terminal import (
    counted,
    progress_bar,
    shape_text,
    show,
    show_json,
    size_text,
    table,
    tell,
)

if TYPE_CHECKING:
    from q8codec.models.summary import Summary, TensorSummary

_LLAMA_TYPE = re.compile(r"(?i)[IT]?Q\d_\w{1,4}|B?F(16|32)")
_NAMED = 3


def _groups(summary: "Summary", verb: str) -> list[list[str]]:
    groups: dict[str | None, list[TensorSummary]] = defaultdict(list)
    for tensor in summary.tensors:
        groups[tensor.kept].append(tensor)
    rows = []
    for reason, tensors in sorted(groups.items(), key=lambda group: group[0] or ""):
        before, after = sum(t.source_bytes for t in tensors), sum(t.bytes for t in tensors)
        types = {f"{t.source_type} -> {t.type}" for t in tensors if t.source_type != t.type}
        detail = ", ".join(sorted(types))
        if reason:
            names = ", ".join(t.name for t in tensors[:_NAMED]) + ", ..." * (len(tensors) > _NAMED)
            detail = f"{reason}{f' ({detail})' if detail else ''}: {names}"
        sizes = size_text(before) + f" -> {size_text(after)}" * (before != after)
        rows.append(["kept" if reason else verb, counted(len(tensors), "tensor"), sizes, detail])
    return rows


def _report(summary: "Summary", verb: str, as_json: bool, dry_run: bool = False) -> None:
    if as_json:
        show_json(summary)
        return
    if dry_run:
        rows = [
            [t.name, shape_text(t.shape), t.source_type, t.type, t.kept or ""]
            for t in summary.tensors
        ]
        show(*table([["tensor", "shape", "from", "to", "kept because"], *rows], "<><<<"), "")
    first, *others = summary.outputs
    files = f"{first}" + f" and {counted(len(others), 'more shard')}" * bool(others)
    show(
        *table(_groups(summary, verb), "<><<"),
        f"{'would write' if dry_run else 'wrote'} {files}: {size_text(summary.bytes)},"
        f" {summary.bytes / summary.source_bytes:.0%} of the source",
    )
    for note in summary.notes:
        tell(f"note: {note}")


def _llama_arguments(source: str, words: list[str], dry_run: bool) -> tuple[str, int | None]:
    """DEST and a thread count, from llama-quantize's `[DEST] TYPE [THREADS]` or a plain DEST."""
    if not words and not dry_run:
        raise click.UsageError("Missing argument 'DEST'.")
    if not words or _LLAMA_TYPE.fullmatch(words[0]):
        folder = "" if "://" in source else os.path.dirname(source)
        words = [os.path.join(folder, "ggml-model-Q8_0.gguf"), *words]
    dest, kind, *rest = words if words[1:] else [*words, "Q8_0"]
    if kind.upper() not in ("Q8_0", "7"):
        raise click.UsageError(f"q8 writes only Q8_0, not {kind!r}.")
    if rest[1:] or not all(word.isdecimal() for word in rest):
        raise click.UsageError(f"Only a thread count may follow Q8_0, not {' '.join(rest)!r}.")
    return dest, int(rest[0]) if rest else None


@click.command()
@click.argument("source")
@click.argument("words", nargs=-1, metavar="DEST [Q8_0]")
@click.option(
    "--keep",
    multiple=True,
    metavar="PATTERN",
    help="Leave matching tensors as they are, such as 'blk.0.*'. May be repeated.",
)
@click.option("--leave-output-tensor", is_flag=True, help="Leave output.weight as it is.")
@click.option("--keep-split", is_flag=True, help="Write one shard for each of the source's.")
@click.option("--dry-run", is_flag=True, help="List what would be done, and write nothing.")
@options.method
@options.threads
@options.force
@options.as_json
def quantize(source: str, words: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Quantize a model to a Q8_0 GGUF, as llama-quantize does.

    SOURCE is GGUF (single or split), safetensors (a file or a folder), npy or npz.
    """
    dest, threads = _llama_arguments(source, list(words), settings["dry_run"])
    settings["threads"] = settings["threads"] or threads or None
    settings["force"] |= not words  # a dry run that names no output replaces none
    from q8codec.models.quantize import quantize_model

    with progress_bar("quantizing") as progress:
        summary = quantize_model(source, dest, progress=progress, **settings)
    _report(summary, "packed", as_json, settings["dry_run"])


@click.command()
@click.argument("source")
@click.argument("dest")
@options.dtype
@click.option(
    "--tensor",
    "tensors",
    multiple=True,
    metavar="PATTERN",
    help="Write only matching tensors. May be repeated.",
)
@click.option(
    "--format", type=click.Choice(["safetensors", "gguf"]), help="Default: the ending of DEST."
)
@options.threads
@options.force
@options.as_json
def dequantize(
    source: str, dest: str, tensors: tuple[str, ...], as_json: bool, **settings: Any
) -> None:
    """Decode a GGUF model to safetensors or to an unquantized GGUF."""
    from q8codec.models.dequantize import dequantize_model

    with progress_bar("dequantizing") as progress:
        summary = dequantize_model(
            source, dest, tensors=tensors or None, progress=progress, **settings
        )
    _report(summary, "decoded", as_json)
