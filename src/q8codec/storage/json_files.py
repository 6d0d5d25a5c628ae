"""Reads the small files that come with a model, within limits. Most of them are JSON."""

import json
from collections.abc import Callable
from io import BytesIO, TextIOWrapper
from typing import Any

from q8codec.errors import DamagedFileError, FileError, naming
from q8codec.storage.folders import Folder
from q8codec.storage.identify import describe
from q8codec.storage.stores import InputFile

# A tokenizer.json of 262,000 tokens has 33 MB and 1.8 million items.
FILE_BYTES = 128 << 20
FILE_ITEMS = 6_000_000
_TEXT_BYTES = 64 << 20

_FromPairs = Callable[[list[tuple[str, Any]]], Any]


def count_items(text: bytes) -> int:
    """At least as many as the objects that parsing makes, which cost more than their bytes."""
    return sum(map(text.count, (b",", b"[", b"{")))


def parse_json(text: bytes, from_pairs: _FromPairs | None = None) -> Any:
    """In UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        return json.loads(text, object_pairs_hook=from_pairs)
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"the JSON is damaged: {error}") from None


def parse_object(text: bytes, from_pairs: _FromPairs | None = None) -> dict[str, Any]:
    parsed = parse_json(text, from_pairs)
    if not isinstance(parsed, dict):
        raise DamagedFileError("the JSON is not an object")
    return parsed


def _require_within(file: InputFile, amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise FileError(f"{file.path} has {amount:,} {unit}, above the limit of {limit:,}")


def read_whole(file: InputFile, most: int) -> bytes:
    _require_within(file, file.size, most, "bytes")
    data = file.read(0, file.size).tobytes()
    if data.startswith(b"version https://"):
        raise FileError(f"{file.path} is {describe(file) or 'a pointer, not the file itself'}")
    return data


def read_json_bytes(file: InputFile) -> bytes:
    """A file's JSON, for any parser, if it is within the limits."""
    data = read_whole(file, FILE_BYTES)
    _require_within(file, count_items(data), FILE_ITEMS, "JSON items")
    return data


def read_json(file: InputFile) -> dict[str, Any]:
    """The object in a JSON file. Of a repeated key the last value counts, as in transformers.

    Raises:
        FileError: The file is past a limit, or not a JSON object.
    """
    data = read_json_bytes(file)
    try:
        with naming(file.path):
            return parse_object(data)
    except DamagedFileError:
        # "An HTML page" helps more than the place of a syntax error.
        if type(kind := describe(file)) is str:
            raise FileError(f"{file.path} is {kind}") from None
        raise


def read_optional_json(folder: Folder, name: str) -> dict[str, Any]:
    """A missing file is an empty one."""
    return read_json(folder.open(name)) if folder.expects(name) else {}


def read_utf8_text(file: InputFile) -> str:
    """A file that a user wrote. It loses any byte order mark and Windows line ends."""
    try:
        text = TextIOWrapper(BytesIO(read_whole(file, _TEXT_BYTES)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise FileError(
            f"{file.path} is not UTF-8 at byte {error.start}; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise FileError(f"{file.path} is not UTF-8 text: it holds NUL bytes, as UTF-16 does")
    return text
