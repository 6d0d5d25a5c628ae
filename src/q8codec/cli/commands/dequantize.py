"""`q8 dequantize`."""

from typing import Any

import click
from click.core import ParameterSource

from q8codec.cli import options
from q8codec.cli.summary import show_summary
from q8codec.cli.terminal import progress_bar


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
    "--format",
    type=click.Choice(["safetensors", "gguf", "npy"]),
    help="By default, the ending of DEST decides.",
)
@options.remote
@options.writing_a_model
@options.every_tensor
def dequantize(
    source: str,
    dest: str,
    tensors: tuple[str, ...],
    as_json: bool,
    everything: bool,
    **settings: Any,
) -> None:
    """Decode a GGUF model to floats.

    DEST is a .safetensors or .gguf file, or an .npy file for one --tensor.
    """
    from q8codec.models.dequantize import dequantize_model

    if click.get_current_context().get_parameter_source("dtype") is ParameterSource.DEFAULT:
        settings["dtype"] = None
    with progress_bar("dequantizing") as progress:
        summary = dequantize_model(
            source, dest, tensors=tensors or None, progress=progress, **settings
        )
    show_summary(summary, "decoded", as_json, settings["dry_run"], everything)
