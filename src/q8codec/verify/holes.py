"""Runs of zero bytes in a file: the holes of a bad download, and zeros that can be real.

Real zeros are whole rows or tensors. A download loses ranges of bytes that know nothing of either.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.files.gguf.header import Header
from q8codec.files.tensor import StoredTensor
from q8codec.storage.stores import Store

HOLE_BYTES = 1 << 20  # a hole is longer than this, unless it covers many tensors
_PROBE_STEP, _PROBE = HOLE_BYTES // 2, bytes(32)
# Rows of zeros that pad a tensor can run on into a tensor of zeros, but seldom into this many.
_MANY_TENSORS = 3
_FIRST_READ, _SAMPLE_BYTES = 1 << 12, 1 << 16


class ZeroRun(NamedTuple):
    start: int  # offsets in the file
    end: int


class Zeros(NamedTuple):
    holes: list[str]
    long_runs: list[str]  # of whole rows
    tensors: list[str]  # the names of those that are all zero bytes


def trailing_notes(headers: Iterable[Header]) -> list[str]:
    """A download that was resumed wrongly can leave bytes at the end, which no reader uses."""
    return [
        f"{header.file.path}: the {extra:,} bytes after the last tensor were ignored"
        for header in headers
        if (extra := header.trailing_bytes)
    ]


def zero_probes(data: Array) -> list[int]:
    """Offsets at which a piece's bytes are zero, such that every hole and zero tensor has one."""
    view = data.data
    offsets = range(0, len(view), _PROBE_STEP)
    return [at for at in offsets if _PROBE.startswith(view[at : at + len(_PROBE)])]


def _zeros_from(file: Store, position: int, limit: int) -> int:
    """Go from `position` towards `limit`, on either side of it, for as long as bytes are zero."""
    size, step = _FIRST_READ, 1 if limit > position else -1
    while position != limit:
        size = min(2 * size, HOLE_BYTES, abs(limit - position))
        data = file.read(min(position, position + step * size), size)
        if data.max():
            return position + step * int((data[::step] != 0).argmax())
        position += step * size
    return position


def _runs(header: Header, probes: Iterable[int]) -> Iterator[ZeroRun]:
    file, end = header.file, 0
    for probe in sorted(probes):
        if probe >= end:
            end = _zeros_from(file, probe, file.size)
            yield ZeroRun(_zeros_from(file, probe, header.data_start), end)


def _usual_zeros(tensor: StoredTensor, start: int, end: int, row_bytes: int) -> int:
    """The longest run of zeros in a range of the tensor's bytes, those with whole rows aside."""
    start, end = max(start, 0), min(end, tensor.nbytes)
    data = tensor.store.read(tensor.offset + start, end - start)
    others = np.concatenate([[-1], np.flatnonzero(data), [data.size]]) + start
    starts, ends = others[:-1] + 1, others[1:]
    has_whole_row = -(-starts // row_bytes) < ends // row_bytes
    return int((ends - starts)[~has_whole_row].max(initial=0))


def _cuts(tensor: StoredTensor, edge: int, row_bytes: int, *, is_start: bool) -> bool:
    """Whether a run's edge is further from a row's than the tensor's own zeros explain."""
    edge -= tensor.offset
    if not 0 < edge < tensor.nbytes:
        return False
    sample = min(max(2 * row_bytes, _SAMPLE_BYTES), HOLE_BYTES)
    if is_start:
        zeros, usual = -edge % row_bytes, _usual_zeros(tensor, edge - sample, edge, row_bytes)
    else:
        zeros, usual = edge % row_bytes, _usual_zeros(tensor, edge, edge + sample, row_bytes)
    by_chance = min(max(row_bytes // 8, 4), 16)
    return zeros > usual + by_chance


def _first_cut(run: ZeroRun, partly_zero: list[StoredTensor], whole: int) -> StoredTensor | None:
    """The tensor that shows the run to be a hole. `whole` counts those that the run covers."""
    is_long, covers_many = run.end - run.start > HOLE_BYTES, whole >= _MANY_TENSORS
    for tensor in partly_zero if is_long or covers_many else []:
        row_bytes = tensor.type.bytes_for(tensor.shape[-1:])
        if (is_long and covers_many) or not row_bytes:
            row_bytes = tensor.nbytes  # only the tensor's own edges will do
        if any(_cuts(tensor, edge, row_bytes, is_start=edge == run.start) for edge in run):
            return tensor
    return None


def find_zeros(header: Header, probes: Iterable[int]) -> Zeros:
    """Follow the probes, which are offsets in the file, and judge the runs that they are in."""
    found, offset_of = Zeros([], [], []), attrgetter("offset")
    tensors = sorted((tensor for tensor in header.tensors if tensor.nbytes), key=offset_of)
    for run in _runs(header, probes):
        start, end = run
        # A probe is in a tensor, but its run can start in a gap before the first.
        first = max(bisect_right(tensors, start, key=offset_of) - 1, 0)
        whole, partly = list[StoredTensor](), list[StoredTensor]()
        for tensor in tensors[first : bisect_right(tensors, end, key=offset_of)]:
            is_covered = start <= tensor.offset and tensor.offset + tensor.nbytes <= end
            (whole if is_covered else partly).append(tensor)
        text = f"{header.file.path}: bytes {start:,} to {end:,} are all zero"
        if cut := _first_cut(run, partly, len(whole)):
            found.holes.append(
                f"{text}, which cuts through {cut.place}:"
                " the file has a hole, as an unfinished download does"
            )
            continue
        found.tensors.extend(tensor.name for tensor in whole)
        if end - start > HOLE_BYTES:
            found.long_runs.append(f"{text}; they are whole rows, which can be real")
    return found
