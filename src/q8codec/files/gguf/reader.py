"""Reads a GGUF model: one file, or all the shards of a split one."""

from q8codec.errors import DamagedFileError, FileError, naming
from q8codec.files.gguf.header import Header, read_header
from q8codec.files.gguf.metadata import Metadata, TypedInt
from q8codec.files.gguf.schema import (
    SPLIT_COUNT,
    SPLIT_KEYS,
    SPLIT_NUMBER,
    SPLIT_TENSORS,
)
from q8codec.files.source import Source
from q8codec.storage.folders import Folder
from q8codec.storage.identify import Format, identify
from q8codec.storage.shards import numbered_shards, open_shards, shard_name
from q8codec.storage.stores import InputFile


def _read(file: InputFile) -> Header:
    identify(file, Format.GGUF)
    with naming(file.path):
        return read_header(file)


def _integer(header: Header, key: str) -> int | None:
    value = header.entries[key].decode(most_items=0) if key in header.entries else None
    return int(value) if isinstance(value, TypedInt) else None


def _shards(model: Source, named: Header, count: int) -> list[Header]:
    folder, path = model.folder, named.file.path
    names = numbered_shards(folder, path.name)
    if len(names) != count:
        raise FileError(
            f"{path} is one of {count} shards, but the others cannot be found:"
            f" shards are named like {shard_name('model', 0, count)}"
        )
    headers = []
    for number, shard in enumerate(open_shards(folder, names)):
        header = named if shard is named.file else _read(model.add_file(shard))
        if (_integer(header, SPLIT_NUMBER), _integer(header, SPLIT_COUNT)) != (number, count):
            raise DamagedFileError(
                f"{shard.path} is not shard {number + 1} of {count}, according to its keys"
            )
        headers.append(header)
    found, listed = sum(len(h.tensors) for h in headers), _integer(headers[0], SPLIT_TENSORS)
    if listed not in (None, found):
        raise DamagedFileError(f"{path}: the shards hold {found} tensors, but should hold {listed}")
    return headers


def _require_alone(name: str, folder: Folder) -> None:
    """A merged file may keep a shard's name, but beside other shards it is only a part."""
    if sum(map(folder.has, numbered_shards(folder, name))) > 1:
        raise DamagedFileError(
            f"{folder.place(name)} is named as one of several shards, but its {SPLIT_COUNT} does"
            " not say so; rename it if it is a whole model"
        )


def read_gguf(model: Source, file: InputFile) -> None:
    header = _read(file)
    count = _integer(header, SPLIT_COUNT) or 1
    if count > 1:
        model.headers = _shards(model, header, count)
    else:
        _require_alone(file.path.name, model.folder)
        model.headers = [header]
    first = model.headers[0]
    # The split keys describe files. Kept, they would make a copy of the model claim to be a shard.
    hidden = SPLIT_KEYS if count > 1 else ()
    model.metadata = Metadata({k: v for k, v in first.entries.items() if k not in hidden})
    model.big_endian = first.schema.big_endian
    for header in model.headers:
        model.faults += [f"{header.file.path}: {fault}" for fault in header.faults]
        model.add_tensors(header.tensors, header.file)
