"""A model's JSON settings, read through calls that check each value's type and range."""

import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn

from q8codec.errors import DataError

OTHER_CONVERTER = "llama.cpp's convert_hf_to_gguf.py"
_MOST_COUNT = 2**31 - 1
_FLOAT32_RANGE = 1e-37, 1e38
_SHOWN = 60


def shown(value: object) -> str:
    """A value as JSON spells it, cut short."""
    text = json.dumps(value)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


class Config:
    """Settings over their defaults.

    A default may be a function of the config, which then also stands in for a `null`.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        defaults: Mapping[str, Any] | None = None,
        place: str = "config.json",
    ) -> None:
        self.values, self._defaults, self._place = values, defaults or {}, place
        self._changes: dict[str, Any] = {}
        self._sizes: dict[str, int] = {}

    def changed(self, changes: Mapping[str, Any]) -> "Config":
        """`values` is shared, not copied: each of hundreds of layers has a config."""
        config = Config(self.values, self._defaults, self._place)
        config._changes = {**self._changes, **changes}
        return config

    def _has(self, key: str) -> bool:
        return self.get(key) is not None or key in self.values

    def refuse(self, key: str, reason: str) -> NoReturn:
        state = f"is {shown(self.get(key))}" if self._has(key) else "is missing"
        raise DataError(f"{self._place}: {key} {state}, but {reason}")

    def get(self, key: str) -> Any:
        if key in self._changes:
            return self._changes[key]
        default = self._defaults.get(key)
        if not callable(default):
            return self.values.get(key, default)
        return default(self) if self.values.get(key) is None else self.values[key]

    def count(self, key: str, least: int = 1, most: int = _MOST_COUNT) -> int:
        value = self.get(key)
        if not (_is_number(value) and least <= value <= most and value == int(value)):
            self.refuse(key, f"it must be a whole number from {least} to {most:,}")
        return int(value)

    def number(self, key: str, least: float = _FLOAT32_RANGE[0]) -> float:
        value = self.get(key)
        if not (_is_number(value) and least <= value <= _FLOAT32_RANGE[1]):
            self.refuse(key, "it must be a positive number that a float32 can hold")
        return float(value)

    def flag(self, key: str) -> bool:
        value = self.get(key)
        if value not in (None, False, True):
            self.refuse(key, "it must be true or false")
        return bool(value)

    def items(self, key: str, length: int | None = None) -> list[Any]:
        value = self.get(key)
        if not isinstance(value, list) or length not in (None, len(value)):
            self.refuse(key, "it must be a list" + f" of {length} items" * (length is not None))
        return value

    def listed(self, key: str, length: int | None = None) -> "Config":
        """A list, as settings named `key[0]`, `key[1]` and so on."""
        values = {f"{key}[{number}]": item for number, item in enumerate(self.items(key, length))}
        return Config(values, place=self._place)

    def section(self, key: str) -> Mapping[str, Any]:
        value = self.get(key)
        if not isinstance(value, dict | None):
            self.refuse(key, "it must be an object")
        return value or {}

    def inner(self, key: str) -> "Config":
        """A section, as settings of its own."""
        return Config(self.section(key), place=self._place)

    def require(self, key: str, *allowed: object) -> None:
        """Refuse a setting that llama.cpp would ignore, and so run some other model.

        A `null` is not the default. To transformers it is false, so it passes only where false or
        nothing is wanted.
        """
        value = self.get(key)
        passes_as_false = value is None and not (allowed and all(allowed))
        if self._has(key) and value not in allowed and not passes_as_false:
            choices = f"only with {' or '.join(map(shown, allowed))}" if allowed else "without it"
            self.refuse(key, f"llama.cpp runs this family {choices}; use transformers for it")

    def size(self, formula: str) -> int:
        """The value of a sum of products of keys and digits, such as "2*heads*head_dim+extra"."""
        if formula not in self._sizes:
            terms = (term.split("*") for term in formula.split("+"))
            self._sizes[formula] = sum(
                math.prod(int(word) if word.isdigit() else self.count(word) for word in words)
                for words in terms
            )
        return self._sizes[formula]
