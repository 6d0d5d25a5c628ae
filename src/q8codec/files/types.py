"""Tensor types: GGML's, and those that only safetensors or NumPy have."""

import functools
import math
from typing import Any, Self

import numpy as np

from q8codec.codec.arrays import OPAQUE_BFLOAT16, Shape, form_of
from q8codec.formats.floats import BFLOAT16, Float
from q8codec.formats.format import BlockFormat
from q8codec.formats.registry import ENCODED_FORMATS, FORMAT_IDS, format_named


class TensorType(str):
    """A type's name, such as "Q8_0", with its facts as attributes."""

    id: int | None  # in GGUF
    block_values: int
    block_bytes: int  # 0 if unknown
    dtype: np.dtype[Any] | None  # if NumPy can hold the values as they are
    form: Float | None  # if the kernels can load them

    def __new__(
        cls, name: str, id: int | None = None, values: int = 1, size: int = 0, dtype: Any = None
    ) -> Self:
        self = super().__new__(cls, name)
        self.id, self.block_values, self.block_bytes = id, values, size
        self.dtype = None if dtype is None else np.dtype(dtype)
        self.form = None if self.dtype is None else form_of(self.dtype)
        return self

    @property
    def name(self) -> str:
        return str(self)

    @functools.cached_property
    def format(self) -> BlockFormat | None:  # type: ignore[override]  # hides str.format
        """How to decode the type's blocks. None for plain numbers, and for types not decoded."""
        return format_named(self) if self in FORMAT_IDS else None

    @property
    def is_writable(self) -> bool:
        """Whether we can turn floats into this type."""
        return self in ENCODED_FORMATS or self in (F32, F16, BF16)

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorType, (self.name, self.id, self.block_values, self.block_bytes, self.dtype)

    def bytes_for(self, shape: Shape) -> int:
        return math.prod(shape) // self.block_values * self.block_bytes

    def bytes_in(self, items: int) -> int:
        """Items are values or, in a type of unknown size, bytes."""
        return items // self.block_values * (self.block_bytes or 1)


@functools.cache
def block_type(name: str) -> TensorType:
    """The type of a block format, such as "Q4_K"."""
    format = format_named(name)
    return TensorType(format.name, format.id, format.block_values, format.block_bytes)


def _plain(name: str, id: int | None, dtype: Any) -> TensorType:
    return TensorType(name, id, 1, np.dtype(dtype).itemsize, dtype)


F32, F16, F64 = _plain("F32", 0, "<f4"), _plain("F16", 1, "<f2"), _plain("F64", 28, "<f8")
BF16 = _plain("BF16", 30, OPAQUE_BFLOAT16)
I8, I16, I32, I64 = (_plain(f"I{8 << i}", 24 + i, f"<i{1 << i}") for i in range(4))
U8, U16, U32, U64 = (_plain(f"U{8 << i}", None, f"<u{1 << i}") for i in range(4))
BOOL, C64 = _plain("BOOL", None, "?"), _plain("C64", None, "<c8")
Q8_0 = block_type("Q8_0")
PLAIN = (F32, F16, BF16, F64, I8, I16, I32, I64, U8, U16, U32, U64, BOOL, C64)

# Q8_1 is for activations. ggml has no decoder for it, so it can only be copied.
_BY_ID = {kind.id: kind for kind in (*PLAIN, TensorType("Q8_1", 9, 32, 36))}
_FORMAT_NAMES = {id: name for name, id in FORMAT_IDS.items()}
_BY_DTYPE = {kind.dtype: kind for kind in PLAIN}
BY_FORM = {kind.form: kind for kind in PLAIN if kind.form}

# The narrowest GGUF type that holds every value of one that GGUF lacks.
HELD_BY = {BOOL: I8, U8: I16, U16: I32, U32: I64}


def type_with_id(id: int) -> TensorType:
    if id in _FORMAT_NAMES:
        return block_type(_FORMAT_NAMES[id])
    return _BY_ID.get(id) or TensorType(f"UNKNOWN_{id}", id)


def type_named(name: str) -> TensorType:
    """A type of unknown size, if GGML has none of this name."""
    if name in FORMAT_IDS:
        return block_type(name)
    return next((kind for kind in _BY_ID.values() if kind == name), TensorType(name))


def type_of_dtype(dtype: np.dtype[Any]) -> TensorType:
    if dtype in _BY_DTYPE:
        return _BY_DTYPE[dtype]
    if dtype.type.__name__ == BFLOAT16.name:
        return BF16
    return _BY_DTYPE.get(dtype.newbyteorder("<")) or TensorType(dtype.name, size=dtype.itemsize)
