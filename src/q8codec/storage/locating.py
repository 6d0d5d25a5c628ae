"""From an address as the user wrote it (a path, or one on Hugging Face) to a folder and a file."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from q8codec.errors import FileError
from q8codec.storage.folders import Folder, LocalFolder
from q8codec.storage.identify import Format
from q8codec.storage.shards import series_of
from q8codec.storage.stores import Inputs, PathLike, file_error
from q8codec.storage.weights import ADAPTER_CONFIG, choose_model, choose_tagged, has_adapter

_ADDRESS = re.compile(r"(hf|https?)://|(www\.)?(huggingface|hf)\.co/", re.I)
_REPOSITORY_NAME = re.compile(r"\w[\w-]*/(?!.*\.(gguf|safetensors|np[yz]|json)$)[\w.-]+")


class Location(NamedTuple):
    """A folder, pinned if it is on the Hub. Nothing has been downloaded yet."""

    folder: Folder
    name: str | None  # of a file in it, unless the address is the folder's
    place: str  # the address as the user wrote it
    by_tag: bool = False

    @property
    def is_guessed(self) -> bool:
        """Whether we choose the file, and not the user."""
        return self.by_tag or self.name is None

    @property
    def is_adapter(self) -> bool:
        """Whether it is an adapter's folder as PEFT saves one, or one of the adapter's files."""
        name = self.name or ADAPTER_CONFIG
        is_its_file = name.startswith("adapter_model") or name == ADAPTER_CONFIG
        return is_its_file and has_adapter(self.folder)

    def model_name(self, formats: Collection[Format] = tuple(Format)) -> str:
        """The file that the address names or, in a folder, the only model in one of the formats."""
        return self.name or choose_model(self.folder, formats)


def _hub_address(source: PathLike) -> str | None:
    # pathlib turns the two slashes of an address into one, and on Windows into a backslash.
    text = re.sub(r"^(hf|https?):/(?!/)", r"\1://", os.fspath(source).replace(os.sep, "/"))
    return text if _ADDRESS.match(text) and not os.path.lexists(source) else None


def _local(source: PathLike) -> tuple[Path, str | None]:
    path = Path(source)
    try:
        os.stat(source)
    except (OSError, ValueError) as error:
        refusal = file_error("read", source, error)
        if _REPOSITORY_NAME.fullmatch(str(source)) and not os.path.exists(path.parent):
            refusal = FileError(f"{refusal}; for a model on Hugging Face, write hf://{source}")
        raise refusal from None
    if path.is_dir():
        return path, None
    # A link to a shard stands for the model too, whose other shards are beside the target.
    target = path
    while target.is_symlink() and not series_of(target.name):
        target = target.parent / target.readlink()
    path = target if series_of(target.name) else path
    return path.parent, path.name


def locate(
    address: PathLike | Location, inputs: Inputs | None = None, *, remote: bool | None = None
) -> Location:
    """Resolve an address. Do so once for a job: a branch on the Hub can move in the meantime.

    What is read through the result joins `inputs`, if those of a job under way are given.
    With `remote`, weights on the Hub are read by ranges. By default, they are if the job's are.
    """
    if isinstance(address, Location):
        return address
    inputs, place = inputs or Inputs(remote=bool(remote)), os.fspath(address)
    if not (on_hub := _hub_address(address)):
        path, name = _local(address)
        return Location(LocalFolder(path, inputs), name, place)
    from q8codec.storage.hub import resolve_address

    folder, name, tag = resolve_address(on_hub, inputs, inputs.remote if remote is None else remote)
    if tag:
        tagged = PurePosixPath(choose_tagged(folder, tag))
        return Location(folder.child(str(tagged.parent)), tagged.name, place, by_tag=True)
    if name and not folder.has(name):
        folder.fetch(name)  # which says why not
    return Location(folder, name, place)
