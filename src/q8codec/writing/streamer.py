"""Streams planned tensors into files, in a few MiB for each thread."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from q8codec.errors import naming
from q8codec.files.tensor import Piece
from q8codec.files.walk import Job, Scratch, walk
from q8codec.storage.atomic import Output, publish
from q8codec.storage.stores import InputFile
from q8codec.writing.destination import Destination
from q8codec.writing.plan import PlannedFile, PlannedTensor

_Place = tuple[Output, int]  # a file, and the offset in it at which a tensor starts


class _Writing(Job[None]):
    """One tensor for every model of a run. A piece is read once, and packed once for each type."""

    __slots__ = ("_big_endian", "_targets", "cost")

    def __init__(self, plan: PlannedTensor, place: _Place, big_endian: bool) -> None:
        super().__init__(plan.source)
        self._targets, self._big_endian, self.cost = [(plan, [place])], big_endian, plan.cost

    def add(self, plan: PlannedTensor, place: _Place) -> None:
        for other, places in self._targets:
            if plan.has_bytes_of(other):
                places.append(place)
                return
        self._targets.append((plan, [place]))
        self.cost += plan.cost

    def pieces(self) -> Iterable[Piece]:
        return self.tensor.pieces(math.lcm(*[plan.unit for plan, _ in self._targets]))

    def work(self, piece: Piece, scratch: Scratch) -> None:
        with naming(self.tensor.place):
            stored, used = self.tensor.read(piece, scratch.take), scratch.used
        for plan, places in self._targets:
            scratch.used = used  # the last type's bytes are written, so their memory is free
            with naming(self.tensor.place):
                data = plan.produce(piece, scratch.take, self._big_endian, stored)
            for output, offset in places:
                output.write(data.data, offset + plan.offset_of(piece.first))


def _jobs(files: Sequence[PlannedFile], outputs: Sequence[Output]) -> list[_Writing]:
    jobs: dict[tuple[str, int], _Writing] = {}
    for (_, tensors, layout), output in zip(files, outputs, strict=True):
        for plan, offset in zip(tensors, layout.offsets, strict=True):
            if (key := (plan.name, id(plan.source))) in jobs:
                jobs[key].add(plan, (output, offset))
            else:
                jobs[key] = _Writing(plan, (output, offset), layout.big_endian)
    return list(jobs.values())


def write_files(
    models: Sequence[Sequence[PlannedFile]], inputs: Iterable[InputFile], destination: Destination
) -> None:
    """Each model is its files. No file gets its name until all of them are whole and synced."""
    inputs, files = list(inputs), [file for model in models for file in model]
    for file in files:
        destination.require_free(file.path, inputs)
    if destination.dry_run:
        return
    outputs = {file.path: Output(file.path, file.layout.size, destination.force) for file in files}
    with ExitStack() as stack:
        for path, _, layout in files:
            stack.callback(outputs[path].clean_up)
            outputs[path].create()
            outputs[path].write(memoryview(layout.header), 0)
        walk(_jobs(files, list(outputs.values())), destination.threads, destination.progress)
        for source_file in inputs:
            source_file.require_unchanged()
        for output in outputs.values():
            output.finish()
        publish([[outputs[file.path] for file in model] for model in models])
