"""An open model, in any format: its tensors, its metadata and the files behind them."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import islice
from operator import attrgetter
from typing import Any, Self

from q8codec.errors import DamagedFileError, UnknownNameError
from q8codec.files.tensor import StoredTensor
from q8codec.storage.stores import InputFile

_NAMES_TO_COMPARE = 5000  # difflib is slow


def unknown_name(what: str, name: object, known: Iterable[str]) -> UnknownNameError:
    import difflib

    text, names = str(name), list(known)
    near = [candidate for candidate in names if text.lower() in candidate.lower()][:3]
    near = near or difflib.get_close_matches(text, list(islice(names, _NAMES_TO_COMPARE)))
    hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
    return UnknownNameError(f"no {what} is named {name!r}{hint}")


def matching(patterns: str | Iterable[str], names: Collection[str], what: str) -> set[str]:
    """The names that equal a pattern or match it as a shell would. Each must match some."""
    matches: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
        if not found:
            raise unknown_name(what, pattern, names)
        matches |= found
    return matches


class Tensors(dict[str, StoredTensor]):
    def __missing__(self, name: str) -> StoredTensor:
        raise unknown_name("tensor", name, self)

    def matching(self, patterns: str | Iterable[str]) -> set[str]:
        return matching(patterns, self, "tensor")


def truncated(tensor: StoredTensor, file_size: int, end_of_data: int) -> str:
    lost = min(tensor.nbytes, tensor.offset + tensor.nbytes - file_size)
    return (
        f"truncated: {tensor.place} lacks {lost:,} of its {tensor.nbytes:,} bytes,"
        f" and {end_of_data - file_size:,} bytes are missing from the file"
    )


def placement_faults(tensors: list[StoredTensor], file_size: int) -> list[str]:
    """Overlaps and a missing end, among the tensors of one file."""
    faults, cut = [], None
    end, last = 0, None
    for tensor in sorted(tensors, key=attrgetter("offset")):
        if not tensor.nbytes:
            continue
        if tensor.offset < end and last:
            faults.append(f"{last.place} and {tensor.place} overlap at byte {tensor.offset:,}")
        if tensor.offset + tensor.nbytes > end:
            end, last = tensor.offset + tensor.nbytes, tensor
            if end > file_size and not cut:
                cut = tensor
    return [truncated(cut, file_size, end), *faults] if cut else faults


class StoredModel:
    """The library's own view of a model. Callers get it wrapped in a `Model`."""

    def __init__(self) -> None:
        self.format = ""
        self.metadata: Mapping[str, Any] = {}
        self.tensors = Tensors()
        self.files: list[InputFile] = []
        self.big_endian = False
        self.headers: list[Any] = []  # of a GGUF model, one for each file
        self.faults: list[str] = []  # damage that still let the header be read

    def add_file(self, file: InputFile) -> InputFile:
        self.files.append(file)
        return file

    def add_tensors(self, tensors: list[StoredTensor], file: InputFile) -> None:
        for tensor in tensors:
            if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                self.faults.append(f"{file.path}: {tensor.place} appears more than once")

    def require_sound(self) -> None:
        if self.faults:
            raise DamagedFileError(self.faults[0])

    def close(self) -> None:
        for file in self.files:
            file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
