"""Output that appears whole or not at all: written beside its destination, synced, then named."""

import errno
import os
import stat
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from q8codec.errors import FileError
from q8codec.interruption import heed_interruption, past_undoing
from q8codec.storage.stores import InputFile, PathLike, file_error

_OPEN_FILES = "/proc/self/fd"
_WRITE_BACK_BYTES = 8 << 20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_FULL_SYNC = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY)  # as on a network
_SHARING_VIOLATION = 32  # Windows' error for a file that is in use


def _exists(path: Path) -> FileError:
    return FileError(f"{path} exists; --force (in Python, force=True) replaces it")


def output_path(dest: PathLike) -> Path:
    if os.fspath(dest).endswith(("/", os.sep)):  # Path would drop the slash
        raise FileError(f"cannot write {dest}: it names a folder, not a file")
    return Path(dest)


def require_replaceable(path: Path, inputs: Iterable[InputFile], force: bool) -> None:
    try:
        status = path.lstat()
    except FileNotFoundError as error:
        if not path.parent.exists():
            raise file_error("write", path, error) from None
        return
    except (OSError, ValueError) as error:
        raise file_error("write", path, error) from None
    for file in inputs:
        with suppress(OSError):  # a link to nothing
            if file.is_stored_at(path):
                raise FileError(f"the output {path} is the input {file.path}")
    # Renaming would replace the link itself, and following it could replace a cache's shared file.
    if stat.S_ISLNK(status.st_mode):
        raise FileError(
            f"cannot write {path}: it is a symbolic link to {os.readlink(path)};"
            " name that file, or remove the link"
        )
    if not stat.S_ISREG(status.st_mode):
        raise FileError(f"cannot write {path}: it is a folder, pipe or device, not a file")
    if not force:
        raise _exists(path)
    _require_closed(path)


def _require_closed(path: Path) -> None:
    """Windows replaces no file that is in use. Renaming it to its own name shows whether it is."""
    if os.name != "nt":
        return
    try:
        os.rename(path, path)
    except OSError as error:
        if getattr(error, "winerror", None) == _SHARING_VIOLATION:
            raise FileError(
                f"cannot replace {path}: a program has it open or mapped, and Windows replaces"
                " no such file; close it there, or choose another name"
            ) from None


def _copy_access(descriptor: int, old: os.stat_result) -> None:
    """Give a replacement the old file's owner, group and permissions, as far as we may."""
    if not hasattr(os, "fchown"):  # Windows
        return
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):  # only root may give a file away
            os.fchown(descriptor, owner, group)
    mode = old.st_mode & 0o777
    if os.fstat(descriptor).st_gid != old.st_gid:
        # Our own group gets what everyone else had, and not the old group's rights.
        mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with suppress(OSError):  # FAT has no permissions
        os.fchmod(descriptor, mode)


def _set_size(descriptor: int, size: int) -> None:
    """On Windows, ftruncate writes zeros up to the end. SetEndOfFile only claims the space."""
    if sys.platform == "win32":
        import ctypes
        import msvcrt

        os.lseek(descriptor, size, os.SEEK_SET)
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        if not ctypes.WinDLL("kernel32", use_last_error=True).SetEndOfFile(handle):
            raise ctypes.WinError(ctypes.get_last_error())
    else:
        os.ftruncate(descriptor, size)


def _flush(descriptor: int) -> None:
    """On macOS, fsync leaves the data in the drive's own cache, where a power cut loses it."""
    os.fsync(descriptor)
    if sys.platform != "win32":
        import fcntl

        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
            try:
                fcntl.fcntl(descriptor, full_sync)
            except OSError as error:
                if error.errno not in _NO_FULL_SYNC:
                    raise


