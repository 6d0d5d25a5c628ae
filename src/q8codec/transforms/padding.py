"""Rows that are no multiple of a block: zero-filled when read, trimmed when written."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from q8codec.codec.arrays import Array
from q8codec.codec.pieces import boxed
from q8codec.codec.runs import padded_shape
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.formats.format import BlockFormat
from q8codec.formats.q8_0.decode import q8_0
from q8codec.storage.stores import Extent, Store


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
    def __init__(self, tensor: StoredTensor, width: int) -> None:
        self.file, self.sequential = tensor.store.file, tensor.store.sequential
        self._tensor, self.is_remote = tensor, tensor.store.is_remote
        self._rows = Rows(tensor.shape[-1], width, tensor.type.block_bytes)

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        rows, tensor = self._rows, self._tensor
        piece = Piece(offset // rows.itemsize, size // rows.itemsize)
        start = tensor.offset + rows.bytes_before(piece.first)
        return tensor.store.extents(start, rows.bytes_in(piece))

    def read_into(self, buffer: Array, offset: int) -> None:
        rows, tensor = self._rows, self._tensor
        piece = Piece(offset // rows.itemsize, buffer.size // rows.itemsize)
        bare = tensor.store.read(
            tensor.offset + rows.bytes_before(piece.first), rows.bytes_in(piece)
        )
        buffer[:] = 0
        for target, source in rows.pairs(piece.first, buffer, bare):
            target[...] = source


def padded(tensor: StoredTensor, format: BlockFormat = q8_0) -> StoredTensor:
    shape, kind = padded_shape(tensor.shape, format), tensor.type
    if shape == tensor.shape:
        return tensor
    store = _PaddedStore(tensor, shape[-1])
    return StoredTensor(
        tensor.name, shape, kind, kind.bytes_for(shape), store, 0, tensor.big_endian
    )
