"""A folder of a model's files. The code that finds a model does not know where the folder is."""

import os
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from q8codec.storage.stores import InputFile, Inputs, file_error


class Listing(NamedTuple):
    """The names in a folder."""

    files: list[str]
    folders: list[str]


class Folder(ABC):
    """Names are relative to the folder, with `/` before the name of a file in a sub-folder."""

    is_local: bool
    inputs: Inputs  # where `open` records each file; sub-folders share it

    @property
    @abstractmethod
    def title(self) -> str:
        """What the model in the folder would be called."""

    @abstractmethod
    def place(self, name: str = "") -> str:
        """The folder, or a name in it, as a user would write it."""

    @abstractmethod
    def child(self, name: str) -> "Folder": ...

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether the file is known to exist. It may still be out of reach."""

    @abstractmethod
    def fetch(self, name: str) -> Path:
        """The file's path on this machine, after any download that it needs."""

    @abstractmethod
    def _list(self) -> Listing: ...

    @abstractmethod
    def expects(self, name: str) -> bool:
        """As `has`, for a file that decides a result: false only if it is surely absent.

        Raises:
            FetchError: The Hub is out of reach, and the cache does not know.
        """

    @property
    def layers(self) -> tuple["Folder", ...]:
        """The folder itself or, if it is made of several, each of those from the top down."""
        return (self,)

    def open(self, name: str) -> InputFile:
        return self.inputs.open(self.fetch(name))

    @cached_property
    def listing(self) -> Listing:
        """In order, and without hidden names such as the `._model.gguf` that macOS leaves."""
        return Listing(*(sorted(n for n in names if n[0] != ".") for names in self._list()))


class LocalFolder(Folder):
    is_local = True

    def __init__(self, path: Path, inputs: Inputs | None = None) -> None:
        self.path, self.inputs = path, inputs or Inputs()

    @property
    def title(self) -> str:
        """The folder's name or, in Hugging Face's cache, the repository's."""
        path = Path(os.path.abspath(self.path))
        for parent in path.parents:
            if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
                return parent.parent.name.rpartition("--")[2]
        return path.name

    def place(self, name: str = "") -> str:
        return str(self.path / name)

    def child(self, name: str) -> Folder:
        return LocalFolder(self.path / name, self.inputs)

    def has(self, name: str) -> bool:
        return os.path.exists(self.path / name)

    def expects(self, name: str) -> bool:
        try:
            os.lstat(self.path / name)
        except (OSError, ValueError) as error:
            return isinstance(error, PermissionError)  # `open` then says so
        return True

    def fetch(self, name: str) -> Path:
        return self.path / name

    def _list(self) -> Listing:
        listing = Listing([], [])
        try:
            with os.scandir(self.path) as entries:
                for entry in entries:
                    (listing.folders if entry.is_dir() else listing.files).append(entry.name)
        except OSError as error:
            raise file_error("read", self.path, error) from None
        return listing
