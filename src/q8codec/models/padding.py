"""Rows that are no multiple of a block: zero-filled when read, trimmed when written."""

from collections.abc import Iterator
from dataclasses import dataclass

from q8codec.codec.arrays import Array
from q8codec.codec.ranges import pieces
from q8codec.codec.runs import padded_shape
from q8codec.files.stores import Store
from q8codec.files.tensor import Span, Tensor
from q8codec.files.transfer import Buffers, Conversion


@dataclass(frozen=True)
class Rows:
    width: int
    itemsize: int

    def bytes_before(self, position: int) -> int:
        """How many bytes of bare rows come before a position in padded rows."""
        row, column = divmod(position, padded_shape((self.width,))[0])
        return (row * self.width + min(column, self.width)) * self.itemsize

    def bytes_in(self, span: Span) -> int:
        return self.bytes_before(span.first + span.size) - self.bytes_before(span.first)

    def pairs(self, first: int, padded: Array, bare: Array) -> Iterator[tuple[Array, Array]]:
        """Views of the same values in the padded and the bare bytes of a range."""
        padded, bare = (data.view(f"u{self.itemsize}") for data in (padded, bare))
        for (_, columns), piece in pieces(padded, padded_shape((0, self.width)), first):
            values = piece[:, : self.width - columns.start]
            yield values, bare[: values.size].reshape(values.shape)
            bare = bare[values.size :]


class _PaddedStore(Store):
    def __init__(self, tensor: Tensor) -> None:
        self.file, self.sequential, self._tensor = (
            tensor.store.file,
            tensor.store.sequential,
            tensor,
        )
        self._rows = Rows(tensor.shape[-1], tensor.type.block_bytes)

    def read_into(self, buffer: Array, offset: int) -> None:
        rows, tensor = self._rows, self._tensor
        span = Span(offset // rows.itemsize, buffer.size // rows.itemsize)
        bare = tensor.store.read(tensor.offset + rows.bytes_before(span.first), rows.bytes_in(span))
        buffer[:] = 0
        for target, source in rows.pairs(span.first, buffer, bare):
            target[...] = source


def padded(tensor: Tensor) -> Tensor:
    shape, kind = padded_shape(tensor.shape), tensor.type
    if shape == tensor.shape:
        return tensor
    store = _PaddedStore(tensor)
    return Tensor(tensor.name, shape, kind, kind.bytes_for(shape), store, 0, tensor.big_endian)


@dataclass(slots=True, kw_only=True)
class Trimming(Conversion):
    rows: Rows

    def offset_of(self, position: int) -> int:
        return self.rows.bytes_before(position)

    def convert(self, span: Span, buffers: Buffers, big_endian: bool) -> Array:
        data = Conversion.convert(self, span, buffers, big_endian)
        bare = buffers.third[: self.rows.bytes_in(span)]
        for source, target in self.rows.pairs(span.first, data, bare):
            target[...] = source
        return bare
