"""The commands that give a model's keys the values that they should have."""

import json
import shlex
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from q8codec.errors import DataError
from q8codec.files.gguf.metadata import Metadata, Stored
from q8codec.files.gguf.schema import LITTLE, ValueType
from q8codec.files.source import Source
from q8codec.llama_cpp.key_types import KeyType, Spelled, fitted, standard_type
from q8codec.verify.keys.differences import KeyChange

_LONGEST = 60  # characters of a value that is written out in a command
_CONVERTED = "converted.gguf"


def edit_command(model: Source, options: Iterable[str]) -> str:
    return shlex.join(["q8", "edit", model.place, "mended.gguf", *options])


def _spelled(entry: Stored) -> str | None:
    """None if the value is better passed in a file."""
    value = entry.decode(most_items=_LONGEST)
    if entry.type == ValueType.F32:
        return str(np.float32(value))
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return text if len(text) <= _LONGEST and text.isprintable() else None


def _with_type(key: str, entry: Stored) -> str:
    """The name under which to set a new key. It has the type unless `edit` would choose that."""
    kind, text = KeyType.of(entry), _spelled(entry)
    with suppress(DataError):
        guessed = standard_type(key) or KeyType.of(fitted(Spelled(text or ""), None, LITTLE))
        if guessed == kind:
            return key
    return f"{key}:{kind}"


def mending_command(changes: list[KeyChange], keys: Metadata, source: Source, model: Source) -> str:
    """One line for a shell. `keys` are the source's, and a long one is passed in a file."""
    options, extracted = [], []
    for change in changes:
        key = change.key
        if change.change in ("added", "retyped"):
            options += ["--delete", key]
        if change.change != "added":
            name = key if change.change == "changed" else _with_type(key, keys.stored[key])
            if (text := _spelled(keys.stored[key])) is not None:
                options += ["--set", f"{name}={text}"]
            else:
                extracted.append(key)
                options += ["--set-file", f"{name}={_file_for(key)}"]
    steps, origin = [], source.place
    if extracted and source.is_converted:
        steps, origin = [shlex.join(["q8", "convert", origin, _CONVERTED])], _CONVERTED
    for key in extracted:
        printing = shlex.join(["q8", "inspect", origin, "--key", key, "--raw"])
        steps.append(f"{printing} > {_file_for(key)}")
    return " && ".join([*steps, edit_command(model, options)])


def _file_for(key: str) -> str:
    """A key comes from a file, so only its plain characters may name another."""
    return "".join(c for c in key.rpartition(".")[2] if c.isalnum() or c == "_") + ".value"
