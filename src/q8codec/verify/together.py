"""One walk for several models, so that each piece of their source is read once for them all."""

import math
import threading
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias, TypeVar

from q8codec.codec.arrays import Array
from q8codec.files.source import Source, Tensors
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.walk import Job, Progress, Scratch, walk
from q8codec.storage.stores import Extent, Store
from q8codec.verify.tensors.check import TensorCheck

Result = TypeVar("Result")
# The work on one model. It yields the jobs of each walk, and goes on once they are done.
Walks: TypeAlias = Generator[Sequence[TensorCheck[Any]], None, Result]

_START = itemgetter(0)


class _PieceInHand(threading.local):
    # For each store, the bytes read so far and where they start, in order. None between pieces.
    reads: defaultdict[Store, list[tuple[int, Array]]] | None = None


_in_hand = _PieceInHand()


class _Remembering(Store):
    """Reads no byte twice while a thread works on one piece."""

    def __init__(self, store: Store) -> None:
        self._store, self.file, self.sequential = store, store.file, store.sequential
        self.is_remote = store.is_remote

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        return self._store.extents(offset, size)

    def read_into(self, buffer: Array, offset: int) -> None:
        if _in_hand.reads is None:
            self._store.read_into(buffer, offset)
            return
        reads = _in_hand.reads[self]
        while buffer.size:
            after = bisect_right(reads, offset, key=_START)
            start, data = reads[after - 1] if after else (offset, buffer[:0])
            known = data[offset - start :][: buffer.size]
            if not known.size:
                gap = reads[after][0] - offset if after < len(reads) else buffer.size
                known = self._store.read(offset, min(gap, buffer.size))
                insort(reads, (offset, known), key=_START)
            buffer[: known.size] = known
            buffer, offset = buffer[known.size :], offset + known.size


def read_once(source: Source) -> Source:
    """The source for several models, whatever each of them makes of its tensors."""
    tensors = {
        name: StoredTensor(
            t.name, t.shape, t.type, t.nbytes, _Remembering(t.store), t.offset, t.big_endian
        )
        for name, t in source.tensors.items()
    }
    return source.changed(tensors=Tensors(tensors))


class _InTurn(Job[list[Any]]):
    """The jobs on one tensor of several models. Each gets a piece before any gets the next."""

    def __init__(self, jobs: Sequence[TensorCheck[Any]]) -> None:
        super().__init__(*(tensor for job in jobs for tensor in (job.tensor, *job.others)))
        self._jobs, self.cost = jobs, sum(job.cost for job in jobs)

    def pieces(self) -> Iterable[Piece]:
        return self.tensor.pieces(math.lcm(*(job.unit for job in self._jobs)))

    def work(self, piece: Piece, scratch: Scratch) -> list[Any]:
        _in_hand.reads, findings = defaultdict(list), []
        try:
            for job in self._jobs:
                scratch.used = 0
                findings.append(job.work(piece, scratch))
        finally:
            _in_hand.reads = None
        return findings

    def record(self, piece: Piece, finding: list[Any]) -> None:
        for job, its_finding in zip(self._jobs, finding, strict=True):
            job.record(piece, its_finding)


def walk_together(
    models: Sequence[Walks[Result]], threads: int | None, progress: Progress | None
) -> list[Result]:
    """Do every model's first walk as one, then every second walk, and so on."""
    results: dict[int, Result] = {}
    while len(results) < len(models):
        by_tensor = defaultdict(list)
        for number, model in enumerate(models):
            try:
                for job in () if number in results else next(model):
                    by_tensor[job.tensor.name, job.planned].append(job)
            except StopIteration as end:
                results[number] = end.value
        jobs = [_InTurn(each) if len(each) > 1 else each[0] for each in by_tensor.values()]
        if jobs:
            walk(jobs, threads, progress)
            progress = None  # later walks only look again at a few tensors
    return [results[number] for number in range(len(models))]
