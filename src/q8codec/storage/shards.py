"""Shards: the files of a model that is split. They are known by their names, or by an index."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from q8codec.errors import DamagedFileError, FetchError, FileError, NotCachedError
from q8codec.phrases import some_of
from q8codec.storage.folders import Folder
from q8codec.storage.json_files import read_json
from q8codec.storage.stores import InputFile

# Writers differ in the digits, and diffusers has put a variant such as `.fp16` after the count.
# A count padded with zeros marks a shard whatever follows, such as `-bf16` or a browser's ` (1)`.
_SHARD = re.compile(
    r"(.*[-_.])(\d{1,6})"
    r"([-_]of[-_](\d{1,6})(?:\.\w+|(?<=00\d\d\d)[-_ (][^/]{0,40})?\.(?:gguf|safetensors))",
    re.DOTALL | re.I,
)
MOST_SHARDS = 65_535  # GGUF counts them in 16 bits
_SLICE = re.compile(r"consolidated\.\d+\.safetensors")
_INDEX = re.compile(r".*\.safetensors\.index(\.\w+)?\.json", re.DOTALL | re.I)


def shard_name(prefix: str, number: int, count: int) -> str:
    """A GGUF shard's name, as llama.cpp expects it. `number` counts from 0, as `split.no` does."""
    return f"{prefix}-{number + 1:05}-of-{count:05}.gguf"


def shard_path(dest: Path, number: int, count: int) -> Path:
    """Where a shard goes when the model as a whole is to be written to `dest`."""
    return dest.with_name(shard_name(dest.name.removesuffix(".gguf"), number, count))


class Series(NamedTuple):
    """What the names of one model's shards have in common: all but the number."""

    before: str
    after: str
    length: int


def series_of(name: str) -> Series | None:
    match = _SHARD.fullmatch(name)
    return Series(match[1], match[3], int(match[4])) if match else None


def numbered_shards(folder: Folder, name: str) -> list[str]:
    """The names, in order, of all the shards that this name implies. Some may be absent."""
    match = _SHARD.fullmatch(name)
    if not match:
        return [name]
    before, digits, after, count = match.groups()
    if int(count) > MOST_SHARDS:
        raise FileError(
            f"{folder.place(name)} implies more shards than the limit of {MOST_SHARDS:,}"
        )
    # `10-of-12` does not show whether the first is `1` or `01`.
    padded = digits.startswith("0") or folder.has(f"{before}{1:0{len(digits)}}{after}")
    width = len(digits) if padded else 1
    names = [f"{before}{number:0{width}}{after}" for number in range(int(count) + 1)]
    # Some safetensors writers count from 0, and give the last number in place of the count.
    if name.lower().endswith(".gguf") or not folder.expects(names[0]):
        del names[0]
    if name not in names:
        raise FileError(f"{folder.place(name)} is named as a shard, but its number is impossible")
    return names


def open_shards(folder: Folder, names: list[str], hint: str = "") -> list[InputFile]:
    """If one is missing, none is downloaded."""
    if missing := [name for name in names if not folder.expects(name)]:
        numbers = f"shard {names.index(missing[0]) + 1} of {len(names)}"
        raise DamagedFileError(
            f"{numbers} is missing: {some_of(missing, spell=folder.place)}{hint}"
        )
    return [folder.open(name) for name in names]


def refuse_slice(folder: Folder, name: str) -> None:
    """Meta's and Mistral's numbered files each hold a slice of every tensor, for one GPU."""
    if _SLICE.fullmatch(name) and sum(map(bool, map(_SLICE.fullmatch, _siblings(folder)))) > 1:
        raise FileError(
            f"{folder.place(name)} holds only one GPU's slice of each tensor;"
            " use the model's Hugging Face layout, with a model.safetensors.index.json"
        )


def is_index_name(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


class Index(NamedTuple):
    """A safetensors shard index: its file, and the name of the shard that holds each tensor."""

    file: InputFile
    shard_of: dict[str, str]

    def shards(self, folder: Folder) -> list[str]:
        """Those that it lists, and any others of their series, which a stale index leaves out."""
        listed = set(self.shard_of.values())
        series = set(map(series_of, listed)) - {None}
        return sorted(listed | {n for n in _siblings(folder) if series_of(n) in series})


def read_index(file: InputFile) -> Index:
    """Names are judged as written, not resolved: the Hugging Face cache links every file away."""
    path, shard_of = file.path, read_json(file).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
        raise FileError(
            f"{path} is JSON, but not a shard index: it has no weight_map of file names"
        )
    if not shard_of:
        raise DamagedFileError(f"{path} lists no tensors")
    for shard in set(shard_of.values()):
        written = PureWindowsPath(shard)  # which takes both kinds of slash, and drives
        if written.anchor or ".." in written.parts:
            raise DamagedFileError(f"{path}: the shard {shard!r} is outside the index's folder")
    return Index(file, {tensor: shard.removeprefix("./") for tensor, shard in shard_of.items()})


def _siblings(folder: Folder) -> Iterable[str]:
    with suppress(FileError):  # a file can be readable in a folder that cannot be listed
        return folder.listing.files
    return list(filter(folder.has, ["model.safetensors.index.json"]))


def _is_all_the_weights(folder: Folder, name: str) -> bool:
    """Whether the file and its series leave nothing in the folder that an index could add."""
    weights = {each for each in _siblings(folder) if each.lower().endswith(".safetensors")}
    return weights.issubset(numbered_shards(folder, name))


def index_listing(folder: Folder, name: str, *, skip_damaged: bool) -> Index | None:
    """The index in the folder that has this file as one of several shards."""
    for candidate in filter(is_index_name, _siblings(folder)):
        try:
            index = read_index(folder.open(candidate))
        except FileError as error:
            is_needless = isinstance(error, NotCachedError) and _is_all_the_weights(folder, name)
            if is_needless or (skip_damaged and not isinstance(error, FetchError)):
                continue
            raise type(error)(f"cannot tell whether {name} is only a shard: {error}") from None
        shards = index.shards(folder)
        if name in shards and len(shards) > 1:
            return index
    return None
