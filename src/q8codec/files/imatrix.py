"""Reads what llama-imatrix writes: for each weight, the sum of squares of each column's inputs.

The current format is GGUF, with the tensors `NAME.in_sum2` and `NAME.counts` for each weight. The
older .dat format has no magic number. Its integers are int32 and its sums float32, little-endian:

    entries | name length, name, calls, number of sums, sums ... | [chunks | length, dataset]

An importance is a sum over its count, or in a .dat file over its calls.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.errors import DamagedFileError, FileError, naming
from q8codec.files import limits
from q8codec.files.gguf.schema import text_of
from q8codec.files.opening import open_model
from q8codec.files.source import Source
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.types import F32
from q8codec.storage.identify import Format, describe
from q8codec.storage.locating import locate
from q8codec.storage.stores import InputFile, Inputs, PathLike

_SUMS, _COUNTS = ".in_sum2", ".counts"
_INTEGER_BYTES = 4
_LONGEST_TEXT = 4096  # of a name or a dataset's path in a .dat file


class Entry(NamedTuple):
    """A weight's sums: a row for each expert. They are read only when they are needed."""

    sums: StoredTensor
    counts: StoredTensor | int  # one for each row or, in a .dat file, the calls for all

    def importances(self, row: int, width: int) -> Array:
        """In float32, as llama-quantize has them. An expert that never ran has even ones."""
        sums = self.sums.items(self.sums.read(Piece(row * width, width))).astype(np.float32)
        if isinstance(self.counts, int):
            return sums / np.float32(self.counts) if self.counts > 0 else sums
        counted = Piece(row * width // self.sums.shape[-1], 1)
        (count,) = self.counts.items(self.counts.read(counted)).astype(np.float32)
        with np.errstate(over="ignore"):  # whoever uses an infinity refuses it
            return sums / count if count > 0 else np.ones(width, np.float32)


class ImportanceMatrix(NamedTuple):
    file: InputFile
    entries: dict[str, Entry]  # by the name of the weight
    dataset: str  # the calibration text's path, or empty
    chunks: int  # of that text, or 0


def _from_gguf(model: Source) -> ImportanceMatrix:
    tensors = model.tensors
    sums = {name.removesuffix(_SUMS): tensors[name] for name in tensors if name.endswith(_SUMS)}
    if not sums:
        raise FileError(f"it is GGUF, but no importance matrix: no tensor is named *{_SUMS}")
    counted = {name.removesuffix(_COUNTS) for name in tensors if name.endswith(_COUNTS)}
    if unpaired := counted ^ sums.keys():
        raise DamagedFileError(f"{min(unpaired)!r} has only one of {_SUMS} and {_COUNTS}")
    entries = {name: Entry(tensor, tensors[name + _COUNTS]) for name, tensor in sums.items()}
    for name, tensor in sums.items():
        counts = tensors[name + _COUNTS]
        for part in (tensor, counts):
            if part.type != F32:
                raise DamagedFileError(f"{part.place} is {part.type}, not F32")
        if counts.size < math.prod(tensor.shape[:-1]):
            raise DamagedFileError(f"{counts.place} has fewer counts than its sums have rows")
    datasets, chunks = (model.metadata.get(f"imatrix.{key}") for key in ("datasets", "chunk_count"))
    dataset = datasets[0] if isinstance(datasets, list) and datasets else ""
    return ImportanceMatrix(
        model.files[0],
        entries,
        dataset if isinstance(dataset, str) else "",
        chunks if isinstance(chunks, int) else 0,
    )


class _Fields:
    """The fields of a .dat file, one after another."""

    def __init__(self, file: InputFile) -> None:
        self.file, self.offset = file, 0

    def skip(self, size: int, what: str) -> int:
        """Returns where the field starts."""
        start, self.offset = self.offset, self.offset + size
        if self.offset > self.file.size:
            raise DamagedFileError(f"truncated: the file ends within {what}, at byte {start:,}")
        return start

    def integer(self, what: str) -> int:
        data = self.file.read(self.skip(_INTEGER_BYTES, what), _INTEGER_BYTES)
        return int.from_bytes(data.data, "little", signed=True)

    def count(self, what: str, most: int) -> int:
        count = self.integer(what)
        if not 1 <= count <= most:
            raise DamagedFileError(f"{what} is {count:,}, and must be from 1 to {most:,}")
        return count

    def text(self, what: str) -> str:
        size = self.count(f"the length of {what}", _LONGEST_TEXT)
        return text_of(self.file.read(self.skip(size, what), size).data)


def _from_dat(file: InputFile) -> ImportanceMatrix:
    fields = _Fields(file)
    entries: dict[str, Entry] = {}
    try:
        for number in range(fields.count("the number of entries", limits.TENSORS)):
            name = fields.text(f"the name of entry {number}")
            if name in entries:
                raise DamagedFileError(f"{name!r} appears more than once")
            calls = fields.integer(f"the calls of {name!r}")
            count = fields.count(f"the number of sums of {name!r}", 2**31 - 1)
            size = F32.bytes_in(count)
            offset = fields.skip(size, f"the sums of {name!r}")
            entries[name] = Entry(StoredTensor(name, (count,), F32, size, file, offset), calls)
    except DamagedFileError as error:
        if entries:
            raise
        # Without a magic number, a bad start more likely means another kind of file.
        kind = describe(file)
        raise FileError(
            f"it is {kind}"
            if kind and not isinstance(kind, Format)
            else f"it is neither GGUF nor a .dat file of llama-imatrix (as .dat: {error})"
        ) from None
    dataset, chunks = "", 0
    with suppress(DamagedFileError):  # the oldest files end here
        chunks = fields.integer("the number of chunks")
        dataset = fields.text("the dataset")
    return ImportanceMatrix(file, entries, dataset, chunks)


def open_imatrix(address: PathLike, inputs: Inputs) -> ImportanceMatrix:
    """The format is told by the content: llama-imatrix writes GGUF under any suffix."""
    location = locate(address, inputs, remote=False)  # it is small, and read in many small parts
    name = location.model_name()
    file = location.folder.open(name)
    is_gguf = describe(file) == Format.GGUF
    model = open_model(location._replace(name=name, by_tag=False)) if is_gguf else None
    with naming(file.path):
        return _from_gguf(model) if model else _from_dat(file)
