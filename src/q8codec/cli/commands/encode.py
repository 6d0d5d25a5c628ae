"""`q8 encode`."""

from typing import Any

import click

from q8codec.cli import options
from q8codec.cli.summary import show_array
from q8codec.cli.terminal import progress_bar


@click.command()
@click.argument("source")
@click.argument("dest")
@click.option("--pad", is_flag=True, help="Zero-fill each row to a multiple of 32.")
@options.method
@options.threads
@options.force
@options.as_json
def encode(source: str, dest: str, as_json: bool, **settings: Any) -> None:
    """Encode an npy file as bare Q8_0 blocks."""
    from q8codec.models.raw import encode_file

    with progress_bar("encoding") as progress:
        shape = encode_file(source, dest, progress=progress, **settings)
    show_array(dest, shape, as_json, "Q8_0 blocks; decode them with --shape {}")
