"""The one write: from a source, a plan and a destination to files and a summary."""

from collections.abc import Iterable, Sequence

from q8codec.errors import DataError
from q8codec.files.gguf.metadata import entries_of
from q8codec.files.gguf.writer import gguf_layout, stored_entries
from q8codec.files.layout import Layout
from q8codec.files.source import Source
from q8codec.llama_cpp.objections import content_objections
from q8codec.storage.stores import InputFile
from q8codec.writing.destination import Destination
from q8codec.writing.plan import PlannedFile, PlannedTensor
from q8codec.writing.shards import cut_into_shards, leftover_notes, require_whole_name, shard_files
from q8codec.writing.streamer import write_files
from q8codec.writing.summary import Summary, summarise


def write_model(
    source: Source, files: Sequence[PlannedFile], destination: Destination, *, is_whole: bool = True
) -> Summary:
    """A part of a model may be named as a shard, since the caller may be making them one by one."""
    if is_whole:
        require_whole_name(files, source.inputs)
    write_files(files, source.inputs, destination)
    return summarise(files, source)


def write_as_gguf(
    source: Source,
    tensors: Sequence[PlannedTensor],
    destination: Destination,
    *,
    keep_split: bool = False,
    is_whole: bool = True,
) -> Summary:
    """Write the source's metadata and the planned tensors, as one file or as shards."""
    path, limit, big_endian = destination.path, destination.split_bytes, source.big_endian
    entries = stored_entries(entries_of(source.metadata), big_endian)
    objections = content_objections(tensors, entries)
    notes = [f"stock ggml will not load this file: {reason}" for reason in objections]
    if keep_split:
        if limit:
            raise DataError("the source's split cannot be kept if a split size is given too")
        planned = {tensor.name: tensor for tensor in tensors}
        shards = [[planned[tensor.name] for tensor in header.tensors] for header in source.headers]
        files = shard_files(path, shards, entries, big_endian)
    else:
        files = [PlannedFile(path, tensors, gguf_layout(tensors, entries, big_endian))]
    if limit and files[0].layout.size > limit:
        if len(shards := cut_into_shards(tensors, entries, limit)) > 1:
            files = shard_files(path, shards, entries, big_endian)
        if large := [file.path.name for file in files if file.layout.size > limit]:
            notes.append(
                f"{len(large)} of the files are over {limit:,} bytes, because neither a tensor nor"
                f" the metadata can be divided; the first is {large[0]}"
            )
    notes += leftover_notes(path, files, source.inputs)
    return write_model(source.changed(notes=notes), files, destination, is_whole=is_whole)


def write_bytes(
    data: bytes | bytearray, destination: Destination, inputs: Iterable[InputFile] = ()
) -> None:
    """A small file that is no model, with the same care."""
    file = PlannedFile(destination.path, [], Layout(data, [], len(data)))
    write_files([file], inputs, destination)
