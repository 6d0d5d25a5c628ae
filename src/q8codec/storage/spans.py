"""Spans: bytes of a remote file that are in memory, or on their way there.

A span lives for as long as a reader holds it or it is among those read last. One that nobody
holds is not fetched any further, so stopped work needs no cancelling.
"""

import mmap
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from q8codec.errors import FetchError
from q8codec.interruption import heed_abandonment

Fill: TypeAlias = Callable[[memoryview, int, Callable[[], bool]], None]  # as `RangeClient.fill`

_CONNECTIONS = 8
_KEPT_BYTES, _KEPT_SPANS = 20 << 20, 512
_WORTH_MAPPING = 1 << 18


class Span:
    __slots__ = ("__weakref__", "data", "end", "failure", "is_done", "start")

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end, size = start, end, end - start
        # Mapped, so that it goes back to the system at once. malloc would keep it for each thread.
        is_large = size >= _WORTH_MAPPING
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY) if is_large else bytearray(size)
        self.data = np.frombuffer(memory, np.uint8)
        self.is_done = threading.Event()
        self.failure: str | None = None

    def wait(self) -> None:
        """Only the connections' threads touch the network, so a stall cannot hold up Ctrl-C."""
        while not self.is_done.wait(0.1):
            heed_abandonment()


def _fetch(fill: Fill, reference: "weakref.ref[Span]") -> None:
    if not (span := reference()):
        return
    buffer, start, is_done = span.data.data, span.start, span.is_done
    del span
    try:
        fill(buffer, start, lambda: reference() is not None)
    except Exception as error:
        if span := reference():
            span.failure = str(error) if isinstance(error, FetchError) else repr(error)
    is_done.set()


class _Traffic:
    """The connections and the spans read last. All files share them, which bounds the memory."""

    def __init__(self) -> None:
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self.lock = threading.Lock()
        self._queue: deque[tuple[Fill, weakref.ref[Span]]] = deque()
        self._threads = 0
        self._kept: OrderedDict[Span, None] = OrderedDict()
        self._kept_bytes = 0

    def _serve(self) -> None:
        """A thread ends when the queue is empty, so none outlives the work."""
        while True:
            with self.lock:
                if not self._queue:
                    self._threads -= 1
                    return
                order = self._queue.popleft()
            _fetch(*order)

    def order(self, fill: Fill, spans: Iterable[Span]) -> None:
        with self.lock:
            self._queue.extend((fill, weakref.ref(span)) for span in spans)
            for _ in range(min(len(self._queue), _CONNECTIONS - self._threads)):
                threading.Thread(target=self._serve, name="q8codec request", daemon=True).start()
                self._threads += 1

    def keep(self, spans: Iterable[Span]) -> None:
        with self.lock:
            for span in spans:
                self._kept_bytes += 0 if span in self._kept else span.data.size
                self._kept[span] = None
                self._kept.move_to_end(span)
            while self._kept_bytes > _KEPT_BYTES or len(self._kept) > _KEPT_SPANS:
                self._kept_bytes -= self._kept.popitem(last=False)[0].data.size

    def forget(self, spans: Iterable[Span]) -> None:
        with self.lock:
            for span in self._kept.keys() & spans:
                del self._kept[span]
                self._kept_bytes -= span.data.size


traffic = _Traffic()
