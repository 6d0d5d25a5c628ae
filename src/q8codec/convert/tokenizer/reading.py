"""The tokenizer's files as text, and as JSON that is checked against a schema."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec

from q8codec.errors import DamagedFileError
from q8codec.storage.folders import Folder
from q8codec.storage.json_files import FILE_BYTES, read_json_bytes, read_optional_json, read_whole
from q8codec.storage.stores import InputFile

Content = TypeVar("Content")


@contextmanager
def parsing(place: object) -> Iterator[None]:
    """Turn what a parser raises into an error that names the place."""
    try:
        yield
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise DamagedFileError(f"{place} is damaged: {error}") from None


def read_text(file: InputFile) -> str:
    """With line ends as Python's text files give them, which is how transformers reads."""
    with parsing(file.path):
        text = _as_utf8(read_whole(file, FILE_BYTES)).decode()
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_large_json(file: InputFile, kind: type[Content]) -> Content:
    """Builds only what `kind` asks for, where `read_json` would build every object."""
    with parsing(file.path):
        return msgspec.json.decode(_as_utf8(read_json_bytes(file)), type=kind)


def read_settings(folder: Folder, name: str, kind: type[Content]) -> Content:
    """A missing file is an empty one."""
    return checked(read_optional_json(folder, name), kind, folder.place(name))


def checked(settings: dict[str, Any], kind: type[Content], place: object) -> Content:
    with parsing(place):
        # By way of UTF-8, which refuses the lone surrogates that Python's parser lets through.
        return msgspec.json.decode(msgspec.json.encode(settings), type=kind)


def _as_utf8(data: bytes) -> bytes:
    encoding = json.detect_encoding(data)
    return data if encoding == "utf-8" else data.decode(encoding).encode()
