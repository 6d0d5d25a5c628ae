"""The tokenizer's files as text and as checked JSON, within limits that bound the work."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from q8codec.errors import DamagedFileError, FileError
from q8codec.storage.identify import describe
from q8codec.storage.json_files import FILE_BYTES, FILE_ITEMS, count_items, read_json
from q8codec.storage.stores import InputFile

Content = TypeVar("Content")


@contextmanager
def parsing(place: object) -> Iterator[None]:
    """Turn what a parser raises into an error that names the place."""
    try:
        yield
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise DamagedFileError(f"{place} is damaged: {error}") from None


def is_present(path: Path) -> bool:
    """A broken link counts, so that a file that was meant to be there is never passed over."""
    return path.is_symlink() or path.exists()


def read_bytes(path: Path, most: int) -> bytes:
    with closing(InputFile(path)) as file:
        _require_within(path, file.size, most, "bytes")
        data = file.read(0, file.size).tobytes()
        if data.startswith(b"version https://"):
            raise FileError(f"{path} is {describe(file) or 'a pointer, not the file itself'}")
    return data


def read_text(path: Path) -> str:
    """With line ends as Python's text files give them, which is how transformers reads."""
    with parsing(path):
        return _read_utf8(path).decode().replace("\r\n", "\n").replace("\r", "\n")


def read_large_json(path: Path, kind: type[Content]) -> Content:
    """Builds only what `kind` asks for, where `read_json` would build every object."""
    with parsing(path):
        data = _read_utf8(path)
        _require_within(path, count_items(data), FILE_ITEMS, "JSON items")
        return msgspec.json.decode(data, type=kind)


def read_settings(path: Path, kind: type[Content]) -> Content:
    """A missing file is an empty one."""
    return checked(read_json(path) if is_present(path) else {}, kind, path)


def checked(settings: dict[str, Any], kind: type[Content], place: object) -> Content:
    with parsing(place):
        # By way of UTF-8, which refuses the lone surrogates that Python's parser lets through.
        return msgspec.json.decode(msgspec.json.encode(settings), type=kind)


def _read_utf8(path: Path) -> bytes:
    data = read_bytes(path, FILE_BYTES)
    encoding = json.detect_encoding(data)
    return data if encoding == "utf-8" else data.decode(encoding).encode()


def _require_within(path: Path, amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise FileError(f"{path} has {amount:,} {unit}, above the limit of {limit:,}")
