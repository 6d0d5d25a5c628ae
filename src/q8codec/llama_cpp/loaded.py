"""A model's keys as llama.cpp takes them, by the table in `keys.py`.

A file can hold any type under any key, so nothing here takes a value's type for granted.
"""

from collections.abc import Mapping
from typing import Any, Self

from q8codec.files.gguf.metadata import Metadata, Stored
from q8codec.files.gguf.schema import ARCHITECTURE_KEY
from q8codec.files.gguf.writer import stored_entries
from q8codec.files.layout import Listed
from q8codec.files.source import Source
from q8codec.llama_cpp.key_types import KeyType
from q8codec.llama_cpp.keys import (
    ARCHITECTURES,
    KEYS,
    NAMESPACES,
    NEEDED,
    U32,
    Key,
    name_in_table,
    unread,
)
from q8codec.llama_cpp.vocabulary import KIND


class Loaded:
    """Its methods take a key, or a hyperparameter's name as the table has it: `.block_count`."""

    def __init__(self, stored: Mapping[str, Stored], tensors: Mapping[str, Listed]) -> None:
        self.keys: Metadata = Metadata(dict(stored))
        self.tensors = tensors
        self.architecture: str = self.text(ARCHITECTURE_KEY)
        self.kind: str = self.text(KIND)  # of its tokenizer

    @classmethod
    def of(cls, model: Source, tensors: Mapping[str, Listed] | None = None) -> Self:
        keys = model.metadata
        stored = keys.stored if isinstance(keys, Metadata) else stored_entries(keys, False)
        return cls(stored, model.tensors if tensors is None else tensors)

    def key(self, name: str) -> str:
        return self.architecture + name if name.startswith(".") else name

    def row(self, name: str) -> Key | None:
        """None if the table cannot say what llama.cpp makes of the key in this architecture."""
        name = name_in_table(name, self.architecture)
        row = KEYS.get(name)
        if row is None or (name.startswith(".") and self.architecture not in ARCHITECTURES):
            return None
        if row.only_in is None or self.architecture in row.only_in:
            return row
        return unread(row.type)._replace(default=row.default)

    def _default(self, name: str) -> object:
        default = row.default if (row := self.row(name)) else None
        return default(self) if callable(default) else default

    def __getitem__(self, name: str) -> Any:
        """The value, or else its default. One number can stand for the same in every layer."""
        if self.key(name) not in self.keys:
            return None if (default := self._default(name)) is NEEDED else default
        value, row = self.keys[self.key(name)], self.row(name)
        if isinstance(value, list) and row and row.type == U32 and row.other_types:
            is_uniform = 0 < len(value) == value.count(value[0]) == self.count(".block_count")
            return value[0] if is_uniform else value
        return value

    def is_used(self, name: str) -> bool:
        row = self.row(name)
        return row is None or bool(row.effect and (row.used_if is None or row.used_if(self)))

    def is_needed(self, name: str) -> bool:
        return self._default(name) is NEEDED and self.is_used(name)

    def is_custom(self, key: str) -> bool:
        """Whether the key is outside every namespace that llama.cpp reads."""
        return not key.startswith(tuple(f"{name}." for name in (*NAMESPACES, self.architecture)))

    def refusal(self, key: str) -> str | None:
        """Why llama.cpp would not load a key, which it may do even if it then leaves it unused."""
        row, entry = self.row(key), self.keys.stored.get(key)
        if row and entry and not row.takes(kind := KeyType.of(entry)):
            return f"key {key!r} is {kind} in place of {row.type}"
        if row and entry and row.values and self.keys[key] not in row.values:
            return f"key {key!r} is {self.keys[key]!r:.40}, which llama.cpp does not know"
        return None

    def reading(self, name: str) -> object:
        """Two models with the same reading of a key behave alike, however each spells it."""
        if not self.is_used(name):
            return None
        return row.reading(self) if (row := self.row(name)) and row.reading else self[name]

    def text(self, key: str) -> str:
        value = self.keys.get(key)
        return value if isinstance(value, str) else ""

    def items(self, key: str) -> list[Any]:
        value = self.keys.get(key)
        return value if isinstance(value, list) else []

    def count(self, name: str) -> int:
        """A key that should be a whole number, or 0."""
        value = self[name]
        return value if isinstance(value, int) else 0

    def length(self, name: str) -> int | None:
        """Of a list, which is not decoded for this."""
        entry = self.keys.stored.get(self.key(name))
        if entry is None or entry.item_type is None:
            return None
        return int(entry.decode(most_items=0).stored_length)
