"""`q8 decode`."""

import re
from typing import Any

import click

from q8codec.cli import options
from q8codec.cli.summary import show_array
from q8codec.cli.terminal import progress_bar


def _parse_shape(_context: object, _parameter: object, text: str | None) -> list[int] | None:
    if text is None:
        return None
    try:
        return [
            int(size)
            for size in re.split(r"\s*[,x\N{MULTIPLICATION SIGN}\s]\s*", text.strip("()[], "))
        ]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a shape such as 4096,768") from None


@click.command()
@click.argument("source")
@click.argument("dest")
@click.option(
    "--shape", callback=_parse_shape, help="Such as 4096,768 or -1,768. By default, one row."
)
@click.option(
    "--offset", type=click.IntRange(0), default=0, help="The byte where the blocks start."
)
@click.option("--type", default="Q8_0", show_default=True, help="The GGML type of the blocks.")
@options.dtype
@options.remote
@options.writing
def decode(
    source: str,
    dest: str,
    dry_run: bool,
    threads: int | None,
    force: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Decode bare blocks of any GGML type to an npy file."""
    from q8codec.models.raw import decode_file
    from q8codec.writing.destination import Destination

    with progress_bar("decoding") as progress:
        output = Destination(dest, None, dry_run, force, threads, progress, source=source)
        shape = decode_file(source, output, **settings)
    show_array(dest, shape, as_json, dry_run, f"{settings['dtype']} values of shape {{}}")
