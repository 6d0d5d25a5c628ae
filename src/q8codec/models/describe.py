"""What `q8 inspect` reports, as plain data."""

from collections import defaultdict
from typing import Any

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.runs import index_text
from q8codec.errors import DataError
from q8codec.files.gguf.metadata import Stored, TypedList, entries_of
from q8codec.files.source import Source
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.walk import pieces_ahead
from q8codec.models.overview import overview_of
from q8codec.storage.identify import Format

_PREVIEW = 8
_FP16_PATTERNS = 1 << 16


def _sizes(values: int, size: int) -> dict[str, Any]:
    return {
        "values": values,
        "bytes": size,
        "bits_per_weight": size * 8 / values if values else None,
    }


def _describe_entry(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, Stored):
        return {"type": "STRING", "value": entry}
    value = entry.decode(most_items=_PREVIEW)
    if isinstance(value, TypedList):
        return {"type": f"{value.type.name}[]", "length": value.stored_length, "value": value}
    return {"type": entry.type.name, "value": value}


def describe_tensor(tensor: StoredTensor) -> dict[str, Any]:
    file = tensor.store.file
    place = {"file": file and file.path, "offset": tensor.offset if tensor.store is file else None}
    facts = {"name": tensor.name, "type": tensor.type, "shape": tensor.shape}
    return facts | _sizes(tensor.size, tensor.nbytes) | place


def describe_model(model: Source) -> dict[str, Any]:
    """Long arrays in the metadata are cut to their first items."""
    by_type: dict[str, list[StoredTensor]] = defaultdict(list)
    for tensor in model.tensors.values():
        by_type[tensor.type].append(tensor)

    def totals(tensors: list[StoredTensor]) -> dict[str, Any]:
        sizes = _sizes(sum(t.size for t in tensors), sum(t.nbytes for t in tensors))
        return {"tensors": len(tensors), **sizes}

    return {
        "format": model.format,
        "version": model.headers[0].version if model.headers else None,
        "big_endian": model.big_endian,
        "files": [file.path for file in model.files],
        "file_bytes": sum(file.size for file in model.files),
        "overview": overview_of(model) if model.format == Format.GGUF else None,
        "metadata": {
            key: _describe_entry(entry) for key, entry in entries_of(model.metadata).items()
        },
        "tensors": [describe_tensor(tensor) for tensor in model.tensors.values()],
        "types": {kind: totals(tensors) for kind, tensors in by_type.items()},
        "total": totals(list(model.tensors.values())),
    }


def describe_scales(tensor: StoredTensor) -> dict[str, Any] | None:
    """Statistics of the blocks' scales, if the type has one fp16 scale for each block."""
    format = tensor.type.format
    if not format or "scale" not in (format.dtype.names or ()) or format.dtype["scale"] != "f2":
        return None
    # A count of each fp16 pattern gives exact statistics in constant memory.
    counts = np.zeros(_FP16_PATTERNS, np.int64)
    for piece in pieces_ahead(tensor):
        bits = tensor.items(tensor.read(piece)).view(format.dtype)["scale"].view("u2")
        counts += np.bincount(bits, minlength=_FP16_PATTERNS)
    scales = np.arange(_FP16_PATTERNS, dtype="u2").view("f2")
    finite = np.isfinite(scales)
    facts: dict[str, Any] = {"blocks": int(counts.sum()), "not_finite": int(counts[~finite].sum())}
    scales, counts = scales[finite].astype(float), counts[finite]
    tiny = (scales != 0) & (np.abs(scales) < np.finfo("f2").smallest_normal)
    for name, chosen in [("zero", scales == 0), ("subnormal", tiny), ("negative", scales < 0)]:
        facts[name] = int(counts[chosen].sum())
    if total := counts.sum():
        order = np.argsort(scales)
        ranks = scales[order][np.searchsorted(counts[order].cumsum(), [1, (total + 1) // 2, total])]
        facts |= dict(zip(("min", "median", "max"), ranks.tolist(), strict=True))
        facts["mean"] = float(scales @ counts / total)
    return facts


def _fields(records: Array) -> dict[str, Any]:
    """A record's fields as numbers and lists. A nested field's name follows its parent's."""
    fields: dict[str, Any] = {}
    for name in records.dtype.names or ():
        if records[name].dtype.names:
            fields |= {f"{name}.{inner}": value for inner, value in _fields(records[name]).items()}
        else:
            field = records[name]
            fields[name] = field.item() if field.ndim == 1 else field.reshape(-1).tolist()
    return fields


def describe_block(tensor: StoredTensor, number: int) -> dict[str, Any]:
    """The block's fields, and its values or else the fault that keeps it from being decoded."""
    format = tensor.type.format
    if format is None:
        raise DataError(f"{tensor.place} is {tensor.type}, which has no blocks to decode")
    count, first = tensor.size // format.block_values, number * format.block_values
    if not 0 <= number < count:
        raise DataError(f"{tensor.place} has no block {number}: its {count:,} blocks count from 0")
    data = tensor.read(Piece(first, format.block_values))
    facts = {
        "number": number,
        "starts_at": index_text(first, tensor.shape),
        "bytes": data.tobytes().hex(" "),
        **_fields(tensor.items(data).view(format.dtype)),
    }
    try:
        return facts | {"values": tensor.encodable(data, first)[0].tolist()}
    except DataError as fault:
        return facts | {"fault": str(fault)}
