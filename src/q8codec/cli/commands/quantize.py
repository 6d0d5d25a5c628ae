"""`q8 quantize`."""

import os
import re
from typing import Any

import click

from q8codec.cli import options
from q8codec.cli.summary import show_summary
from q8codec.cli.terminal import progress_bar

# llama-quantize takes a type by its name or by its number.
_TYPE = r"([IT]?Q\d_(\w{1,4}|0_\d_\d)|B?F(16|32)|(MX|NV)FP4(_MOE)?|F8_E4M3|COPY|\d+)"
_TYPES = re.compile(rf"{_TYPE}(,\s*{_TYPE})*", re.IGNORECASE)


def _llama_arguments(
    source: str, words: list[str], dry_run: bool
) -> tuple[str, str | None, int | None]:
    """DEST, TYPE and a thread count, from llama-quantize's `[DEST] TYPE [THREADS]` or a DEST."""
    if not words and not dry_run:
        raise click.UsageError("Name the file to write, such as model-q8.gguf, after SOURCE.")
    dest = words.pop(0) if words and not _TYPES.fullmatch(words[0]) else None
    kind = words.pop(0) if words else None
    if words[1:] or not all(word.isdecimal() for word in words):
        raise click.UsageError(
            f"Only a thread count may follow {kind}, not {' '.join(words)!r}."
            " Several types take commas between them, and no spaces."
        )
    folder = "" if "://" in source else os.path.dirname(source)
    dest = dest or os.path.join(folder, f"ggml-model-{'{FTYPE}' if kind else 'Q8_0'}.gguf")
    # To llama-quantize, 0 threads means as many as there are.
    return dest, kind, int(words[0]) or None if words else None


class _LikeLlamaQuantize(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A negative thread count means the same as 0, but click would take it for an option."""
        args = [
            "0" if re.fullmatch(r"-\d+", word) and _TYPES.fullmatch(before) else word
            for before, word in zip(["", *args], args, strict=False)
        ]
        return super().parse_args(ctx, args)


@click.command(cls=_LikeLlamaQuantize)
@click.argument("source")
@click.argument("words", nargs=-1, metavar="[DEST] [TYPE] [THREADS]")
@options.recipe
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
# llama-quantize's limit on its memory. Ours is small whatever the model.
@click.option("--max-buffer-size", type=click.IntRange(1), hidden=True, expose_value=False)
@options.remote
@options.writing_a_model
@options.every_tensor
def quantize(
    source: str, words: tuple[str, ...], as_json: bool, everything: bool, **settings: Any
) -> None:
    """Quantize a model to a GGUF, as llama-quantize does.

    SOURCE is GGUF (single or split), safetensors (a file or a folder), npy or npz.

    TYPE is Q8_0, the default, or any other that llama-quantize takes, such as Q6_K, Q4_K_M,
    IQ2_M or BF16. Several, as in Q8_0,Q4_K_M, need {FTYPE} in DEST.
    """
    dest, kind, threads = _llama_arguments(source, list(words), settings["dry_run"])
    if kind and settings["like"]:
        raise click.UsageError("--like chooses the types, so give no TYPE with it.")
    if settings["threads"] is None:
        settings["threads"] = threads
    settings["force"] |= not words  # a dry run that names no output replaces none
    from q8codec.models.quantize import quantize_model

    with progress_bar("quantizing") as progress:
        summary = quantize_model(source, dest, type=kind, progress=progress, **settings)
    show_summary(summary, "packed", as_json, settings["dry_run"], everything)
