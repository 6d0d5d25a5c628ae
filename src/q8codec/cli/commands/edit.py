"""`q8 edit`."""

from typing import Any

import click

from q8codec.cli import options
from q8codec.cli.summary import show_outputs
from q8codec.cli.terminal import progress_bar, show_json


@click.command()
@click.argument("source")
@click.argument("dest")
@options.keys
@click.option(
    "--delete", multiple=True, metavar="KEY", help="Remove a key, or those that match a pattern."
)
@options.remote
@options.writing_a_model
def edit(source: str, dest: str, as_json: bool, **settings: Any) -> None:
    """Change a GGUF model's metadata, split it, or merge its shards.

    The tensors are copied untouched. A key keeps its type, and a value that does not fit is
    refused. --set, --set-file and --delete may be repeated.
    """
    from q8codec.models.edit import edit_model

    with progress_bar("copying") as progress:
        summary = edit_model(source, dest, progress=progress, **settings)
    if as_json:
        show_json(summary)
    else:
        show_outputs(summary, settings["dry_run"])
