"""What `q8 inspect` prints."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from q8codec.cli.terminal import shape_text, size_text, table
from q8codec.phrases import counted

if TYPE_CHECKING:
    from q8codec.models.overview import Overview

_SHORT_LIST = 4  # so many keys or tensors fit on the screen with the rest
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


def _joined(*parts: object) -> str:
    """Those of the parts that are known. Text from a file may be of any length."""
    return ", ".join(_shortened(str(part)) for part in parts if part)


def _shortened(text: str) -> str:
    return text if len(text) <= _VALUE_WIDTH else f"{text[:_VALUE_WIDTH]} ..."


def _file_rows(facts: dict[str, Any]) -> dict[str, str]:
    total, files = facts["total"], len(facts["files"])
    bits = total["bits_per_weight"]
    return {
        "format": _joined(
            facts["format"] + (f" version {facts['version']}" if facts["version"] else ""),
            facts["big_endian"] and "big-endian",
            files > 1 and counted(files, "file"),
        ),
        "size": _joined(
            size_text(facts["file_bytes"]),
            counted(total["values"], "weight"),
            bits and f"{bits:.2f} bits a weight",
        ),
    }


def _overview_rows(facts: dict[str, Any]) -> dict[str, str]:
    model: Overview | None = facts["overview"]
    if model is None:
        return _file_rows(facts)
    splitter = f" ({model.pre_tokenizer})" if model.pre_tokenizer else ""
    importances = _joined(
        model.has_importances and "used",
        model.imatrix_file and f"from {model.imatrix_file}",
        model.imatrix_dataset and f"measured on {model.imatrix_dataset}",
        model.is_balanced and "balanced",
    )
    templates = model.chat_templates
    return {
        "name": _joined(model.name),
        "kind": _joined(model.kind != "model" and model.kind),
        "architecture": _joined(
            model.architecture or "none",
            model.layers and counted(model.layers, "layer"),
            model.experts and counted(model.experts, "expert"),
        ),
        **_file_rows(facts),
        "file type": _joined(model.file_type),
        "context": _joined(model.context_length and counted(model.context_length, "token")),
        "tokenizer": _joined(
            f"{model.tokenizer or 'none'}{splitter}",
            model.tokens and counted(model.tokens, "token"),
        ),
        "chat template": "yes"
        if templates == ["default"]
        else _joined(", ".join(templates) or "none"),
        "importances": importances or "none recorded",
    }


def _type_table(facts: dict[str, Any]) -> list[str]:
    largest_first = sorted(facts["types"].items(), key=lambda item: -item[1]["bytes"])
    totals = [*largest_first, ("all", facts["total"])]
    rows = [[kind, f"{t['tensors']:,}", f"{t['values']:,}", *_sizes(t)] for kind, t in totals]
    return table([["type", "tensors", "values", "size", "bits/weight"], *rows], "<>>>>")


def model_lines(facts: dict[str, Any], everything: bool) -> Iterator[str]:
    """What the model is, its types, and then its keys and tensors if they are few or wanted."""
    yield from table([row for row in _overview_rows(facts).items() if row[1]], "<<")
    yield from ("", *_type_table(facts))
    keys, tensors, left_out = facts["metadata"], facts["tensors"], []
    if len(keys) > _SHORT_LIST and not everything:
        left_out.append(counted(len(keys), "key"))
    elif keys:
        rows = [_entry_row(key, entry) for key, entry in keys.items()]
        yield from ("", *table([["key", "type", "value"], *rows], "<<<"))
    if len(tensors) > _SHORT_LIST and not everything:
        left_out.append(counted(len(tensors), "tensor"))
    elif tensors:
        yield from ("", *_tensor_table(tensors))
    if left_out:
        yield from ("", f"--all lists the {' and the '.join(left_out)}")


def tensor_lines(facts: dict[str, Any]) -> Iterator[str]:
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
