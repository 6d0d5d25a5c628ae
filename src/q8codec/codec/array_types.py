"""What the public calls accept, for type checkers. No library's own classes are named."""

from collections.abc import Iterator
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np


class SupportsArray(Protocol):
    """A NumPy array, or anything that NumPy can ask for one."""

    def __array__(self) -> np.ndarray[Any, Any]: ...


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


class Buffer(Protocol):
    """bytes, bytearray, memoryview, mmap and the like."""

    def __buffer__(self, flags: int, /) -> memoryview: ...


class Numbers(Protocol):
    """A list or tuple of numbers or of rows. Text and bytes fail on `__contains__`."""

    def __iter__(self) -> Iterator["float | SupportsArray | Numbers"]: ...
    def __getitem__(self, index: int, /) -> "float | SupportsArray | Numbers": ...
    def __contains__(self, item: object, /) -> bool: ...


class TorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


Values: TypeAlias = SupportsArray | SupportsDLPack | Numbers
Packed: TypeAlias = SupportsArray | SupportsDLPack | Buffer
FloatType: TypeAlias = str | type[np.generic] | np.dtype[Any] | TorchDType
Out = TypeVar("Out", bound=Packed)  # what a caller gives as `out=`, and gets back
