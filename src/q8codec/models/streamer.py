"""Streams tensors into files, converting them on the way, in a few MiB for each thread."""

import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from q8codec.codec.arrays import BYTE, Array
from q8codec.codec.runs import Method, encode_run
from q8codec.codec.threads import run_tasks, thread_count
from q8codec.errors import Q8Error, placed
from q8codec.files.tensor import PIECE_VALUES, Piece, StoredTensor, swap_bytes
from q8codec.files.types import Q8_0, TensorType
from q8codec.storage.atomic import Output, require_replaceable
from q8codec.storage.stores import InputFile

Progress: TypeAlias = Callable[[int, int], object]  # bytes read so far, and in all

_WIDEST_VALUE = 8
_FILE_COST = 8  # for thread_count


class Buffers(threading.local):
    """Reused, so that their pages stay mapped and in the cache."""

    def __init__(self) -> None:
        size = 3 * PIECE_VALUES * _WIDEST_VALUE
        # Mapped directly: NumPy would ask for huge pages, and small jobs would pay to zero them.
        memory = np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), BYTE)
        self.first, self.second, self.third = memory.reshape(3, -1)


@dataclass(slots=True)
class Conversion:
    """A tensor, and the type to give it."""

    tensor: StoredTensor
    type: TensorType
    method: Method = "reference"
    finite_only: bool = False  # refuse NaN and infinity even in a plain copy

    @property
    def nbytes(self) -> int:
        same = self.type == self.tensor.type
        return self.tensor.nbytes if same else self.type.bytes_for(self.tensor.shape)

    def offset_of(self, position: int) -> int:
        return self.type.bytes_in(position)

    def convert(self, piece: Piece, buffers: Buffers, big_endian: bool) -> Array:
        """The piece's bytes in the new type and byte order. `buffers.third` is left alone."""
        tensor, kind = self.tensor, self.type
        data, is_big = tensor.read(piece, buffers.first), tensor.big_endian
        if kind == tensor.type:
            if self.finite_only:
                tensor.require_finite(data, piece.first)
        else:
            source, data, is_big = data, buffers.second[: kind.bytes_in(piece.size)], False
            if kind == Q8_0:
                run, form = tensor.encodable(source)
                encode_run(self.method, run, form, data, piece.first, tensor.shape)
            elif kind.form:
                tensor.to_floats(source, data, kind.form, piece.first)
            else:
                data.view(f"i{kind.block_bytes}")[:] = tensor.items(source)
        if is_big != big_endian:
            swap_bytes(data, kind)
        return data


class Layout(NamedTuple):
    """All of an output file."""

    path: Path
    header: bytes | bytearray
    placed: Sequence[tuple[Conversion, int]]  # with their offsets
    size: int
    big_endian: bool = False


def workers_for(tensors: Sequence[StoredTensor], threads: int | None) -> int:
    # Small tensors are mostly Python's time, where threads only queue for the GIL.
    large = [tensor for tensor in tensors if tensor.nbytes > 1 << 16]
    workers = thread_count(threads, sum(tensor.size for tensor in large) * _FILE_COST)
    return 1 if any(tensor.store.sequential for tensor in tensors) else workers


def counting(total: int, progress: Progress | None) -> Callable[[int], None]:
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, total)

    return advance


def write_files(
    layouts: Sequence[Layout],
    inputs: Sequence[InputFile],
    *,
    force: bool,
    threads: int | None = None,
    progress: Progress | None = None,
) -> None:
    """No file gets its name until all of them are written and synced."""
    tensors = [conversion.tensor for layout in layouts for conversion, _ in layout.placed]
    workers, buffers = workers_for(tensors, threads), Buffers()
    for layout in layouts:
        require_replaceable(layout.path, inputs, force)
    outputs = [Output(layout.path, layout.size, force) for layout in layouts]

    def tasks() -> Iterator[tuple[Output, bool, Conversion, int, Piece]]:
        for output, layout in zip(outputs, layouts, strict=True):
            for conversion, offset in layout.placed:
                for piece in conversion.tensor.pieces():
                    yield output, layout.big_endian, conversion, offset, piece

    def move(task: tuple[Output, bool, Conversion, int, Piece]) -> int:
        output, big_endian, conversion, offset, piece = task
        try:
            data = conversion.convert(piece, buffers, big_endian)
        except Q8Error as error:
            raise placed(error, conversion.tensor.place) from None
        output.write(data.data, offset + conversion.offset_of(piece.first))
        return conversion.tensor.type.bytes_in(piece.size)

    with ExitStack() as stack:
        for output, layout in zip(outputs, layouts, strict=True):
            stack.callback(output.clean_up)
            output.create()
            output.write(memoryview(layout.header), 0)
        total = sum(tensor.nbytes for tensor in tensors)
        run_tasks(move, tasks(), workers, counting(total, progress))
        for output in outputs:
            output.sync()
        for output in outputs:
            output.publish()
