"""`q8 edit`."""

from typing import Any

import click

from q8codec.cli import options
from q8codec.cli.summary import show_outputs
from q8codec.cli.terminal import progress_bar, show_json


def _pairs(_context: object, _parameter: object, words: tuple[str, ...]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise click.BadParameter(f"{word!r} has no = between the key and its value")
        if key in pairs:
            raise click.BadParameter(f"the key {key!r} is set more than once")
        pairs[key] = value
    return pairs


@click.command()
@click.argument("source")
@click.argument("dest")
@click.option(
    "--set",
    "values",
    multiple=True,
    callback=_pairs,
    metavar="KEY=VALUE",
    help="Set a key. Write an array as JSON. KEY:TYPE=VALUE chooses the type of a new key.",
)
@click.option(
    "--set-file",
    multiple=True,
    callback=_pairs,
    metavar="KEY=PATH",
    help="Set a key to the text of a file, such as a chat template.",
)
@click.option(
    "--delete", multiple=True, metavar="KEY", help="Remove a key, or those that match a pattern."
)
@options.split_size
@options.dry_run
@options.threads
@options.force
@options.as_json
def edit(source: str, dest: str, values: dict[str, str], as_json: bool, **settings: Any) -> None:
    """Change a GGUF model's metadata, split it, or merge its shards.

    The tensors are copied untouched. A key keeps its type, and a value that does not fit is
    refused. --set, --set-file and --delete may be repeated.
    """
    from q8codec.files.gguf.fitting import Spelled
    from q8codec.models.edit import edit_model

    spelled = {key: Spelled(text) for key, text in values.items()}
    with progress_bar("copying") as progress:
        summary = edit_model(source, dest, set=spelled, progress=progress, **settings)
    if as_json:
        show_json(summary)
    else:
        show_outputs(summary, settings["dry_run"])
