"""Options that several commands share."""

import click

CHECK_FAILED = 1

force = click.option("--force", "-f", is_flag=True, help="Replace an existing output.")
as_json = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
threads = click.option("--threads", type=int, metavar="N", help="Default: as many as pay.")
method = click.option(
    "--method",
    type=click.Choice(["reference", "refined"]),
    default="reference",
    show_default=True,
    help="reference gives llama.cpp's bytes; refined gives ordinary Q8_0 with less error.",
)
dtype = click.option(
    "--dtype",
    type=click.Choice(
        ["f32", "f16", "bf16", "float32", "float16", "bfloat16"], case_sensitive=False
    ),
    metavar="f32|f16|bf16",
    default="f32",
    show_default=True,
    help="The type of the decoded values.",
)
