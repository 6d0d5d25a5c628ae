"""How the keys of two models differ."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from q8codec.files.gguf.metadata import Metadata, Stored, entries_of
from q8codec.files.gguf.schema import ValueType
from q8codec.files.gguf.writer import stored_entries
from q8codec.files.source import Source

_SHOWN = 40  # characters of a value
_CONTEXT = 10  # characters before a difference


@dataclass(frozen=True)
class KeyChange:
    """A metadata key that differs between two models. `str` says how, in one line.

    Attributes:
        key: The key.
        change: What became of it in the second model.
        detail: The values, or where they first differ.
    """

    key: str
    change: Literal["removed", "added", "retyped", "changed"]
    detail: str

    def __str__(self) -> str:
        return f"key {self.key!r} was {self.change}: {self.detail}"


def _type_text(entry: Stored) -> str:
    items = entry.item_type
    return entry.type.name if items is None else f"array of {items.name}"


def _text(value: Any) -> str:
    if isinstance(value, list):
        return f"{getattr(value, 'stored_length', len(value)):,} items"
    if isinstance(value, float):
        return f"{value:.9g}"
    if isinstance(value, str) and len(value) > _SHOWN:
        return f"{value[:_SHOWN]!r}..."
    return repr(value)


def _typed_text(entry: Stored) -> str:
    return f"{_text(entry.decode(most_items=0))} ({_type_text(entry)})"


def _comparable(value: Any) -> Any:
    """Floats as their bits, so that NaN equals itself."""
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    return struct.pack("d", value) if isinstance(value, float) else value


def _difference(old: Any, new: Any) -> str:
    if isinstance(old, list | str) and isinstance(new, list | str):
        pairs = enumerate(zip(_comparable(old), _comparable(new), strict=False))
        at = next((i for i, (a, b) in pairs if a != b), min(len(old), len(new)))
        if isinstance(old, list) and len(old) == len(new):
            return f"at item {at:,}, {_difference(old[at], new[at])}"
        if isinstance(old, str) and at >= _SHOWN:
            start = at - _CONTEXT
            return f"at character {at:,}, from ...{_text(old[start:])} to ...{_text(new[start:])}"
    return f"from {_text(old)} to {_text(new)}"


def _change(key: str, old: Stored, new: Stored) -> KeyChange | None:
    if old.type == new.type and bytes(old.data) == bytes(new.data):
        return None
    if _type_text(old) != _type_text(new):
        return KeyChange(key, "retyped", f"from {_typed_text(old)} to {_typed_text(new)}")
    values = old.decode(), new.decode()
    if _comparable(values[0]) == _comparable(values[1]):  # any byte but 0 is a true BOOL
        return None
    return KeyChange(key, "changed", _difference(*values))


def keys_of(model: Source) -> Metadata:
    """As a little-endian GGUF file would hold them."""
    return Metadata(stored_entries(entries_of(model.metadata), big_endian=False))


def key_changes(old: Mapping[str, Stored], new: Mapping[str, Stored]) -> list[KeyChange]:
    """The order of the keys does not count."""
    changes = [
        _change(key, entry, new[key])
        if key in new
        else KeyChange(key, "removed", _typed_text(entry))
        for key, entry in old.items()
    ]
    changes += [KeyChange(key, "added", _typed_text(new[key])) for key in new if key not in old]
    return [change for change in changes if change]


def is_cut_at_nul(old: Stored, new: Stored) -> bool:
    """Whether strings were only cut at their first NUL, as llama-quantize cuts them."""
    if _type_text(old) != _type_text(new) or ValueType.STRING not in (old.type, old.item_type):
        return False
    whole, cut = ([e.decode()] if e.type == ValueType.STRING else e.decode() for e in (old, new))
    return bool([text.partition("\0")[0] for text in whole] == cut)
