"""Where everything goes in a file that is yet to be written."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from q8codec.codec.arrays import Shape
from q8codec.files.types import TensorType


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
