"""Where everything goes in a file that is yet to be written."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, cast

from q8codec.codec.arrays import Array, Shape
from q8codec.errors import DataError, FileError
from q8codec.files.types import TensorType
from q8codec.storage.stores import InputFile, Store


class Listed(Protocol):
    """What a header says of a tensor."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def type(self) -> TensorType: ...
    @property
    def nbytes(self) -> int: ...


class Layout(NamedTuple):
    """A header, and a place for each tensor. The bytes between them are zeros."""

    header: bytes | bytearray
    offsets: Sequence[int]  # in the order in which the tensors were given
    size: int
    big_endian: bool = False


class _Unwritten(Store):
    """A file as its layout has it, with no data yet."""

    def __init__(self, layout: Layout) -> None:
        self.size, self._header = layout.size, memoryview(layout.header)

    def read_into(self, buffer: Array, offset: int) -> None:
        held = self._header[offset : offset + buffer.size]
        buffer.data[: len(held)] = held
        buffer[len(held) :] = 0


def require_readable(layout: Layout, read_header: Callable[[InputFile], object]) -> None:
    """Our own reader judges a header before it is written, so its limits are stated once."""
    try:
        read_header(cast(InputFile, _Unwritten(layout)))
    except FileError as error:
        raise DataError(f"the file could not be read again: {error}") from None
