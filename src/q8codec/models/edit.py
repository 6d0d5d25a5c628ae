"""`edit_model`: a GGUF model with other metadata or other shards, and its tensors untouched."""

from collections.abc import Iterable, Mapping

from q8codec.files.opening import open_model
from q8codec.files.source import patterns
from q8codec.files.walk import Progress
from q8codec.storage.identify import Format
from q8codec.storage.stores import PathLike
from q8codec.transforms.keys import KeyChanges
from q8codec.writing.destination import Destination
from q8codec.writing.plan import PlannedTensor
from q8codec.writing.summary import Summary
from q8codec.writing.write import write_as_gguf


def edit_model(
    source: PathLike,
    dest: PathLike,
    *,
    set: Mapping[str, object] | None = None,
    set_file: Mapping[str, PathLike] | None = None,
    delete: str | Iterable[str] = (),
    split_size: int | str | None = None,
    remote: bool = False,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Copy a GGUF model, changing its metadata or its shards. Tensors are copied untouched.

    Args:
        source: A GGUF file, any shard of a split model, a folder, or an `hf://` address.
        dest: The file to write. Without `split_size`, shards are merged into it.
        set: Keys and their values. A key that exists keeps its type and its place. A new key gets
            its standard type, the dtype of a NumPy value, or the one in a name such as "size:U64".
        set_file: Keys, and UTF-8 text files that hold their values, such as a chat template.
        delete: Keys to remove, or shell patterns of them. They go first, so a key that is both
            deleted and set can change its type.
        split_size: The most bytes in a file, as a number or as text such as "45G". A larger model
            becomes shards named like DEST-00001-of-00003.gguf.
        remote: Read weights on Hugging Face by ranges, and leave none in the cache.
        dry_run: Check everything and write nothing.
        force: Replace files that exist.
        threads: The number of threads. By default, up to 8.
        progress: Called with the bytes read so far and in all. What it raises stops the work.

    Returns:
        A `Summary`, whose notes name each new key that is not a usual one.

    Raises:
        DataError: A value does not fit its key, or a key to delete does not exist.
        FileError: A file cannot be read or written.

    Example:
        >>> source = "fixtures/models/tiny-q8.gguf"
        >>> summary = q8codec.edit_model(source, "long.gguf", set={"llama.context_length": 8192})
        >>> with q8codec.open_gguf("long.gguf") as model:
        ...     model.metadata["llama.context_length"]
        8192
    """
    destination = Destination(dest, split_size, dry_run, force, threads, progress, source=source)
    destination.require_gguf_name()
    with open_model(source, Format.GGUF, remote=remote or dry_run) as model:
        notes = [
            f"{extra:,} bytes after the last tensor of {header.file.path} are left out"
            for header in model.headers
            if (extra := header.trailing_bytes)
        ]
        tensors = [PlannedTensor(t.name, t.type, t, "copied") for t in model.tensors.values()]
        changes = KeyChanges(set, set_file, patterns(delete))
        edited = changes.for_writing(model.changed(notes=notes), tensors)
        return write_as_gguf(edited, tensors, destination)
