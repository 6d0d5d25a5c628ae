"""`q8 convert`."""

from typing import Any

import click

from q8codec.cli import options
from q8codec.cli.summary import show_summary
from q8codec.cli.terminal import progress_bar


@click.command()
@click.argument("source")
@click.argument("dest", required=False)
@click.option(
    "--dtype",
    type=click.Choice(["q8_0", "bf16", "f16", "f32"], case_sensitive=False),
    default="q8_0",
    show_default=True,
    help="The type of the matrices. llama-quantize and llama-imatrix take the last three.",
)
@options.keep
@options.split_size
@options.dry_run
@options.method
@options.imatrix
@options.threads
@options.force
@options.as_json
def convert(source: str, dest: str | None, as_json: bool, **settings: Any) -> None:
    """Convert a Hugging Face model to a GGUF that llama.cpp runs.

    SOURCE is a folder as transformers saves it, or hf://owner/name.
    """
    if dest is None:
        if not settings["dry_run"]:
            raise click.UsageError("Missing argument 'DEST'.")
        dest, settings["force"] = "model.gguf", True  # a dry run that names no output replaces none
    from q8codec.convert.model import convert_model

    with progress_bar("converting") as progress:
        summary = convert_model(source, dest, progress=progress, **settings)
    verb = "packed" if settings["dtype"] == "q8_0" else "stored"
    show_summary(summary, verb, as_json, settings["dry_run"])
