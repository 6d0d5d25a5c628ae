"""Carries out a plan: streams tensors into files, in a few MiB for each thread."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import TypeAlias

from q8codec.codec.threads import run_tasks, thread_count
from q8codec.errors import Q8Error, placed
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.models.plan import Buffers, PlannedFile, PlannedTensor
from q8codec.storage.atomic import Output, require_replaceable
from q8codec.storage.stores import InputFile

Progress: TypeAlias = Callable[[int, int], object]  # bytes read so far, and in all
# An output, its byte order, a tensor, the tensor's offset in the output, and one of its pieces.
_Task: TypeAlias = tuple[Output, bool, PlannedTensor, int, Piece]

_FILE_COST = 8  # for thread_count
_SMALL_TENSOR_BYTES = 1 << 16


def workers_for(tensors: Sequence[StoredTensor], threads: int | None) -> int:
    # Small tensors are mostly Python's time, where threads only queue for the GIL.
    large = [tensor for tensor in tensors if tensor.nbytes > _SMALL_TENSOR_BYTES]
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


def _output_for(file: PlannedFile, force: bool) -> Output:
    planned = len(file.layout.header) + sum(tensor.nbytes for tensor in file.tensors)
    return Output(file.path, file.layout.size, planned, force)


def write_files(
    files: Sequence[PlannedFile],
    inputs: Sequence[InputFile],
    *,
    force: bool,
    dry_run: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> None:
    """No file gets its name until all of them are whole and synced."""
    sources = [tensor.source for file in files for tensor in file.tensors]
    workers, buffers = workers_for(sources, threads), Buffers()
    for file in files:
        require_replaceable(file.path, inputs, force)
    if dry_run:
        return
    outputs = [_output_for(file, force) for file in files]

    def tasks() -> Iterator[_Task]:
        for output, (_, tensors, layout) in zip(outputs, files, strict=True):
            for tensor, offset in zip(tensors, layout.offsets, strict=True):
                for piece in tensor.source.pieces():
                    yield output, layout.big_endian, tensor, offset, piece

    def write_piece(task: _Task) -> int:
        output, big_endian, tensor, offset, piece = task
        try:
            data = tensor.produce(piece, buffers, big_endian)
        except Q8Error as error:
            raise placed(error, tensor.source.place) from None
        output.write(data.data, offset + tensor.offset_of(piece.first))
        return tensor.source.type.bytes_in(piece.size)

    with ExitStack() as stack:
        for output, file in zip(outputs, files, strict=True):
            stack.callback(output.clean_up)
            output.create()
            output.write(memoryview(file.layout.header), 0)
        total = sum(source.nbytes for source in sources)
        run_tasks(write_piece, tasks(), workers, counting(total, progress))
        for source_file in inputs:
            source_file.require_unchanged()
        for output in outputs:
            output.finish()
        for output in outputs:
            output.publish()
