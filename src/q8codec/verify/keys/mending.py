"""What to do about keys that are not what they should be."""

import json
import shlex
from collections.abc import Iterable

import numpy as np

from q8codec.files.gguf.metadata import Metadata, Stored
from q8codec.files.gguf.schema import ValueType
from q8codec.llama_cpp.key_types import KeyType
from q8codec.llama_cpp.keys import standard_type
from q8codec.verify.keys.differences import KeyChange

_LONGEST = 60  # characters of a value that is written out in a command
_MAKE_AGAIN = "Make the file again from its source. If you meant this, change the source too"


def edit_command(path: str, options: Iterable[str]) -> str:
    return shlex.join(["q8", "edit", path, "mended.gguf", *options])


def _spelled(entry: Stored) -> str | None:
    """None if the value is too long for a command."""
    value = entry.decode(most_items=_LONGEST)
    if entry.type == ValueType.F32:
        return str(np.float32(value))
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return text if len(text) <= _LONGEST and text.isprintable() else None


def cure(changes: list[KeyChange], right: Metadata, path: str) -> str:
    """A sentence, with a command if the values are short."""
    options = []
    for change in changes:
        key = change.key
        if change.change in ("added", "retyped"):
            options += ["--delete", key]
        if change.change != "added":
            kind, text = KeyType.of(right.stored[key]), _spelled(right.stored[key])
            if text is None:
                return _MAKE_AGAIN
            has_its_type = change.change == "changed" or kind == standard_type(key)
            options += ["--set", f"{key}={text}" if has_its_type else f"{key}:{kind}={text}"]
    return f"To mend it: {edit_command(path, options)}"
