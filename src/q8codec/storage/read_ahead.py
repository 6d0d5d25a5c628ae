"""Has the bytes of remote files on their way before the work that reads them begins."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

from q8codec.storage.spans import Span, traffic
from q8codec.storage.stores import Extent

Item = TypeVar("Item")

# Within a batch, neighbours in a file share a request, in whatever order they are read.
_BATCH_BYTES, _BATCH_EXTENTS = 10 << 20, 256
_BATCHES_AHEAD = 3
_MOST_FOR_AN_ITEM = 8 << 20  # the rest of a larger one is fetched as it is read
_PADDING_BYTES = 64  # a gap of this size is not worth another request


def _merged(extents: Iterable[Extent]) -> list[Extent]:
    merged: list[Extent] = []
    for extent in sorted(extents, key=lambda extent: (extent.file.path, extent.start)):
        last = merged[-1] if merged else None
        if last and last.file is extent.file and extent.start <= last.end + _PADDING_BYTES:
            merged[-1] = last._replace(end=max(last.end, extent.end))
        else:
            merged.append(extent)
    return merged


def _within_limit(extents: Iterable[Extent]) -> Iterator[Extent]:
    room = _MOST_FOR_AN_ITEM
    for file, start, end in extents:
        if start < end:
            yield Extent(file, start, min(end, start + room))
            if (room := room - (end - start)) <= 0:
                return


def _batches(
    items: Iterable[Item], extents_of: Callable[[Item], Iterable[Extent]]
) -> Iterator[tuple[list[Item], set[Extent]]]:
    batch, extents, size = list[Item](), set[Extent](), 0
    for item in items:
        new = set(_within_limit(extents_of(item))) - extents
        batch.append(item)
        extents |= new
        size += sum(end - start for _, start, end in new)
        if size >= _BATCH_BYTES or len(extents) >= _BATCH_EXTENTS:
            yield batch, extents
            batch, extents, size = [], set(), 0
    yield batch, extents


def reading_ahead(
    items: Iterable[Item], extents_of: Callable[[Item], Iterable[Extent]]
) -> Generator[Item, None, None]:
    """The same items. By the time that one is given, the bytes of the next few dozen MiB are due.

    This only saves time: whatever `extents_of` leaves out is fetched when it is read.
    """
    due: deque[tuple[list[Item], list[Span]]] = deque()

    def oldest() -> Iterator[Item]:
        yield from due[0][0]
        traffic.keep(due.popleft()[1])  # other threads may not have read the last items yet

    for batch, extents in _batches(items, extents_of):
        due.append((batch, [s for file, *ends in _merged(extents) for s in file.request(*ends)]))
        if len(due) > _BATCHES_AHEAD:
            yield from oldest()
    while due:
        yield from oldest()
