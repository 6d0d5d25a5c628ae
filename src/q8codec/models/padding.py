"""Rows that are no multiple of a block: zero-filled when read, trimmed when written."""

from collections.abc import Iterator
from dataclasses import dataclass

from q8codec.codec.arrays import Array
from q8codec.codec.pieces import boxed
from q8codec.codec.runs import padded_shape
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.models.plan import Buffers, PlannedTensor
from q8codec.storage.stores import Store


@dataclass(frozen=True)
class Rows:
    width: int
    padded_width: int
    itemsize: int

    def bytes_before(self, position: int) -> int:
        """How many bytes of bare rows come before a position in padded rows."""
        row, column = divmod(position, self.padded_width)
        return (row * self.width + min(column, self.width)) * self.itemsize

    def bytes_in(self, piece: Piece) -> int:
        return self.bytes_before(piece.first + piece.size) - self.bytes_before(piece.first)

    def pairs(self, first: int, padded: Array, bare: Array) -> Iterator[tuple[Array, Array]]:
        """Views of the same values in the padded and the bare bytes of a range."""
        padded, bare = (data.view(f"u{self.itemsize}") for data in (padded, bare))
        for (_, columns), piece in boxed(padded, (0, self.padded_width), first):
            values = piece[:, : self.width - columns.start]
            yield values, bare[: values.size].reshape(values.shape)
            bare = bare[values.size :]


class _PaddedStore(Store):
    def __init__(self, tensor: StoredTensor) -> None:
        self.file, self.sequential, self._tensor = (
            tensor.store.file,
            tensor.store.sequential,
            tensor,
        )
        self._rows = Rows(tensor.shape[-1], padded_shape(tensor.shape)[-1], tensor.type.block_bytes)

    def read_into(self, buffer: Array, offset: int) -> None:
        rows, tensor = self._rows, self._tensor
        piece = Piece(offset // rows.itemsize, buffer.size // rows.itemsize)
        bare = tensor.store.read(
            tensor.offset + rows.bytes_before(piece.first), rows.bytes_in(piece)
        )
        buffer[:] = 0
        for target, source in rows.pairs(piece.first, buffer, bare):
            target[...] = source


def padded(tensor: StoredTensor) -> StoredTensor:
    shape, kind = padded_shape(tensor.shape), tensor.type
    if shape == tensor.shape:
        return tensor
    store = _PaddedStore(tensor)
    return StoredTensor(
        tensor.name, shape, kind, kind.bytes_for(shape), store, 0, tensor.big_endian
    )


@dataclass(slots=True, kw_only=True)
class Trimming(PlannedTensor):
    rows: Rows

    @property
    def nbytes(self) -> int:
        return self.rows.bytes_before(self.source.size)

    def offset_of(self, position: int) -> int:
        return self.rows.bytes_before(position)

    def produce(self, piece: Piece, buffers: Buffers, big_endian: bool) -> Array:
        data = PlannedTensor.produce(self, piece, buffers, big_endian)
        bare = buffers.third[: self.rows.bytes_in(piece)]
        for source, target in self.rows.pairs(piece.first, data, bare):
            target[...] = source
        return bare
