"""The one walk over tensors: threads, buffers, progress and stopping, and proof that it was whole.

Writing, verifying, comparing and ranking differ only in their `Job`s.
"""

import heapq
import mmap
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from q8codec.codec.arrays import BYTE, Array
from q8codec.codec.threads import MEMORY_BOUND, run_tasks, thread_count
from q8codec.errors import Q8Error
from q8codec.files.tensor import PIECE_VALUES, Piece, StoredTensor
from q8codec.interruption import Abandoned, heed_interruption, watched
from q8codec.storage.read_ahead import reading_ahead
from q8codec.storage.stores import Extent

Progress: TypeAlias = Callable[[int, int], object]  # bytes read so far, and in all
Finding = TypeVar("Finding")

_SCRATCH_BYTES = 32 * PIECE_VALUES  # only the pages that are used take memory
_CACHE_LINE = 64
_WORTH_SHARING = 1 << 18  # values times their cost


class Scratch(threading.local):
    """Memory for the work on one piece. The next piece reuses it, so it stays in the cache."""

    def __init__(self) -> None:
        # Mapped directly: NumPy would ask for huge pages, and small jobs would pay to zero them.
        self._memory = np.frombuffer(mmap.mmap(-1, _SCRATCH_BYTES, access=mmap.ACCESS_COPY), BYTE)
        self.used = 0

    def take(self, size: int) -> Array:
        """Bytes that overlap no others taken for this piece."""
        start, end = self.used, self.used + size
        if end > _SCRATCH_BYTES:
            return np.empty(size, BYTE)
        self.used = end + -end % _CACHE_LINE
        return self._memory[start:end]


class Job(Generic[Finding]):
    """The work on one tensor. `work` runs on any thread, and `record` gets its findings in order.

    `others` are any further tensors that it reads in step with the first.
    """

    __slots__ = ("_done", "_reached", "others", "planned", "tensor")
    cost = MEMORY_BOUND  # of a value, as for `thread_count`

    def __init__(self, tensor: StoredTensor, *others: StoredTensor) -> None:
        self.tensor, self.others = tensor, others
        self.planned = tensor.items_in_all  # not derived from the pieces, which it is to check
        self._done = self._reached = 0

    def pieces(self) -> Iterable[Piece]:
        return self.tensor.pieces()

    def work(self, piece: Piece, scratch: Scratch) -> Finding:
        raise NotImplementedError

    def record(self, piece: Piece, finding: Finding) -> None:
        pass

    def count(self, piece: Piece) -> None:
        if piece.first >= self._reached:  # so that a piece cannot count twice
            self._done += piece.size
            self._reached = piece.first + piece.size

    def require_complete(self) -> None:
        if self._done != self.planned:
            raise Q8Error(
                f"the work stopped after {self._done:,} of the {self.planned:,} values"
                f" of {self.tensor.place}"
            )


_Task: TypeAlias = tuple[Job[Any], tuple[Piece, ...]]
_Findings: TypeAlias = tuple[Job[Any], list[tuple[Piece, Any]]]


def _tasks(jobs: Sequence[Job[Any]], workers: int) -> Iterator[_Task]:
    """Threads share a tensor's pieces, unless it must be read in order: then one takes it all."""
    for job in jobs:
        if workers > 1 and any(tensor.store.sequential for tensor in (job.tensor, *job.others)):
            yield job, tuple(job.pieces())
        else:
            for piece in job.pieces():
                yield job, (piece,)


def _extents(tensors: Sequence[StoredTensor], pieces: Iterable[Piece]) -> Iterator[Extent]:
    return (extent for piece in pieces for tensor in tensors for extent in tensor.extents(piece))


def _remote_tasks(jobs: Sequence[Job[Any]], workers: int) -> Iterator[_Task]:
    """Jobs that read the same bytes, as tied tensors do, take turns: those are fetched once."""
    alike: dict[object, list[Job[Any]]] = {}
    for job in jobs:
        first = next(_extents([*job.others, job.tensor], islice(job.pieces(), 1)), None)
        alike.setdefault((first.file, first.start) if first else job, []).append(job)
    for group in alike.values():
        each = [_tasks([job], workers) for job in group]
        yield from heapq.merge(*each, key=lambda task: task[1][:1])


def _scheduled(jobs: Sequence[Job[Any]], workers: int) -> Iterator[_Task]:
    if not any(tensor.store.is_remote for job in jobs for tensor in (job.tensor, *job.others)):
        return _tasks(jobs, workers)
    return reading_ahead(
        _remote_tasks(jobs, workers),
        lambda task: _extents([task[0].tensor, *task[0].others], task[1]),
    )


def pieces_ahead(*tensors: StoredTensor) -> Iterator[Piece]:
    """For a plain loop over tensors of one shape: their pieces, with remote ones due early."""
    return reading_ahead(tensors[0].pieces(), lambda piece: _extents(tensors, [piece]))


def _workers(jobs: Sequence[Job[Any]], threads: int | None) -> int:
    # Small tensors are mostly Python's time, where threads only queue for the GIL.
    large = [job for job in jobs if job.planned * job.cost > _WORTH_SHARING]
    values, effort = sum(job.planned for job in large), sum(job.planned * job.cost for job in large)
    return thread_count(threads, values, -(-effort // max(values, 1)))


def walk(jobs: Sequence[Job[Any]], threads: int | None, progress: Progress | None = None) -> None:
    """Do every piece of every job, or raise. Progress counts the bytes of their first tensors."""
    workers, scratch = _workers(jobs, threads), Scratch()
    total, done = sum(job.tensor.nbytes for job in jobs), 0
    stop, reporting = threading.Event(), threading.Lock()

    def work(task: _Task) -> _Findings:
        nonlocal done
        job, pieces = task
        findings: list[tuple[Piece, Any]] = []
        for piece in pieces:
            if findings:  # a long task must notice what the others would notice between tasks
                heed_interruption()
                if stop.is_set():
                    break
            scratch.used, watched.stop = 0, stop
            try:
                findings.append((piece, job.work(piece, scratch)))
            except Abandoned:
                break
            finally:
                watched.stop = None
            if progress:
                with reporting:
                    done += job.tensor.type.bytes_in(piece.size)
                    progress(done, total)
        return job, findings

    def collect(result: _Findings) -> None:
        job, findings = result
        for piece, finding in findings:
            job.record(piece, finding)
            job.count(piece)

    run_tasks(work, _scheduled(jobs, workers), workers, collect, stop)
    for job in jobs:
        job.require_complete()
