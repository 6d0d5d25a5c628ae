"""Streams planned tensors into files, in a few MiB for each thread."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from q8codec.errors import Q8Error, placed
from q8codec.files.tensor import Piece
from q8codec.files.walk import Job, Scratch, walk
from q8codec.storage.atomic import Output, publish
from q8codec.storage.stores import InputFile
from q8codec.writing.destination import Destination
from q8codec.writing.plan import PlannedFile, PlannedTensor


class _Writing(Job[None]):
    __slots__ = ("_big_endian", "_offset", "_output", "_plan", "cost")

    def __init__(self, plan: PlannedTensor, output: Output, offset: int, big_endian: bool) -> None:
        super().__init__(plan.source)
        self._plan, self._output, self._offset, self._big_endian = plan, output, offset, big_endian
        self.cost = plan.cost

    def pieces(self) -> Iterable[Piece]:
        return self.tensor.pieces(self._plan.unit)

    def work(self, piece: Piece, scratch: Scratch) -> None:
        try:
            data = self._plan.produce(piece, scratch.take, self._big_endian)
        except Q8Error as error:
            raise placed(error, self.tensor.place) from None
        self._output.write(data.data, self._offset + self._plan.offset_of(piece.first))


def write_files(
    files: Sequence[PlannedFile], inputs: Iterable[InputFile], destination: Destination
) -> None:
    """No file gets its name until all of them are whole and synced."""
    inputs = list(inputs)
    for file in files:
        destination.require_free(file.path, inputs)
    if destination.dry_run:
        return
    outputs, jobs = [], list[_Writing]()
    with ExitStack() as stack:
        for path, tensors, layout in files:
            outputs.append(output := Output(path, layout.size, destination.force))
            stack.callback(output.clean_up)
            output.create()
            output.write(memoryview(layout.header), 0)
            placing = zip(tensors, layout.offsets, strict=True)
            jobs += [_Writing(plan, output, offset, layout.big_endian) for plan, offset in placing]
        walk(jobs, destination.threads, destination.progress)
        for source_file in inputs:
            source_file.require_unchanged()
        for output in outputs:
            output.finish()
        publish(outputs)
