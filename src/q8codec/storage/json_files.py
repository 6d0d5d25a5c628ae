"""Reads the JSON files that come with a model: its config, its tokenizer, its shard index."""

import json
from collections.abc import Callable
from contextlib import closing
from typing import Any

from q8codec.errors import DamagedFileError, FileError, naming
from q8codec.storage.identify import describe
from q8codec.storage.stores import InputFile, PathLike

# A tokenizer.json of 262,000 tokens has 33 MB and 1.8 million items.
FILE_BYTES = 128 << 20
FILE_ITEMS = 6_000_000


def count_items(text: bytes) -> int:
    """At least as many as the objects that parsing makes, which cost more than their bytes."""
    return sum(map(text.count, (b",", b"[", b"{")))


def parse_object(
    text: bytes, from_pairs: Callable[[list[tuple[str, Any]]], Any] | None = None
) -> dict[str, Any]:
    """Parse a JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        parsed = json.loads(text, object_pairs_hook=from_pairs)
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"the JSON is damaged: {error}") from None
    if not isinstance(parsed, dict):
        raise DamagedFileError("the JSON is not an object")
    return parsed


def read_json(path: PathLike) -> dict[str, Any]:
    """The object in a JSON file. Of a repeated key the last value counts, as in transformers.

    Raises:
        FileError: The file is absent, past a limit, or not a JSON object.
    """
    with closing(InputFile(path)) as file:
        if file.size > FILE_BYTES:
            raise FileError(f"{path} has {file.size:,} bytes, above the limit of {FILE_BYTES:,}")
        text = file.read(0, file.size).tobytes()
        if (items := count_items(text)) > FILE_ITEMS:
            raise FileError(f"{path} has {items:,} JSON items, above the limit of {FILE_ITEMS:,}")
        try:
            with naming(path):
                return parse_object(text)
        except DamagedFileError:
            # "A Git LFS pointer" helps more than the place of a syntax error.
            if type(kind := describe(file)) is str:
                raise FileError(f"{path} is {kind}") from None
            raise
