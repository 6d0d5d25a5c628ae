"""The one write: from a source, a plan and a destination to files and a summary."""

from collections.abc import Iterable, Mapping, Sequence

from q8codec.files.gguf.metadata import entries_of
from q8codec.files.gguf.writer import gguf_layout, stored_entries
from q8codec.files.layout import Layout
from q8codec.files.source import Source
from q8codec.llama_cpp.objections import content_objections
from q8codec.storage.stores import InputFile
from q8codec.writing.destination import Destination
from q8codec.writing.plan import PlannedFile, PlannedModel, PlannedTensor
from q8codec.writing.shards import cut_into_shards, leftover_notes, require_whole_name, shard_files
from q8codec.writing.streamer import write_files
from q8codec.writing.summary import Summary, summarise, together


def write_model(
    source: Source, files: Sequence[PlannedFile], destination: Destination, *, is_whole: bool = True
) -> Summary:
    """A part of a model may be named as a shard, since the caller may be making them one by one."""
    if is_whole:
        require_whole_name(files, source.inputs)
    write_files([files], source.inputs, destination)
    return summarise(files, source)


def planned_gguf(
    source: Source, tensors: Sequence[PlannedTensor], destination: Destination
) -> PlannedModel:
    """The source's metadata and the planned tensors, as one file or as shards."""
    path, limit, big_endian = destination.path, destination.split_bytes, source.big_endian
    entries = stored_entries(entries_of(source.metadata), big_endian)
    objections = content_objections(tensors, entries)
    notes = [f"stock ggml will not load this file: {reason}" for reason in objections]
    if destination.keep_split:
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
    return PlannedModel(source.changed(notes=notes), files)


def write_as_gguf(
    source: Source,
    tensors: Sequence[PlannedTensor],
    destination: Destination,
    *,
    is_whole: bool = True,
) -> Summary:
    return write_model(*planned_gguf(source, tensors, destination), destination, is_whole=is_whole)


def write_types(models: Mapping[str, PlannedModel], destination: Destination) -> Summary:
    """One source as several types, by their names. It is read once."""
    inputs = next(iter(models.values())).source.inputs
    for model in models.values():
        require_whole_name(model.files, inputs)
    write_files([model.files for model in models.values()], inputs, destination)
    return together({name: summarise(files, source) for name, (source, files) in models.items()})


def write_bytes(
    data: bytes | bytearray, destination: Destination, inputs: Iterable[InputFile] = ()
) -> None:
    """A small file that is no model, with the same care."""
    file = PlannedFile(destination.path, [], Layout(data, [], len(data)))
    write_files([[file]], inputs, destination)
