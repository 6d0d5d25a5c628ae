"""`q8 inspect`."""

from collections.abc import Iterator
from typing import Any

import click

from q8codec.cli import options
from q8codec.cli.terminal import shape_text, show, show_json, show_raw, size_text, table
from q8codec.phrases import counted

_VALUE_WIDTH = 80
_PER_LINE = 8
_CELLS = {"bytes": ("2", 34), "values": ("11.5g", _PER_LINE)}  # the format, and how many to a line


def _sizes(facts: dict[str, Any]) -> list[str]:
    bits = facts["bits_per_weight"]
    return [size_text(facts["bytes"]), "-" if bits is None else f"{bits:.2f}"]


def _entry_row(key: str, entry: dict[str, Any]) -> list[str]:
    value, kind = entry["value"], entry["type"].replace("[]", f"[{entry.get('length')}]")
    text = f"{value:.7g}" if kind == "F32" else repr(value)
    cut = len(text) > _VALUE_WIDTH or entry.get("length", 0) > len(
        value if "length" in entry else ()
    )
    return [key, kind, text[:_VALUE_WIDTH].removesuffix("]") + " ..." if cut else text]


def _tensor_table(tensors: list[dict[str, Any]]) -> list[str]:
    rows = [
        [t["name"], t["type"], shape_text(t["shape"]), *_sizes(t), t["offset"] or "-"]
        for t in tensors
    ]
    return table([["tensor", "type", "shape", "size", "bits/weight", "offset"], *rows], "<<>>>>")


def _model_lines(facts: dict[str, Any]) -> Iterator[str]:
    version = f" version {facts['version']}" if facts["version"] else ""
    order = ", big-endian" if facts["big_endian"] else ""
    yield f"{facts['format']}{version}{order}, {counted(len(facts['files']), 'file')}"
    if facts["metadata"]:
        rows = [_entry_row(key, entry) for key, entry in facts["metadata"].items()]
        yield from ("", *table([["key", "type", "value"], *rows], "<<<"))
    yield from ("", *_tensor_table(facts["tensors"]), "")
    totals = [*facts["types"].items(), ("all", facts["total"])]
    rows = [[kind, f"{t['tensors']:,}", f"{t['values']:,}", *_sizes(t)] for kind, t in totals]
    yield from table([["type", "tensors", "values", "size", "bits/weight"], *rows], "<>>>>")


def _tensor_lines(facts: dict[str, Any]) -> Iterator[str]:
    yield from _tensor_table([facts])
    if scales := facts.get("scales"):
        rows = [
            [name.replace("_", " "), f"{value:,}" if isinstance(value, int) else f"{value:.4g}"]
            for name, value in scales.items()
        ]
        yield from ("", *table([["scales", ""], *rows], "<>"))
    if block := facts.get("block"):
        yield from ("", *_block_lines(block))


def _block_lines(block: dict[str, Any]) -> Iterator[str]:
    fields = dict(block, bytes=block["bytes"].split())
    yield f"block {fields.pop('number')}, from {fields.pop('starts_at')}"
    width = max(map(len, fields))
    for label, field in fields.items():
        if not isinstance(field, list):
            yield f"{label:{width}} {field}"
            continue
        form, per_line = _CELLS.get(label, ("11", _PER_LINE))
        for start in range(0, len(field), per_line):
            cells = (format(item, form) for item in field[start : start + per_line])
            yield f"{label if not start else '':{width}} {' '.join(cells)}"


@click.command()
@click.argument("source")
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
@options.as_json
def inspect(
    source: str, name: str | None, block: int | None, key: str | None, raw: bool, as_json: bool
) -> None:
    """List a model's metadata, tensors and types, or look into one tensor."""
    if block is not None and name is None:
        raise click.UsageError("--block needs --tensor.")
    from q8codec.files.source import unknown_name

    if raw and (key is None or as_json):
        raise click.UsageError("--raw needs --key, and does not go with --json.")
    from q8codec.files.opening import open_model
    from q8codec.models import describe

    with open_model(source) as model:
        if key is not None:
            if key not in model.metadata:
                raise unknown_name("metadata key", key, model.metadata)
            value = model.metadata[key]
            (show_raw if raw and isinstance(value, str) else show_json)(value)
            return
        if name is None:
            facts, lines = describe.describe_model(model), _model_lines
        else:
            tensor = model.tensors[name]
            facts, lines = describe.describe_tensor(tensor), _tensor_lines
            if block is not None:
                facts["block"] = describe.describe_block(tensor, block)
            elif scales := describe.describe_scales(tensor):
                facts["scales"] = scales
    if as_json:
        show_json(facts)
    else:
        show(*lines(facts))
