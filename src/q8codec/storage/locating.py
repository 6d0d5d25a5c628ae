"""From a source as the user wrote it (a path or a Hugging Face address) to a folder and a file."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from q8codec.errors import FileError
from q8codec.storage.folders import Folder, LocalFolder
from q8codec.storage.identify import Format
from q8codec.storage.shards import series_of
from q8codec.storage.stores import PathLike, file_error
from q8codec.storage.weights import choose_model, choose_tagged

_ADDRESS = re.compile(r"(hf|https?)://|(www\.)?(huggingface|hf)\.co/", re.I)
_REPOSITORY_NAME = re.compile(r"\w[\w-]*/(?!.*\.(gguf|safetensors|np[yz]|json)$)[\w.-]+")


class Location(NamedTuple):
    """A file in a folder. Nothing has been downloaded yet, unless it is an index."""

    folder: Folder
    name: str
    chosen: bool  # by us, as the source named only the folder


def _address(source: PathLike) -> str | None:
    # pathlib turns the two slashes of an address into one.
    text = re.sub(r"^(hf|https?):/(?!/)", r"\1://", os.fspath(source))
    return text if _ADDRESS.match(text) and not os.path.lexists(source) else None


def _local(source: PathLike) -> tuple[LocalFolder, str | None]:
    path = Path(source)
    try:
        os.stat(source)
    except (OSError, ValueError) as error:
        refusal = file_error("read", source, error)
        if _REPOSITORY_NAME.fullmatch(str(source)) and not os.path.exists(path.parent):
            refusal = FileError(f"{refusal}; for a model on Hugging Face, write hf://{source}")
        raise refusal from None
    if path.is_dir():
        return LocalFolder(path), None
    # A link to a shard stands for the model too, whose other shards are beside the target.
    target = path
    while target.is_symlink() and not series_of(target.name):
        target = target.parent / target.readlink()
    path = target if series_of(target.name) else path
    return LocalFolder(path.parent), path.name


def find_model(source: PathLike, formats: Collection[Format] = tuple(Format)) -> Location:
    """The file that a source names or, in a folder, the only model in one of the formats."""
    folder: Folder
    if address := _address(source):
        from q8codec.storage.hub import resolve_address

        folder, name, tag = resolve_address(address)
        if tag:
            path = PurePosixPath(choose_tagged(folder, tag))
            return Location(folder.child(str(path.parent)), path.name, chosen=True)
    else:
        folder, name = _local(source)
    return Location(folder, name or choose_model(folder, formats), chosen=name is None)


def model_folder(source: PathLike, extras: Iterable[str], dispensable: Iterable[str] = ()) -> Path:
    """The folder on this machine that has the files beside a model's weights.

    Args:
        source: A folder, a file in one, or a Hugging Face address. No weights are downloaded.
        extras: Names or shell-style patterns of files to download, such as `1_Pooling/config.json`.
            Those that the model does not have are passed over.
        dispensable: Likewise, but offline these are also passed over if the cache lacks them.

    Raises:
        FileError: The source does not exist, or a download failed.
    """
    if address := _address(source):
        from q8codec.storage.hub import resolve_address

        folder, name, _ = resolve_address(address)
        if name and not folder.has(name):
            folder.fetch(name)  # which says why not
        return folder.fetch_matching(extras, dispensable)
    return _local(source)[0].path