class Output:
    """A file of known size that any thread may write at any offset. The rest of it is zeros."""

    def __init__(self, path: Path, size: int, force: bool) -> None:
        self.path, self._size, self._force = path, size, force
        self._temporary = path.parent / f".{path.name[-40:]}.{os.urandom(6).hex()}.part"
        self._earlier = self._temporary.with_suffix(".old")  # for the file that this replaces
        self._status: os.stat_result | None = None
        self._descriptor, self._nameless = -1, False
        self._lock = threading.Lock()
        self._written_back = 0

    def create(self) -> None:
        try:
            self._open()
            with suppress(FileNotFoundError):
                _copy_access(self._descriptor, self.path.stat())
            self._reserve()
        except OSError as error:
            raise file_error(f"write {self._size:,} bytes to", self.path, error) from None

    def _open(self) -> None:
        # A file with no name leaves nothing behind, even after SIGKILL. Only Linux has them.
        if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
            with suppress(OSError):
                self._descriptor = os.open(self.path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
                self._nameless = True
                return
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        self._descriptor = os.open(self._temporary, flags, 0o666)

    def _reserve(self) -> None:
        """Find a full disk now rather than at the end, where the system can tell."""
        if self._size and hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(self._descriptor, 0, self._size)
            except OSError as error:
                if error.errno in _NO_ROOM:
                    raise
        _set_size(self._descriptor, self._size)

    def _write_some(self, data: memoryview, offset: int) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self._descriptor, data, offset)
        with self._lock:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            return os.write(self._descriptor, data)

    def write(self, data: memoryview, offset: int) -> None:
        try:
            while data:
                count = self._write_some(data, offset)
                data, offset = data[count:], offset + count
            self._start_write_back(offset)
        except OSError as error:
            raise file_error("write", self.path, error) from None

    def _start_write_back(self, reached: int) -> None:
        """Keep the disk busy while we compute, so that little is left for fsync."""
        start = self._written_back
        if reached >= start + 2 * _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            self._written_back = start + _WRITE_BACK_BYTES
            # Linux answers this advice by starting to write the range's dirty pages.
            os.posix_fadvise(self._descriptor, start, _WRITE_BACK_BYTES, os.POSIX_FADV_DONTNEED)

    def finish(self) -> None:
        """Make sure that the file is on the disk."""
        with self._writing():
            _flush(self._descriptor)
            self._status = os.fstat(self._descriptor)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            _require_closed(self.path)  # a program may have opened it during the work
            raise file_error("write", self.path, error) from None

    def take_name(self) -> None:
        heed_interruption()
        with self._writing():
            if self._nameless:
                # src_dir_fd only makes Python call linkat, which follows the link in /proc.
                source = f"{_OPEN_FILES}/{self._descriptor}"
                os.link(source, self._temporary, src_dir_fd=self._descriptor)
            self._close()  # Windows renames no open file
            if self._force or not self._link_if_absent():
                os.replace(self._temporary, self.path)

    def set_earlier_aside(self) -> None:
        if self._force:
            with self._writing(), suppress(FileNotFoundError):
                os.replace(self.path, self._earlier)

    def withdraw(self) -> None:
        """Undo `take_name`. It may have been cut short, so only the disk can say if it happened."""
        with suppress(FileNotFoundError):
            if self._status and os.path.samestat(self.path.stat(), self._status):
                self.path.unlink()

    def restore_earlier(self) -> None:
        with suppress(FileNotFoundError):
            os.replace(self._earlier, self.path)

    def drop_earlier(self) -> None:
        with suppress(OSError):
            self._earlier.unlink()

    def _link_if_absent(self) -> bool:
        """Unlike a rename, a link fails if another run has taken the name meanwhile."""
        try:
            os.link(self._temporary, self.path)
        except OSError:
            if os.path.lexists(self.path):
                raise _exists(self.path) from None
            return False  # a file system without hard links
        return True

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def clean_up(self) -> None:
        with suppress(OSError):
            self._close()
        with suppress(OSError):
            self._temporary.unlink()


@contextmanager
def _opened_folder(path: Path) -> Iterator[int | None]:
    try:
        folder = os.open(path, os.O_RDONLY)
    except OSError:  # Windows cannot open a folder
        yield None
        return
    try:
        yield folder
    finally:
        os.close(folder)


def _identity(folder: int) -> tuple[int, int]:
    status = os.fstat(folder)
    return status.st_dev, status.st_ino


def _sync(folders: Iterable[int]) -> None:
    for folder in folders:
        with suppress(OSError):
            _flush(folder)


def _lock(folder: int) -> None:
    """Until the folder is closed, so that two runs cannot each name a part of the shards."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(folder, fcntl.LOCK_EX)


def _publish_together(
    firsts: Sequence[Output], others: Sequence[Output], folders: Sequence[int]
) -> None:
    """No model opens without its first shard, so those go first and come back last.

    What a kill or a power cut leaves in between can then not be taken for a model.
    """
    for folder in folders:
        _lock(folder)
    try:
        for first in firsts:
            first.set_earlier_aside()
        _sync(folders)
        for output in others:
            output.set_earlier_aside()
            output.take_name()
        _sync(folders)
        past_undoing.set()
        for first in firsts:
            first.take_name()
    except BaseException:
        with suppress(OSError):  # then the first shards stay aside, and nothing is lost
            for first in firsts:
                first.withdraw()
            for output in [*others, *firsts]:
                output.withdraw()
                output.restore_earlier()
        raise
    try:
        _sync(folders)
    finally:
        for output in [*firsts, *others]:
            output.drop_earlier()


def publish(models: Sequence[Sequence[Output]]) -> None:
    """Give the finished files of each model their names: all of them or, after an error, none."""
    firsts, others = [model[0] for model in models], [o for model in models for o in model[1:]]
    with ExitStack() as stack:
        opened = [stack.enter_context(_opened_folder(first.path.parent)) for first in firsts]
        # Each once and in one order, since they are locked.
        distinct = {_identity(folder): folder for folder in opened if folder is not None}
        folders = [distinct[identity] for identity in sorted(distinct)]
        if others or len(firsts) > 1:
            _publish_together(firsts, others, folders)
        else:
            past_undoing.set()
            firsts[0].take_name()
            _sync(folders)
