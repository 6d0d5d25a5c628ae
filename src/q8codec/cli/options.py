"""Options that several commands share."""

import click

CHECK_FAILED = 1

force = click.option("--force", "-f", is_flag=True, help="Replace an existing output.")
as_json = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
threads = click.option(
    "--threads", type=int, metavar="N", help="The number of threads. By default, up to 8."
)
dry_run = click.option(
    "--dry-run", is_flag=True, help="List what would be done, and write nothing."
)
keep = click.option(
    "--keep",
    multiple=True,
    metavar="PATTERN",
    help="Leave matching tensors unquantized, such as 'blk.0.*'. May be repeated.",
)
split_size = click.option(
    "--split-size", metavar="SIZE", help="Write shards of at most this size, such as 45G or 500M."
)
method = click.option(
    "--method",
    type=click.Choice(["reference", "refined"]),
    help="reference, the default, gives llama.cpp's bytes; refined gives Q8_0 with less error.",
)
imatrix = click.option(
    "--imatrix",
    metavar="FILE",
    help="Choose scales by this file from llama-imatrix, to keep closer to the source.",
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
