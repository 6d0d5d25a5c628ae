"""`q8 inspect`."""

import click

from q8codec.cli import options
from q8codec.cli.inspect_report import model_lines, tensor_lines
from q8codec.cli.terminal import show, show_json, show_raw


@click.command()
@click.argument("source")
@click.option("--all", "everything", is_flag=True, help="Also list every key and every tensor.")
@click.option(
    "--tensor", "name", metavar="NAME", help="Show this tensor, and statistics of its scales."
)
@click.option(
    "--block",
    type=int,
    metavar="N",
    help="With --tensor: show one block's fields and values, counted from 0.",
)
@click.option("--key", help="Print this metadata value whole, as JSON.")
@click.option("--raw", is_flag=True, help="With --key: print text as it is, without quotes.")
@click.option("--remote", is_flag=True, hidden=True, expose_value=False)  # it always is
@options.as_json
def inspect(
    source: str,
    everything: bool,
    name: str | None,
    block: int | None,
    key: str | None,
    raw: bool,
    as_json: bool,
) -> None:
    """Say what a model is, or show a key, tensor or block."""
    if block is not None and name is None:
        raise click.UsageError("--block needs --tensor.")
    if raw and (key is None or as_json):
        raise click.UsageError("--raw needs --key, and cannot be used with --json.")
    from q8codec.files.opening import open_model
    from q8codec.files.source import unknown_name
    from q8codec.models import describe

    with open_model(source, remote=True) as model:
        if key is not None:
            if key not in model.metadata:
                raise unknown_name("metadata key", key, model.metadata)
            value = model.metadata[key]
            (show_raw if raw and isinstance(value, str) else show_json)(value)
            return
        if name is None:
            facts = describe.describe_model(model)
        else:
            tensor = model.tensors[name]
            facts = describe.describe_tensor(tensor)
            if block is not None:
                facts["block"] = describe.describe_block(tensor, block)
            elif scales := describe.describe_scales(tensor):
                facts["scales"] = scales
    if as_json:
        show_json(facts)
    else:
        show(*(model_lines(facts, everything) if name is None else tensor_lines(facts)))
