"""The tokenizer's files as text and as checked JSON, within limits that bound the work."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from q8codec.errors import DamagedFileError, FileError, naming

MOST_FILE_BYTES = 64 << 20
MOST_JSON_ITEMS = 4_000_000

Content = TypeVar("Content")


@contextmanager
def parsing(name: str) -> Iterator[None]:
    """Turn what the system or a parser raises into an error that names the file."""
    with naming(name):
        try:
            yield
        except OSError as error:
            raise FileError(f"cannot be read: {error.strerror}") from None
        except (ValueError, msgspec.MsgspecError, RecursionError) as error:
            raise DamagedFileError(f"damaged: {error}") from None


def is_present(path: Path) -> bool:
    """A broken link counts, so that a file that was meant to be there is never passed over."""
    return path.is_symlink() or path.exists()


def read_bytes(path: Path) -> bytes:
    size = path.stat().st_size
    if not path.is_file():
        raise FileError("not a regular file")
    if size > MOST_FILE_BYTES:
        raise FileError(f"its {size:,} bytes are above the limit of {MOST_FILE_BYTES:,}")
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise FileError("a Git LFS pointer, not the file: run `git lfs pull`")
    return data


def _read_utf8(path: Path) -> bytes:
    data = read_bytes(path)
    encoding = json.detect_encoding(data)
    return data if encoding == "utf-8" else data.decode(encoding).encode()


def _read_json(path: Path) -> bytes:
    data = _read_utf8(path)
    if data.count(b",") > MOST_JSON_ITEMS:
        raise FileError(f"it has more JSON items than the limit of {MOST_JSON_ITEMS:,}")
    return data


def read_text(path: Path) -> str:
    """With line ends as Python's text files give them, which is how transformers reads."""
    with parsing(path.name):
        return _read_utf8(path).decode().replace("\r\n", "\n").replace("\r", "\n")


def read_large_json(path: Path, kind: type[Content]) -> Content:
    """Builds only what `kind` asks for."""
    with parsing(path.name):
        return msgspec.json.decode(_read_json(path), type=kind)


def read_settings(path: Path, kind: type[Content]) -> Content:
    """A missing file is an empty one. Python wrote these, so they may hold `Infinity`."""
    with parsing(path.name):
        settings = json.loads(_read_json(path)) if is_present(path) else {}
        # Through JSON again, which refuses the lone surrogates that UTF-8 cannot hold.
        return msgspec.json.decode(msgspec.json.encode(settings), type=kind)
