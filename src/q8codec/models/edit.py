"""`edit_model`: a GGUF model with other metadata or other shards, and its tensors untouched."""

from collections.abc import Iterable, Iterator, Mapping
from io import BytesIO, TextIOWrapper

import numpy as np

from q8codec.errors import DataError, FileError, naming
from q8codec.files.gguf.fitting import KeyType, Spelled, fitted, split_type, standard_type
from q8codec.files.gguf.metadata import Stored, entries_of
from q8codec.files.gguf.schema import BIG, LITTLE, SPLIT_KEYS, Schema
from q8codec.files.model import matching
from q8codec.files.sources import open_model
from q8codec.models.plan import PlannedTensor
from q8codec.models.streamer import Progress
from q8codec.models.summary import Summary
from q8codec.models.write import loading_notes, write_gguf_plan
from q8codec.storage.identify import Format
from q8codec.storage.stores import InputFile, PathLike

_LONGEST_TEXT = 64 << 20


def _text_of(file: InputFile) -> Spelled:
    if file.size > _LONGEST_TEXT:
        raise FileError(
            f"{file.path} has {file.size:,} bytes, above the limit of {_LONGEST_TEXT:,}"
        )
    try:
        # This drops a byte order mark and reads Windows line ends as newlines, as Jinja does.
        text = TextIOWrapper(BytesIO(file.read(0, file.size).data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise FileError(f"{file.path} is not UTF-8 at byte {error.start}; save it so") from None
    if "\0" in text:
        raise FileError(f"{file.path} is not UTF-8 text: it holds NUL bytes, as UTF-16 does")
    return Spelled(text)


def _set(
    entries: dict[str, Stored], settings: Iterable[tuple[str, object]], schema: Schema
) -> Iterator[str]:
    """Change `entries`, and yield a note for each key that is new."""
    done = set()
    for typed_key, value in settings:
        key, asked = (typed_key, None) if typed_key in entries else split_type(typed_key)
        with naming(f"key {key!r}"):
            if key in SPLIT_KEYS:
                raise DataError("it describes the shards, which --split-size (split_size=) chooses")
            if not key or key != key.strip():
                raise DataError("a key is not empty, and has no space around it")
            if key in done:
                raise DataError("it is set more than once")
            done.add(key)
            present = KeyType.of(entries[key]) if key in entries else None
            if present and asked not in (None, present):
                raise DataError(f"it is {present}; to make it {asked}, delete it too")
            has_own_type = isinstance(value, np.generic | np.ndarray)
            kind = present or asked or (None if has_own_type else standard_type(key))
            entries[key] = fitted(value, kind, schema)
        if not present:
            yield f"the key {key!r} is new, and is {KeyType.of(entries[key])}"


def edit_model(
    source: PathLike,
    dest: PathLike,
    *,
    set: Mapping[str, object] | None = None,
    set_file: Mapping[str, PathLike] | None = None,
    delete: str | Iterable[str] = (),
    split_size: int | str | None = None,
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
        dry_run: Check everything and write nothing.
        force: Replace files that exist.
        threads: The number of threads. By default, up to 8.
        progress: Called with the bytes read so far and in all. What it raises stops the work.

    Returns:
        A `Summary`, whose notes name each new key and its type.

    Raises:
        DataError: A value does not fit its key's type, or a key to delete does not exist.
        FileError: A file cannot be read or written.

    Example:
        >>> source = "fixtures/models/tiny-q8.gguf"
        >>> summary = q8codec.edit_model(source, "long.gguf", set={"llama.context_length": 8192})
        >>> with q8codec.open_gguf("long.gguf") as model:
        ...     model.metadata["llama.context_length"]
        8192
    """
    settings = list((set or {}).items())
    with open_model(source, Format.GGUF) as model:
        for key, path in (set_file or {}).items():
            settings.append((key, _text_of(model.add_file(InputFile(path)))))
        entries = entries_of(model.metadata)
        for key in matching(delete, entries, "metadata key"):
            del entries[key]
        notes = list(_set(entries, settings, BIG if model.big_endian else LITTLE))
        notes += [
            f"{extra:,} bytes after the last tensor of {header.file.path} are left out"
            for header in model.headers
            if (extra := header.trailing_bytes)
        ]
        tensors = [PlannedTensor(t.name, t.type, t, "copied") for t in model.tensors.values()]
        return write_gguf_plan(
            dest,
            tensors,
            entries,
            inputs=model.files,
            big_endian=model.big_endian,
            split_size=split_size,
            dry_run=dry_run,
            force=force,
            threads=threads,
            progress=progress,
            notes=notes + loading_notes(tensors, entries),
        )
