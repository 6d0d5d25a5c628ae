"""safetensors: a u64 length, that many bytes of JSON, then the data. Also its shard index."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from construct import Int64ul

from q8codec.codec.arrays import Shape
from q8codec.errors import DamagedFileError, DataError, naming
from q8codec.files import limits
from q8codec.files.layout import Layout, Listed, require_readable
from q8codec.files.source import Source, placement_faults
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import PLAIN, TensorType
from q8codec.storage.identify import Format, identify
from q8codec.storage.json_files import count_items, parse_object
from q8codec.storage.shards import (
    Index,
    index_listing,
    numbered_shards,
    open_shards,
    refuse_slice,
    series_of,
)
from q8codec.storage.stores import InputFile
from q8codec.storage.weights import is_usual_name

_METADATA = "__metadata__"
_LENGTH = Int64ul
_INTEGER = {int}  # and not bool, which is a subclass
_MINIFLOAT_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6} | dict.fromkeys(
    ["F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8
)
MINIFLOATS = {name: TensorType(name, size=bits // 8) for name, bits in _MINIFLOAT_BITS.items()}
_TYPES = {kind.name: kind for kind in PLAIN} | MINIFLOATS


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if found[key] != value:
                raise DamagedFileError(f"{key!r} appears more than once")
    return found


def _read_json(file: InputFile, start: int, size: int) -> dict[str, Any]:
    limits.require_within(size, limits.JSON_BYTES, "the size of the JSON")
    text = file.read(start, size).tobytes()
    limits.require_within(count_items(text), limits.JSON_ITEMS, "the number of JSON items")
    return parse_object(text, _without_conflicts)


def _is_unicode(text: str) -> bool:
    """Python's strings can hold lone surrogates, which the format's UTF-8 cannot."""
    return text.isascii() or text.encode(errors="ignore").decode() == text


def _fields(name: str, entry: Any) -> tuple[str, Shape, int, int]:
    """An entry's dtype, its shape, and where its data begins and ends."""
    try:
        dtype, sizes, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        integers = type(begin) is type(end) is int and _INTEGER.issuperset(map(type, sizes))
        if integers and type(dtype) is str and type(sizes) is list and 0 <= begin <= end < 1 << 64:
            return dtype, tuple(sizes), begin, end
    except (KeyError, TypeError, ValueError):
        pass
    raise DamagedFileError(f"tensor {name!r} lacks a valid dtype, shape or data_offsets")


def _checked_type(name: str, dtype: str, shape: Shape, size: int) -> TensorType:
    limits.require_usable_shape(shape, name)
    kind = _TYPES.get(dtype) or TensorType(f"UNKNOWN_{dtype}")
    bits = _MINIFLOAT_BITS.get(dtype, kind.block_bytes * 8)
    if bits and math.prod(shape) * bits != size * 8:
        raise DamagedFileError(f"tensor {name!r} has {size:,} bytes, which is not {dtype} {shape}")
    return kind


def _tensors(entries: dict[str, Any], file: InputFile, data_start: int) -> list[StoredTensor]:
    """Each entry is freed as its tensor is made, so the garbage collector finds no growth."""
    tensors = []
    checked: dict[tuple[str, Shape, int], tuple[Shape, TensorType]] = {}  # models repeat a few
    for name in list(entries):
        dtype, shape, begin, end = _fields(name, entries.pop(name))
        if not _is_unicode(name):
            raise DamagedFileError(f"the name of tensor {name!r} is not valid Unicode")
        layout = dtype, shape, end - begin
        if (known := checked.get(layout)) is None:
            known = checked[layout] = shape, _checked_type(name, *layout)
        shape, kind = known
        tensors.append(StoredTensor(name, shape, kind, end - begin, file, data_start + begin))
    return tensors


def _read_header(file: InputFile) -> tuple[list[StoredTensor], dict[str, str]]:
    size = _LENGTH.parse(file.read(0, _LENGTH.length).tobytes())
    data_start = _LENGTH.length + size
    if data_start > file.size:
        missing = data_start - file.size
        raise DamagedFileError(f"truncated: the header lacks {missing:,} of its {size:,} bytes")
    entries = _read_json(file, _LENGTH.length, size)
    metadata = entries.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise DamagedFileError(f"{_METADATA} must map strings to strings")
    limits.require_within(len(entries), limits.TENSORS, "the number of tensors")
    tensors = _tensors(entries, file, data_start)
    if faults := placement_faults(tensors, file.size):
        raise DamagedFileError(faults[0])
    if unclaimed := file.size - data_start - sum(tensor.nbytes for tensor in tensors):
        raise DamagedFileError(f"{unclaimed:,} bytes belong to no tensor, which the format forbids")
    return tensors, metadata


def _add_file(model: Source, file: InputFile) -> None:
    identify(model.add_file(file), Format.SAFETENSORS)
    with naming(file.path):
        tensors, metadata = _read_header(file)
    model.metadata = {**metadata, **model.metadata}
    model.add_tensors(tensors, file)


def read_indexed(model: Source, index: Index) -> None:
    """Read every tensor of the index's shards, whether or not the index lists it."""
    hint = f"; {index.file.path.name} lists it, so the download is incomplete or the index is stale"
    for shard_file in open_shards(model.folder, index.shards(model.folder), hint):
        _add_file(model, shard_file)
    for name, shard in index.shard_of.items():
        if name not in model.tensors:
            raise DamagedFileError(f"{index.file.path} lists tensor {name!r}, but {shard} lacks it")


def read_safetensors(model: Source, file: InputFile) -> None:
    """Read the file and, if an index or its name says that it is a shard, the other shards."""
    folder, name = model.folder, file.path.name
    refuse_slice(folder, name)
    name_suffices = is_usual_name(name) or series_of(name) is not None
    if index := index_listing(folder, name, skip_damaged=name_suffices):
        model.add_file(index.file)
        read_indexed(model, index)
    else:
        for shard_file in open_shards(folder, numbered_shards(folder, name)):
            _add_file(model, shard_file)


def safetensors_layout(tensors: Sequence[Listed], metadata: Mapping[str, str]) -> Layout:
    entries: dict[str, Any] = {_METADATA: dict(metadata)}
    for key, value in metadata.items():
        if not _is_unicode(key + value):
            raise DataError(f"the metadata {key!r} is not UTF-8, which safetensors needs")
    end = 0
    # Widest first, so that each tensor is aligned without the gaps that the format forbids.
    for tensor in sorted(tensors, key=lambda tensor: -tensor.type.block_bytes):
        name, kind = tensor.name, tensor.type
        if kind not in _TYPES:
            raise DataError(
                f"tensor {name!r} is {kind}, which cannot be decoded and which safetensors lacks;"
                " choose other tensors, or write GGUF"
            )
        if name == _METADATA or not _is_unicode(name):
            raise DataError(f"tensor {name!r} has a name that safetensors cannot hold")
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = _LENGTH.build(len(text)) + text
    offsets = [len(header) + entries[tensor.name]["data_offsets"][0] for tensor in tensors]
    layout = Layout(header, offsets, len(header) + end)
    require_readable(layout, _read_header)
    return layout
