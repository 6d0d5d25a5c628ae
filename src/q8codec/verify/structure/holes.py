"""Zeros that cannot be real: the holes of a bad download, and tensors that no model has as zeros.

Real zeros are whole rows, and a download loses ranges of bytes that know nothing of rows. So a long
run of zero bytes that begins or ends inside a row is a hole.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from q8codec.codec.arrays import Array
from q8codec.codec.runs import widened
from q8codec.files.gguf.header import Header
from q8codec.files.gguf.schema import ARCHITECTURE_KEY
from q8codec.files.source import Source
from q8codec.files.tensor import StoredTensor
from q8codec.llama_cpp.tensors import NORM
from q8codec.phrases import some_of
from q8codec.storage.stores import Store

HOLE_BYTES = 1 << 20
_PROBE_STEP, _PROBE = HOLE_BYTES // 2, bytes(32)
_MANY_TENSORS = 3  # a run that covers this many is long too, however few its bytes
_BY_CHANCE = 16  # any row may start or end with a few zero bytes
_FIRST_READ = 1 << 12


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


def _cuts_a_row(run: ZeroRun, tensor: StoredTensor) -> bool:
    row_bytes = tensor.type.bytes_for(tensor.shape[-1:]) or tensor.nbytes
    start, end = max(run.start - tensor.offset, 0), min(run.end - tensor.offset, tensor.nbytes)
    return max(-start % row_bytes, end % row_bytes) > _BY_CHANCE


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
        is_long = end - start > HOLE_BYTES or len(whole) >= _MANY_TENSORS
        if is_long and (cut := [tensor for tensor in partly if _cuts_a_row(run, tensor)]):
            found.holes.append(
                f"{text}, which cuts through {cut[0].place}: the file has a hole, as an unfinished"
                " download does. Download it again, or give --source if the zeros are real"
            )
            continue
        found.tensors.extend(tensor.name for tensor in whole)
        if end - start > HOLE_BYTES:
            found.long_runs.append(f"{text}; they are whole rows, which can be real")
    return found


def _is_zero(tensor: StoredTensor) -> bool:
    pieces = (tensor.encodable(tensor.read(piece)) for piece in tensor.pieces())
    return not any(widened(*values).any() for values in pieces)


def is_norm(model: Source, name: str) -> bool:
    return bool(NORM.fullmatch(name)) and ARCHITECTURE_KEY in model.metadata


def zero_norms(model: Source) -> list[str]:
    """A sentence on the norms that let nothing through, if the model has any."""
    norms = [tensor for name, tensor in model.tensors.items() if is_norm(model, name)]
    zero = [norm.name for norm in norms if norm.form and norm.size and _is_zero(norm)]
    sentence = (
        f"a norm that is all zeros lets nothing through, so the model is damaged: {some_of(zero)};"
        " download or convert it again"
    )
    return [sentence] if zero else []
