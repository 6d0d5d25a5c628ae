"""Divides a GGUF model into files, and sees to it that their names cannot mislead."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from q8codec.errors import DataError, FileError
from q8codec.files.gguf.metadata import Stored, alignment_of
from q8codec.files.gguf.schema import DEFAULT_ALIGNMENT, LITTLE, SPLIT_KEYS, aligned
from q8codec.files.gguf.writer import gguf_layout, tensor_record
from q8codec.phrases import some_of
from q8codec.storage.atomic import require_replaceable
from q8codec.storage.folders import LocalFolder
from q8codec.storage.shards import MOST_SHARDS, numbered_shards, series_of, shard_path
from q8codec.storage.stores import InputFile
from q8codec.writing.plan import PlannedFile, PlannedTensor


def _split_keys(number: int, count: int, tensors: int) -> dict[str, Any]:
    values = np.uint16(number), np.uint16(count), np.int32(tensors)
    return dict(zip(SPLIT_KEYS, values, strict=True))


def cut_into_shards(
    tensors: Sequence[PlannedTensor], entries: dict[str, Stored], limit: int
) -> list[list[PlannedTensor]]:
    """Fill each shard in turn. Only the first has the metadata, and so its alignment."""
    keys = _split_keys(0, 1, 0)
    later_header = len(gguf_layout([], keys, False).header)
    header = len(gguf_layout([], entries | keys, False).header)
    alignment, data = alignment_of(entries), 0
    shards: list[list[PlannedTensor]] = [[]]
    for tensor in tensors:
        record = len(tensor_record(tensor, 0, LITTLE))
        if aligned(header + record, alignment) + aligned(data + tensor.nbytes, alignment) > limit:
            shards.append([])
            header, alignment, data = later_header, DEFAULT_ALIGNMENT, 0
        shards[-1].append(tensor)
        header, data = header + record, aligned(data + tensor.nbytes, alignment)
    return shards


def shard_files(
    dest: Path,
    shards: Sequence[Sequence[PlannedTensor]],
    metadata: Mapping[str, Any],
    big_endian: bool,
) -> list[PlannedFile]:
    """Files named and keyed as llama-quantize's --keep-split leaves them."""
    count, total, files = len(shards), sum(map(len, shards)), []
    if count > MOST_SHARDS:
        raise DataError(f"that would be {count:,} shards, and GGUF allows {MOST_SHARDS:,}")
    for number, tensors in enumerate(shards):
        keys = _split_keys(number, count, total) if count > 1 else {}
        layout = gguf_layout(tensors, keys if number else {**metadata, **keys}, big_endian)
        path = shard_path(dest, number, count)
        files.append(PlannedFile(path, tensors, layout))
    return files


def require_whole_name(files: Sequence[PlannedFile], inputs: Iterable[InputFile]) -> None:
    """A whole model must not replace one shard of another, or look for shards that it lacks."""
    path = files[0].path
    if len(files) > 1 or not series_of(path.name):
        return
    require_replaceable(path, inputs, force=True)  # which has the better message for an input
    folder = LocalFolder(path.parent)
    others = [name for name in numbered_shards(folder, path.name) if name != path.name]
    # A GGUF file says in its keys that it is whole, so alone it can have any name.
    if path.suffix.lower() == ".gguf":
        others = [name for name in others if folder.has(name)]
    if others:
        raise FileError(
            f"{path} is named as one of several shards, but would hold the whole model;"
            " leave the numbers out of its name"
        )


def leftover_notes(
    dest: Path, files: Sequence[PlannedFile], inputs: Iterable[InputFile]
) -> Iterator[str]:
    """Files of an earlier run that was divided otherwise stay, under the same model's name."""
    stem, ours = dest.name.removesuffix(".gguf"), {file.path.name for file in files}
    ours |= {file.path.name for file in inputs if file.path.parent == dest.parent}

    def is_namesake(name: str) -> bool:
        series = series_of(name) if name.startswith(stem) and name.endswith(".gguf") else None
        return name == dest.name or bool(series and series.before == f"{stem}-")

    with suppress(FileError):  # a folder can be written without being listed
        names = LocalFolder(dest.parent).listing.files
        if others := [name for name in names if is_namesake(name) and name not in ours]:
            yield f"older files stay, which are no part of the output: {some_of(others, 3, str)}"
