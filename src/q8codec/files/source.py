"""`Source`, the library's one view of an open model, and its tensors by name."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import islice
from operator import attrgetter
from typing import Any, Self

from q8codec.errors import DamagedFileError, UnknownNameError
from q8codec.files.tensor import StoredTensor
from q8codec.phrases import some_of
from q8codec.storage.folders import Folder
from q8codec.storage.stores import InputFile, Inputs

_NAMES_TO_COMPARE = 5000  # difflib is slow


def unknown_name(what: str, name: object, known: Iterable[str]) -> UnknownNameError:
    import difflib

    text, names = str(name), list(known)
    near = [candidate for candidate in names if text.lower() in candidate.lower()][:3]
    near = near or difflib.get_close_matches(text, list(islice(names, _NAMES_TO_COMPARE)))
    hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
    return UnknownNameError(f"no {what} is named {name!r}{hint}")


def patterns(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def matching(given: str | Iterable[str], names: Collection[str], what: str) -> set[str]:
    """The names that equal a pattern or match it as a shell would. Each must match some."""
    matches: set[str] = set()
    for pattern in patterns(given):
        found = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
        if not found:
            raise unknown_name(what, pattern, names)
        matches |= found
    return matches


class Tensors(dict[str, StoredTensor]):
    def __missing__(self, name: str) -> StoredTensor:
        raise unknown_name("tensor", name, self)

    def matching(self, given: str | Iterable[str]) -> set[str]:
        return matching(given, self, "tensor")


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


@dataclass(eq=False)
class Source:
    """A model that is open for reading, in any format. Callers get it wrapped in a `Model`.

    Whatever is done to a model before it is written or compared gives another `Source`, by
    `changed`. They all share the same open files, and closing any closes them.
    """

    folder: Folder  # resolved once; files beside the weights are read through it
    place: str  # the address as the user wrote it
    format: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    tensors: Tensors = field(default_factory=Tensors)
    notes: Sequence[str] = ()  # what a user should be told of how it was read
    files: list[InputFile] = field(default_factory=list)  # the weights and their index
    big_endian: bool = False
    headers: list[Any] = field(default_factory=list)  # of a GGUF model, one for each file
    faults: list[str] = field(default_factory=list)  # damage that still let the header be read
    is_converted: bool = False  # a checkpoint, seen as the GGUF that llama.cpp runs

    @property
    def inputs(self) -> Inputs:
        """Every file that was read: the weights, and settings, a base or an importance matrix."""
        return self.folder.inputs

    def changed(self, *, notes: Iterable[str] = (), **fields: Any) -> "Source":
        """With other fields, and with further notes."""
        return replace(self, notes=[*self.notes, *notes], **fields)

    def add_file(self, file: InputFile) -> InputFile:
        if file not in self.files:
            self.files.append(file)
        return file

    def add_tensors(self, tensors: list[StoredTensor], file: InputFile) -> None:
        for tensor in tensors:
            if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                self.faults.append(f"{file.path}: {tensor.place} appears more than once")

    def require_sound(self) -> None:
        if self.faults:
            raise DamagedFileError(self.faults[0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.inputs.close()


def left_out_notes(left_out: Mapping[str, str]) -> list[str]:
    """A note for each kind of tensor that a source has lost, given the kind of each."""
    names = defaultdict(list)
    for name, what in left_out.items():
        names[what].append(name)
    return [f"left out {what}: {some_of(group)}" for what, group in names.items()]
