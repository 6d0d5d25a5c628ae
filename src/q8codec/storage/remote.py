"""A file on Hugging Face that is read by ranges, and never stored."""

import io
import threading
import weakref
from collections.abc import Iterable, Iterator
from itertools import pairwise
from operator import attrgetter
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from q8codec.codec.arrays import BYTE, Array
from q8codec.errors import FetchError, FileError
from q8codec.storage.ranges import RangeClient
from q8codec.storage.read_ahead import reading_ahead
from q8codec.storage.spans import Span, traffic
from q8codec.storage.stores import Extent, InputFile

_REQUEST_BYTES = 4 << 20
_START_BYTES = 4 << 10  # enough to tell the format, and how long a header is


class _Address(PurePosixPath):
    """pathlib would print only one of the two slashes."""

    def __str__(self) -> str:
        return super().__str__().replace("hf:/", "hf://", 1)

    __fspath__ = __str__


class _Stream(io.RawIOBase):
    def __init__(self, file: InputFile) -> None:
        self._file, self._position = file, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._file.size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = np.frombuffer(buffer, BYTE)[: max(self._file.size - self._position, 0)]
        self._file.read_into(wanted, self._position)
        self._position += wanted.size
        return wanted.size


class RemoteFile(InputFile):
    """A read fetches the bytes that it asks for, and no others. `address` names the commit."""

    is_remote = True

    def __init__(self, url: str, size: int, place: str, address: str) -> None:
        self.path, self.size, self.address = _Address(place), size, address
        self._url, self._client = url, RangeClient(url, size, place)
        self._spans: weakref.WeakSet[Span] = weakref.WeakSet()
        self._lock, self._is_closed = threading.Lock(), False

    def as_stream(self) -> io.RawIOBase:
        return _Stream(self)

    def is_stored_at(self, path: Path) -> bool:
        return False

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        return (Extent(self, offset, min(offset + size, self.size)),)

    def request(self, start: int, end: int) -> list[Span]:
        """The spans that cover a range. Those that are new start to arrive."""
        if self._is_closed:
            raise FileError(f"cannot read {self.path}: its model is closed")
        with self._lock:
            known = [span for span in self._spans if span.start < end and start < span.end]
            known.sort(key=attrgetter("start"))
            gaps = zip(
                [start, *(span.end for span in known)],
                [*(span.start for span in known), end],
                strict=True,
            )
            new = [Span(*part) for gap in gaps for part in _parts(*gap)]
            self._spans.update(new)
        traffic.order(self._client.fill, new)
        return known + new

    def request_start(self) -> None:
        """So that the headers of shards arrive together, and not one after another."""
        traffic.keep(self.request(0, min(_START_BYTES, self.size)))

    def read_into(self, buffer: Array, offset: int) -> None:
        if offset + buffer.size > self.size:
            raise FileError(f"cannot read {self.path}: it has only {self.size:,} bytes")
        parts = [Extent(self, *part) for part in _parts(offset, offset + buffer.size)]
        for _, start, end in reading_ahead(parts, lambda part: [part]) if parts[1:] else parts:
            spans = self.request(start, end)
            for span in spans:
                self._wait_for(span)
                low, high = max(start, span.start), min(end, span.end)
                buffer[low - offset : high - offset] = span.data[low - span.start :][: high - low]
            traffic.keep(spans)

    def _wait_for(self, span: Span) -> None:
        span.wait()
        if span.failure:
            with self._lock:
                self._spans.discard(span)  # so that a later read tries anew
            raise FetchError(span.failure)

    def view(self, offset: int, size: int) -> Array:
        data = self.read(offset, size)
        data.flags.writeable = False
        return data

    def require_unchanged(self) -> None:
        """A commit never changes."""

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            traffic.forget(list(self._spans))

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFile, (self._url, self.size, str(self.path), self.address)


def _parts(start: int, end: int) -> Iterator[tuple[int, int]]:
    """A range as equal parts, each small enough for one request."""
    count = -((start - end) // _REQUEST_BYTES)
    if count <= 0:
        return iter(())
    return pairwise(start + (end - start) * n // count for n in range(count + 1))
