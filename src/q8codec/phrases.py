"""Phrases that many messages share."""

from collections.abc import Callable, Sequence
from typing import Any


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some_of(items: Sequence[Any], most: int = 1, spell: Callable[[Any], str] = repr) -> str:
    """The first few, such as "'a', 'b' and 7 more"."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(spell, items[:most])) + more
