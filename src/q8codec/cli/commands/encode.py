"""`q8 encode`."""

from typing import Any

import click

from q8codec.cli import options
from q8codec.cli.summary import show_array
from q8codec.cli.terminal import progress_bar


@click.command()
@click.argument("source")
@click.argument("dest")
@click.option("--type", help="The GGML type of the blocks. By default, Q8_0.")
@click.option("--pad", is_flag=True, help="Zero-fill each row to whole blocks.")
@options.method
@click.option("--importance", metavar="NPY", help="How much an error costs in each column.")
@options.remote
@options.writing
def encode(
    source: str,
    dest: str,
    dry_run: bool,
    threads: int | None,
    force: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Encode an npy file as bare blocks of Q8_0 or another type."""
    from q8codec.models.raw import encode_file
    from q8codec.writing.destination import Destination
    from q8codec.writing.names import require_named_as

    if settings["type"] is None:
        settings["type"] = "Q8_0"
        require_named_as("Q8_0", dest, "as --type")
    with progress_bar("encoding") as progress:
        output = Destination(dest, None, dry_run, force, threads, progress, source=source)
        shape = encode_file(source, output, **settings)
    kind = settings["type"].upper()
    flags = "--shape {}" + f" --type {kind}" * (kind != "Q8_0")
    show_array(dest, shape, as_json, dry_run, f"{kind} blocks; decode them with {flags}")
