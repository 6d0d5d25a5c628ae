"""npy and npz. NumPy parses the headers; the data is streamed, and no pickle is ever loaded."""

import io
import math
import re
import threading
import zipfile
from typing import IO, Any, cast

import numpy as np
from numpy.lib import format as npy

from q8codec.codec.arrays import Array, Shape
from q8codec.errors import DamagedFileError, FetchError, FileError, naming
from q8codec.files import limits
from q8codec.files.fortran import FortranStore
from q8codec.files.source import Source, truncated
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import type_of_dtype
from q8codec.storage.stores import InputFile, Store

_HEADER_BYTES = 10_016  # NumPy refuses longer ones
_SKIP_BYTES = 1 << 20
# Version 3 differs from 2 only in the encoding of field names, which tensors do not have.
_HEADER_READERS = {
    (1, 0): npy.read_array_header_1_0,
    (2, 0): npy.read_array_header_2_0,
    (3, 0): npy.read_array_header_2_0,
}
# Python 2 wrote shapes such as `(3L, 4L)`, which NumPy reads only with a warning.
_LONG_SUFFIX = re.compile(rb"(?<=\d)L(?=[,)])")


class _Archive:
    """Reads members through zipfile, which checks their CRC. Each thread's latest stays open."""

    def __init__(self, file: InputFile) -> None:
        self.file, self.zip = file, zipfile.ZipFile(file.as_stream())
        self._lock, self._latest = threading.Lock(), threading.local()

    def _stream_before(self, member: zipfile.ZipInfo, offset: int) -> IO[bytes]:
        latest = self._latest
        if getattr(latest, "member", None) is not member or latest.stream.tell() > offset:
            with self._lock:
                latest.member, latest.stream = member, self.zip.open(member)
        return cast(IO[bytes], latest.stream)

    def read_into(self, member: zipfile.ZipInfo, buffer: Array, offset: int) -> None:
        try:
            stream = self._stream_before(member, offset)
            # Not seek(), after which Python 3.12 and later no longer check the CRC.
            while stream.read(min(offset - stream.tell(), _SKIP_BYTES)):
                pass
            buffer.data[:] = stream.read(buffer.size)
        except FetchError:
            raise
        except Exception as error:  # each decompressor has errors of its own
            place = f"{self.file.path}: {member.filename!r}"
            raise DamagedFileError(f"{place} is damaged or truncated: {error}") from None


class _Member(Store):
    sequential = True

    def __init__(self, archive: _Archive, member: zipfile.ZipInfo) -> None:
        self.file, self._archive, self._member = archive.file, archive, member

    def read_into(self, buffer: Array, offset: int) -> None:
        self._archive.read_into(self._member, buffer, offset)


def _is_followed_by_an_array(tensor: StoredTensor, size: int) -> bool:
    """`np.save` to an open file appends, and reading only the first array would lose the rest."""
    end, magic = tensor.offset + tensor.nbytes, npy.MAGIC_PREFIX
    return size - end >= len(magic) and tensor.store.read(end, len(magic)).tobytes() == magic


def _tensor(name: str, store: Store, size: int) -> StoredTensor:
    start = io.BytesIO(_LONG_SUFFIX.sub(b" ", store.read(0, min(size, _HEADER_BYTES)).tobytes()))
    try:
        major, minor = version = npy.read_magic(start)
        if version not in _HEADER_READERS:
            raise FileError(f"{name!r} has npy version {major}.{minor}; only 1.0 to 3.0 are known")
        shape, fortran_order, dtype = _HEADER_READERS[version](start)
    except FileError:
        raise
    except Exception as error:  # the header is Python source, and fails in Python's many ways
        raise DamagedFileError(f"the header of {name!r} is damaged or truncated: {error}") from None
    if dtype.hasobject:
        raise FileError(f"{name!r} holds pickled objects, which are never loaded")
    limits.require_usable_shape(shape, name)
    nbytes, swapped = math.prod(shape) * dtype.itemsize, not dtype.isnative
    tensor = StoredTensor(name, shape, type_of_dtype(dtype), nbytes, store, start.tell(), swapped)
    if tensor.offset + nbytes > size:
        raise DamagedFileError(truncated(tensor, size, tensor.offset + nbytes))
    if not store.sequential and _is_followed_by_an_array(tensor, size):
        raise FileError("it holds several arrays, one after another; save them with np.savez")
    if fortran_order and len(shape) > 1 and tensor.type.dtype is not None:
        tensor.store, tensor.offset = FortranStore(store, tensor.offset, shape, dtype.itemsize), 0
    return tensor


def read_npy(model: Source, file: InputFile) -> None:
    with naming(file.path):
        model.add_tensors([_tensor(file.path.stem, file, file.size)], file)


def read_npz(model: Source, file: InputFile) -> None:
    try:
        archive = _Archive(file)
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise DamagedFileError(
            f"{file.path}: the archive is damaged or truncated: {error}"
        ) from None
    members = archive.zip.infolist()
    with naming(file.path):
        limits.require_within(len(members), limits.TENSORS, "the number of arrays")
        for member in members:
            name = member.filename.removesuffix(".npy")
            if name == member.filename:
                raise FileError(f"a zip archive, but not npz: it holds {name!r}")
            model.add_tensors([_tensor(name, _Member(archive, member), member.file_size)], file)


def npy_header(shape: Shape, dtype: np.dtype[Any]) -> bytes:
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()
