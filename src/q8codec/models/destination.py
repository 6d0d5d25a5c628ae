"""Refuses an output's name that would mislead, or under which it could not be opened again."""

from collections.abc import Sequence
from pathlib import Path

from q8codec.errors import DataError, FileError
from q8codec.models.plan import PlannedFile
from q8codec.storage.atomic import output_path, require_replaceable
from q8codec.storage.folders import LocalFolder
from q8codec.storage.shards import numbered_shards, series_of
from q8codec.storage.stores import InputFile, PathLike


def gguf_path(dest: PathLike) -> Path:
    path = output_path(dest)
    if path.suffix.lower() in (".safetensors", ".npy", ".npz"):
        raise DataError(f"{path} would be GGUF, not {path.suffix[1:]}; name it .gguf")
    return path


def require_whole_name(files: Sequence[PlannedFile], inputs: Sequence[InputFile]) -> None:
    """A whole model must not replace one shard of another, or look for shards that it lacks."""
    path = files[0].path
    if len(files) > 1 or not series_of(path.name):
        return
    require_replaceable(path, inputs, force=True)  # which has the better message for an input
    folder = LocalFolder(path.parent)
    others = [name for name in numbered_shards(folder, path.name) if name != path.name]
    # A GGUF file says in its keys that it is whole, so alone it can have any name.
    if path.suffix.lower() == ".gguf":
        others = [name for name in others if folder.has(name)]
    if others:
        raise FileError(
            f"{path} is named as one of several shards, but would hold the whole model;"
            " leave the numbers out of its name"
        )
