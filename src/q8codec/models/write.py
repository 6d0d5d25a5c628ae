"""Writes a plan as GGUF: one file, or shards."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from q8codec.errors import DataError
from q8codec.files.gguf.metadata import Stored, alignment_of
from q8codec.files.gguf.schema import DEFAULT_ALIGNMENT, LITTLE, SPLIT_KEYS, aligned
from q8codec.files.gguf.writer import gguf_layout, stored_entries, tensor_record
from q8codec.models.destination import gguf_path, require_whole_name
from q8codec.models.ggml_rules import content_objections
from q8codec.models.plan import PlannedFile, PlannedTensor
from q8codec.models.streamer import Progress, write_files
from q8codec.models.summary import Summary, summarise
from q8codec.storage.shards import MOST_SHARDS, shard_path
from q8codec.storage.stores import InputFile, PathLike

_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d+)?)\s*(?:([KMGT])(I)?)?B?\s*")


def byte_count(size: int | str) -> int:
    """A size such as 45G, 500MB or 2GiB. G is a thousand million, as in llama-gguf-split."""
    if match := _SIZE.fullmatch(str(size).upper()):
        number, unit, binary = match.groups()
        if count := int(float(number) * (1024 if binary else 1000) ** " KMGT".index(unit or " ")):
            return count
    raise DataError(f"the split size must be a size such as 45G or 500M, not {size!r}")


def loading_notes(tensors: Iterable[PlannedTensor], metadata: Mapping[str, Any]) -> list[str]:
    reasons = content_objections(tensors, metadata)
    return [f"stock ggml will not load this file: {reason}" for reason in reasons]


def _split_keys(number: int, count: int, tensors: int) -> dict[str, Any]:
    values = np.uint16(number), np.uint16(count), np.int32(tensors)
    return dict(zip(SPLIT_KEYS, values, strict=True))


def _cut(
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


def write_gguf_plan(
    dest: PathLike,
    tensors: Sequence[PlannedTensor],
    metadata: Mapping[str, Any],
    *,
    inputs: Sequence[InputFile],
    big_endian: bool = False,
    split_size: int | str | None = None,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    notes: Iterable[str] = (),
) -> Summary:
    """Write `dest` or, if that would be larger than `split_size`, shards named after it."""
    path, entries, notes = gguf_path(dest), stored_entries(metadata, big_endian), list(notes)
    files = [PlannedFile(path, tensors, gguf_layout(tensors, entries, big_endian))]
    if split_size is not None and files[0].layout.size > (limit := byte_count(split_size)):
        if len(shards := _cut(tensors, entries, limit)) > 1:
            files = shard_files(path, shards, entries, big_endian)
        if large := [file.path.name for file in files if file.layout.size > limit]:
            notes.append(
                f"{len(large)} of the files are over {limit:,} bytes, because neither a tensor nor"
                f" the metadata can be divided; the first is {large[0]}"
            )
    require_whole_name(files, inputs)
    write_files(files, inputs, force=force, dry_run=dry_run, threads=threads, progress=progress)
    return summarise(files, inputs, notes)
