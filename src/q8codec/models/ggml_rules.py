"""What stock ggml (llama.cpp b9222) refuses to load, though GGUF allows it or we read it."""

from collections.abc import Iterable, Iterator, Mapping

from q8codec.files.gguf.header import Header
from q8codec.files.gguf.metadata import Stored
from q8codec.files.gguf.schema import ALIGNMENT_KEY, ValueType, aligned, bytes_of
from q8codec.files.layout import Listed

_NAME_BYTES, _RANK, _LAST_TYPE = 63, 4, 41


def _first_of(what: str, names: list[str]) -> Iterator[str]:
    if names:
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        yield f"{what} ({names[0]!r}{more})"


def content_objections(tensors: Iterable[Listed], entries: Mapping[str, object]) -> Iterator[str]:
    long, deep, hollow, unknown = [], [], [], []
    for tensor in tensors:
        if len(bytes_of(tensor.name)) > _NAME_BYTES:
            long.append(tensor.name)
        if len(tensor.shape) > _RANK:
            deep.append(tensor.name)
        if 0 in tensor.shape[:-1]:
            hollow.append(tensor.name)
        if tensor.type.id is not None and (
            tensor.type.id > _LAST_TYPE or not tensor.type.block_bytes
        ):
            unknown.append(tensor.name)
    yield from _first_of(f"a name over {_NAME_BYTES} bytes", long)
    yield from _first_of(f"a rank over {_RANK}", deep)
    yield from _first_of("a tensor with no rows", hollow)
    yield from _first_of("a type that it does not know", unknown)
    stored = {key: entry for key, entry in entries.items() if isinstance(entry, Stored)}
    yield from _first_of(
        "a nested array", [k for k, entry in stored.items() if entry.item_type == ValueType.ARRAY]
    )
    if "" in stored:
        yield "an empty key"
    if ALIGNMENT_KEY in stored and stored[ALIGNMENT_KEY].type != ValueType.U32:
        yield f"{ALIGNMENT_KEY} is not a U32"


def file_objections(header: Header) -> Iterator[str]:
    if header.schema.big_endian:
        yield "big-endian data, on a little-endian machine"
    yield from content_objections(header.tensors, header.entries)
    expected = header.data_start
    for tensor in header.tensors:
        if tensor.offset != expected:
            yield f"data that is not back to back in the order listed ({tensor.name!r})"
            return
        expected += aligned(tensor.nbytes, header.alignment)
    if header.tensors and expected > header.file.size:
        yield "no padding after the last tensor"
