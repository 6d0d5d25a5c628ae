"""`q8 convert`."""

import re
from typing import Any

import click

from q8codec.cli import options
from q8codec.cli.summary import show_summary
from q8codec.cli.terminal import progress_bar


@click.command()
@click.argument("source")
@click.argument("dest", required=False, metavar="DEST")
@click.option(
    "--dtype",
    "--type",
    metavar="TYPE",
    help="q8_0 (the default), a mix such as q4_k_m, bf16, f16 or f32. Several, with commas"
    " between, need {FTYPE} in DEST.",
)
@options.base
@click.option(
    "--as-adapter",
    is_flag=True,
    help="Do not merge an adapter, but write the small file for llama.cpp's --lora.",
)
@click.option(
    "--no-draft",
    "draft",
    flag_value=False,
    default=True,
    help="Leave out Qwen3.5's layer for speculative decoding, which older llama.cpp cannot load.",
)
@options.recipe
@options.remote
@options.writing_a_model
@options.every_tensor
def convert(
    source: str, dest: str | None, as_json: bool, everything: bool, **settings: Any
) -> None:
    """Convert a Hugging Face model to a GGUF that llama.cpp runs.

    SOURCE is a folder as transformers saves it, or hf://owner/name. A LoRA adapter
    as PEFT saves it is merged into its base. Only --dry-run does without DEST.
    """
    if dest is None:
        if not settings["dry_run"]:
            raise click.UsageError("Name the file to write, such as model.gguf, after SOURCE.")
        dest = "model-{FTYPE}.gguf" if "," in (settings["dtype"] or "") else "model.gguf"
        settings["force"] = True  # a dry run that names no output replaces none
    from q8codec.convert.model import convert_model

    with progress_bar("converting") as progress:
        summary = convert_model(source, dest, progress=progress, **settings)
    verb = "stored" if re.fullmatch(r"(?i)b?f(loat)?\d+", settings["dtype"] or "") else "packed"
    show_summary(summary, verb, as_json, settings["dry_run"], everything)
