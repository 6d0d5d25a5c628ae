"""What a file says of itself: the licence, origins and tags from its model card.

llama.cpp computes nothing from these keys, so no fault in a card stops a conversion.
"""

import json
import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from q8codec.errors import DamagedFileError, FetchError, FileError
from q8codec.storage.folders import Folder

CARD = "README.md"
# The largest real headers list an embedder's benchmark results, in some hundred kilobytes.
_MOST_BYTES, _MOST_ITEMS, _MOST_DEPTH = 1 << 20, 200_000, 50
_MOST_LISTED, _MOST_CHARACTERS = 10_000, 100_000  # in one field, with its aliases written out
_MOST_ORIGINS = 500

_OPENING, _CLOSING = re.compile(r"\s*---[ \t]*\n"), re.compile(r"^---[ \t]*$", re.M)
_NOTHING = ("", "~", "null")
_HUB = "https://huggingface.co/"
_REPOSITORY = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)")
_VERSION = re.compile(r"v\d+(\.\d+)*")


def _own(field: str) -> tuple[str, str]:
    return field, f"model_{field}"


# Each key after "general.", with the fields of a card that may hold it. The first one counts.
_TEXTS = {
    "license": ("license",),
    "license.name": ("license_name",),
    "license.link": ("license_link",),
    "author": (*_own("author"), "model_creator"),
    "basename": (*_own("basename"), "model_type"),
    **{key: _own(key) for key in ("version", "organization", "description", "finetune")},
    "size_label": _own("size_label"),
    **{f"source.{key}": _own(key) for key in ("url", "doi", "uuid", "repo_url")},
}
# Of these, all the fields count.
_LISTS = {"tags": ("tags", "pipeline_tag"), "languages": ("languages", "language")}
# What the model was made from: the fields, and where the Hub keeps such repositories.
_ORIGINS = {
    "base_model": (("base_model", "base_models", "base_model_sources"), _HUB),
    "dataset": (("datasets", "dataset", "dataset_sources"), f"{_HUB}datasets/"),
}
_ORIGIN_KEYS = (
    "name", "author", "version", "organization", "description", "url", "doi", "uuid", "repo_url",
)  # fmt: skip


class Card(NamedTuple):
    keys: dict[str, Any]
    notes: list[str]


def _header(folder: Folder) -> str:
    """The YAML between the two lines of dashes that a card starts with, if it does."""
    file = folder.open(CARD)
    start = file.read(0, min(file.size, _MOST_BYTES)).tobytes()
    text = start.decode(json.detect_encoding(start), "replace").replace("\r\n", "\n")
    if not (opening := _OPENING.match(text)):
        return ""
    if not (closing := _CLOSING.search(text, opening.end())):
        raise DamagedFileError(f"its header does not end with --- within {_MOST_BYTES:,} bytes")
    header = text[: closing.start()]
    if "\N{REPLACEMENT CHARACTER}" in header:
        raise DamagedFileError("its header is not UTF-8")
    return header.replace("\t", "  ")  # YAML forbids tabs as indents, but real cards have them


def _parse(header: str) -> dict[str, Any]:
    import yaml  # only here, since it takes a while to import

    # This loader leaves every value as text, so the language `no` is not false, nor 1.10 a number.
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        depth = 0  # loading recurses, in C
        for count, event in enumerate(yaml.parse(header, loader)):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > _MOST_DEPTH or count > _MOST_ITEMS:
                raise DamagedFileError(
                    f"its header has over {_MOST_ITEMS:,} items or {_MOST_DEPTH} levels"
                )
        fields = yaml.load(header, loader) or {}
    except yaml.MarkedYAMLError as error:
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DamagedFileError(f"its YAML is damaged{line}: {error.problem!s:.80}") from None
    except yaml.YAMLError:
        raise DamagedFileError("its header has characters that YAML does not allow") from None
    if not isinstance(fields, dict):
        raise DamagedFileError("its header is not a list of fields")
    return fields


