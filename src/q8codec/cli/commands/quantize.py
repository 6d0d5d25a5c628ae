"""`q8 quantize`."""

import os
import re
from typing import Any

import click

from q8codec.cli import options
from q8codec.cli.summary import show_summary
from q8codec.cli.terminal import progress_bar, tell

# llama-quantize takes a type by its name or by its number.
_LLAMA_TYPE = re.compile(r"(?i)[IT]?Q\d_(\w{1,4}|0_\d_\d)|B?F(16|32)|(MX|NV)FP4(_MOE)?|COPY|\d+")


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
@options.keep
@click.option(
    "--pack",
    multiple=True,
    metavar="PATTERN",
    help="Pack matching tensors whatever their names, such as '*.lora_*'. May be repeated.",
)
@click.option(
    "--allow-requantize", is_flag=True, help="Also pack tensors of other quantized types."
)
@click.option("--leave-output-tensor", is_flag=True, help="Leave output.weight as it is.")
@click.option("--keep-split", is_flag=True, help="Write one shard for each of the source's.")
@options.dry_run
@options.method
@options.imatrix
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
    from q8codec.convert.hint import is_convertible
    from q8codec.models.quantize import quantize_model

    if is_convertible(source):
        tell("note: llama.cpp will not run this output; for one that it runs, use `q8 convert`")
    with progress_bar("quantizing") as progress:
        summary = quantize_model(source, dest, progress=progress, **settings)
    show_summary(summary, "packed", as_json, settings["dry_run"])
