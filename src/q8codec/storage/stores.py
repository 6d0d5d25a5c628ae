"""Where a tensor's bytes are: in a file, or in an array."""

import io
import mmap
import os
import stat
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from q8codec.codec.arrays import BYTE, Array
from q8codec.codec.pieces import copy_piece
from q8codec.errors import FileError

if TYPE_CHECKING:
    from q8codec.storage.remote import RemoteFile

PathLike: TypeAlias = str | os.PathLike[str]


def file_error(action: str, path: PathLike, error: Exception) -> FileError:
    if isinstance(error, FileNotFoundError):  # Windows words it by the call that failed
        return FileError(f"cannot {action} {path}: No such file or directory")
    return FileError(f"cannot {action} {path}: {getattr(error, 'strerror', None) or error}")


def _version(status: os.stat_result) -> tuple[int, int, int]:
    """What tells a file from its replacement, or from itself after a write."""
    return status.st_ino, status.st_size, status.st_mtime_ns


class Extent(NamedTuple):
    """A range of a remote file."""

    file: "RemoteFile"
    start: int
    end: int


class Store:
    """Bytes that can be read at any offset."""

    file: "InputFile | None" = None  # the file behind them, which must never become an output
    address: Path | str | None = None  # of a whole file: where it can be opened again
    sequential = False  # one thread at a time may read them, and they are slow out of order
    is_remote = False  # reading them takes the network, so it pays to ask early

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        """What a read of these bytes would fetch."""
        return ()

    def read_into(self, buffer: Array, offset: int) -> None:
        raise NotImplementedError

    def read(self, offset: int, size: int) -> Array:
        buffer = np.empty(size, BYTE)
        self.read_into(buffer, offset)
        return buffer

    def view(self, offset: int, size: int) -> Array:
        """As `read`, but without a copy where that is possible."""
        return self.read(offset, size)

    def close(self) -> None:
        """Let go of any file that this store opened."""


class InputFile(Store):
    """A whole file, on disk or on Hugging Face."""

    path: PurePath  # as messages show it
    address: Path | str
    size: int

    @property
    def file(self) -> "InputFile":  # type: ignore[override]
        return self

    def as_stream(self) -> io.RawIOBase:
        """For zipfile."""
        raise NotImplementedError

    def is_stored_at(self, path: Path) -> bool:
        raise NotImplementedError

    def require_unchanged(self) -> None:
        """What was read from a file that another program was writing is no one version of it."""
        raise NotImplementedError


class LocalFile(InputFile):
    """Reads use system calls, which report a file that shrinks; a mapping would crash on one."""

    def __init__(self, path: PathLike) -> None:
        self.path = path = Path(path)
        try:
            # Before opening, which would wait for ever on a pipe.
            if not stat.S_ISREG(path.stat().st_mode):
                raise FileError(f"cannot read {path}: it is a folder, pipe or device, not a file")
            self.stream = open(path, "rb", buffering=0)  # noqa: SIM115
        except (OSError, ValueError) as error:
            raise file_error("read", path, error) from None
        self._close_stream = weakref.finalize(self, self.stream.close)
        self._close_stream.atexit = False  # other exit handlers may still read
        self.address = path.absolute()
        self.status = os.fstat(self.stream.fileno())
        self.size = self.status.st_size
        self._seeking = threading.Lock()
        self._mapped: Array | None = None

    def as_stream(self) -> io.RawIOBase:
        return self.stream

    def is_stored_at(self, path: Path) -> bool:
        return os.path.samestat(path.stat(), self.status)

    def _read_some(self, buffer: Array, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.stream.fileno(), [buffer.data], offset)
        with self._seeking:
            self.stream.seek(offset)
            return self.stream.readinto(buffer.data)

    def _shrunk(self) -> FileError:
        return FileError(f"{self.path} was truncated while it was open")

    def read_into(self, buffer: Array, offset: int) -> None:
        try:
            while buffer.size:
                count = self._read_some(buffer, offset)
                if not count:
                    raise self._shrunk()
                buffer, offset = buffer[count:], offset + count
        except (OSError, ValueError) as error:
            raise file_error("read", self.path, error) from None

    def view(self, offset: int, size: int) -> Array:
        try:
            descriptor = self.stream.fileno()
            self.require_unchanged()
            if self._mapped is None:
                mapping = mmap.mmap(descriptor, self.size, access=mmap.ACCESS_READ)
                self._mapped = np.frombuffer(mapping, BYTE)
        except (OSError, ValueError) as error:
            raise file_error("map", self.path, error) from None
        return self._mapped[offset : offset + size]

    def require_unchanged(self) -> None:
        status = os.fstat(self.stream.fileno())
        if status.st_size < self.size:
            raise self._shrunk()
        if _version(status) != _version(self.status):
            raise FileError(f"{self.path} was changed while it was open")

    def close(self) -> None:
        # The mapping goes with the last array that views it, so those handed out stay valid.
        self._mapped = None
        self._close_stream()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reopened, (self.address, _version(self.status))


class Inputs:
    """Every file that a job has read. None may become its output, or change before it ends.

    With `remote`, weights on Hugging Face are read by ranges unless they are in the cache.
    """

    def __init__(self, *, remote: bool = False) -> None:
        self.remote = remote
        self._files: dict[Path | str, InputFile] = {}

    def once(self, address: Path | str, open_file: Callable[[], InputFile]) -> InputFile:
        if address not in self._files:
            self._files[address] = open_file()
        return self._files[address]

    def open(self, path: PathLike) -> InputFile:
        return self.once(Path(path), lambda: LocalFile(path))

    def __iter__(self) -> Iterator[InputFile]:
        return iter(self._files.values())

    def require_unchanged(self) -> None:
        for file in self:
            file.require_unchanged()

    def close(self) -> None:
        for file in self:
            file.close()


class _Reopened(Store):
    """The copy of a LocalFile.

    It opens the file when it is first read, and not while it is unpickled: an error at that point
    would kill a pool's worker and leave the caller waiting for ever.
    """

    def __init__(self, path: Path, version: tuple[int, int, int]) -> None:
        self.address = self._path = path
        self._version = version
        self._opened: LocalFile | None = None
        self._closed = False

    @property
    def file(self) -> InputFile:  # type: ignore[override]
        if self._closed:
            raise FileError(f"cannot read {self._path}: its model is closed")
        opened = self._opened = self._opened or LocalFile(self._path)
        if _version(os.fstat(opened.stream.fileno())) != self._version:
            raise FileError(f"{self._path} has changed since its model was opened")
        return opened

    def read_into(self, buffer: Array, offset: int) -> None:
        self.file.read_into(buffer, offset)

    def view(self, offset: int, size: int) -> Array:
        return self.file.view(offset, size)

    def close(self) -> None:
        self._closed = True
        if self._opened:
            self._opened.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reopened, (self._path, self._version)


class ArrayStore(Store):
    """An array's bytes in C order. Reads cover whole items."""

    def __init__(self, array: Array) -> None:
        self._array = array if array.ndim else array.reshape(1)

    def read_into(self, buffer: Array, offset: int) -> None:
        array = self._array
        copy_piece(buffer.view(array.dtype), array, array.shape, offset // array.itemsize)