def _entries(fields: Mapping[str, Any], name: str, *, described: bool = False) -> list[Any]:
    """A field's texts or, if they may be `described`, also its objects of texts."""
    value = fields.get(name, [])
    entries = value if isinstance(value, list) else [value]
    if len(entries) > (most := _MOST_ORIGINS if described else _MOST_LISTED):
        raise DamagedFileError(f"{name} has over {most:,} entries")
    texts = []
    for entry in entries:
        is_object = described and isinstance(entry, dict)
        texts += [entry.get(key, "") for key in _ORIGIN_KEYS] if is_object else [entry]
    if not all(isinstance(text, str) for text in texts):
        raise DamagedFileError(f"{name} is neither text nor a list of texts")
    if sum(map(len, texts)) > _MOST_CHARACTERS:
        raise DamagedFileError(f"{name} has over {_MOST_CHARACTERS:,} characters")
    return [entry for entry in entries if entry not in _NOTHING]


def _title(name: str) -> str:
    """As llama.cpp's converter spells a name: "mistral-7b-v0.1" is "Mistral 7b v0.1"."""
    words = []
    for word in name.replace("-", " ").split():
        is_number = word[0].isdigit() or _VERSION.fullmatch(word)
        words.append(word.title() if word.islower() and not is_number else word)
    return " ".join(words)


def _origin(entry: str | dict[str, str], hub: str) -> dict[str, str]:
    """The keys of a base model or a data set."""
    if isinstance(entry, dict):
        return {key: entry[key] for key in _ORIGIN_KEYS if entry.get(key)}
    if repository := _REPOSITORY.fullmatch(entry.removeprefix(hub)):
        owner, name = repository.groups()
        keys = {
            "name": _title(name),
            "organization": _title(owner),
            "repo_url": hub + repository[0],
        }
        versions = list(filter(_VERSION.fullmatch, name.split("-")))
        return keys | ({"version": "-".join(versions)} if versions else {})
    if "://" in entry:
        return {"repo_url": entry}
    # Trainers write the path of a local model, whose folders are not for publishing.
    return {"name": _title(PureWindowsPath(entry).name)}


def _keys(fields: Mapping[str, Any]) -> Card:
    keys: dict[str, Any] = {}
    notes = []

    def read(names: tuple[str, ...], *, described: bool = False) -> list[list[Any]]:
        """The entries of each of these fields that has some."""
        found = []
        for name in names:
            try:
                found.append(_entries(fields, name, described=described))
            except DamagedFileError as error:
                notes.append(f"left out a field of {CARD}: {error}")
        return list(filter(None, found))

    for key, names in _TEXTS.items():
        if found := read(names):
            keys[key] = ",".join(found[0])
    for key, (names, hub) in _ORIGINS.items():
        if found := read(names, described=True):
            keys[f"{key}.count"] = len(found[0])
            for number, entry in enumerate(found[0]):
                keys |= {f"{key}.{number}.{k}": text for k, text in _origin(entry, hub).items()}
    for key, names in _LISTS.items():
        if found := read(names):
            keys[key] = list(dict.fromkeys(text for texts in found for text in texts))
    return Card({f"general.{key}": value for key, value in keys.items()}, notes)


def _read(folder: Folder) -> Card:
    try:
        header = _header(folder) if folder.expects(CARD) else ""
        return _keys(_parse(header)) if header else Card({}, [])
    except FileError as error:
        if type(error) is FetchError:  # offline, a note is enough for a card that is not cached
            raise
        advice = "the file has no licence or tags; add them with --set"
        return Card({}, [f"{CARD} was not read, so {advice} ({error})"])


def read_card(folder: Folder) -> Card:
    """The `general.` keys of the folder's model card, and a note on whatever cannot be read.

    An adapter that states no licence or no languages has those of its base.
    """
    (keys, notes), *bases = map(_read, folder.layers)
    for base in bases:
        for subject in ("general.license", "general.languages"):
            if subject not in keys:
                keys |= {key: base.keys[key] for key in base.keys if key.startswith(subject)}
    return Card(keys, notes)
