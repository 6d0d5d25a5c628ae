"""What a file says of itself: the licence, origins and tags from its model card.

llama.cpp computes nothing from these keys, so no fault in a card stops a conversion.
"""

import json
import re
from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from q8codec.errors import DamagedFileError, FetchError, FileError
from q8codec.storage.folders import Folder

CARD = "README.md"
_BYTES_READ = 1 << 20  # enough for a header with an embedder's benchmark results

_HEADER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.M | re.S)
_RESULTS = re.compile(r"^model-index:.*\n([ -].*\n|\n)*", re.M)  # unused, and slow to parse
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
    notes: list[str]  # of what could not be read
    text: str = ""


def _text(folder: Folder) -> str:
    file = folder.open(CARD)
    start = file.read(0, min(file.size, _BYTES_READ)).tobytes()
    return start.decode(json.detect_encoding(start), "replace").replace("\r\n", "\n")


def _fields(text: str) -> dict[str, Any]:
    """The YAML between the two lines of dashes that a card starts with, if it does."""
    if not text.lstrip().startswith("---"):
        return {}
    import yaml  # only here, since it takes a while to import

    if not (found := _HEADER.match(text)):
        raise DamagedFileError("its header does not end with ---")
    if "\N{REPLACEMENT CHARACTER}" in found[1]:
        raise DamagedFileError("its header is not UTF-8")
    # YAML forbids tabs as indents, but real cards have them. Each line keeps its number.
    header = text[: found.end(1)].replace("\t", "  ")
    header = _RESULTS.sub(lambda results: "\n" * results[0].count("\n"), header)
    try:
        # This loader leaves each value as text: the language `no` is not false, nor 1.10 a number.
        fields = yaml.load(header, yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f" in line {mark.line + 1}" if mark else ""
        raise DamagedFileError(f"its YAML is damaged{line}") from None
    if not isinstance(fields, dict):
        raise DamagedFileError("its header is not a list of fields")
    return fields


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


def _is_text(entry: object) -> bool:
    return isinstance(entry, str)


def _is_origin(entry: object) -> bool:
    described = [entry.get(key, "") for key in _ORIGIN_KEYS] if isinstance(entry, dict) else [entry]
    return all(map(_is_text, described))


def _card(text: str) -> Card:
    fields, notes = _fields(text), []
    keys: dict[str, Any] = {}

    def read(names: tuple[str, ...], fits: Callable[[object], bool] = _is_text) -> list[list[Any]]:
        """The entries of each of these fields that has some."""
        found = []
        for name in filter(fields.__contains__, names):
            entries = fields[name] if isinstance(fields[name], list) else [fields[name]]
            if all(map(fits, entries)):
                found.append([entry for entry in entries if entry not in _NOTHING])
            else:
                notes.append(f"left out the field {name} of {CARD}, which is not text")
        return list(filter(None, found))

    for key, names in _TEXTS.items():
        if found := read(names):
            keys[key] = ",".join(found[0])
    for key, (names, hub) in _ORIGINS.items():
        if found := read(names, _is_origin):
            keys[f"{key}.count"] = len(found[0])
            for number, entry in enumerate(found[0]):
                keys |= {f"{key}.{number}.{k}": text for k, text in _origin(entry, hub).items()}
    for key, names in _LISTS.items():
        if found := read(names):
            keys[key] = list(dict.fromkeys(text for texts in found for text in texts))
    return Card({f"general.{key}": value for key, value in keys.items()}, notes, text)


def _read(folder: Folder) -> Card:
    text = ""
    try:
        text = _text(folder) if folder.expects(CARD) else ""
        return _card(text)
    except FileError as error:
        if type(error) is FetchError:  # offline, a note is enough for a card that is not cached
            raise
        loss = "the file has no licence or tags; add them with --set"
        return Card({}, [f"{CARD} was not read, so {loss} ({error})"], text)


def read_card(folder: Folder) -> Card:
    """The `general.` keys of the folder's model card, and a note on whatever cannot be read.

    An adapter that states no licence or no languages has those of its base.
    """
    (keys, notes, text), *bases = map(_read, folder.layers)
    for base in bases:
        text = text or base.text
        for subject in ("general.license", "general.languages"):
            if subject not in keys:
                keys |= {key: base.keys[key] for key in base.keys if key.startswith(subject)}
    return Card(keys, notes, text)
