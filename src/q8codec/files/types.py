"""Tensor types: GGML's, and those that only safetensors or NumPy have."""

import math
from typing import Any, Self

import numpy as np

from q8codec.codec.arrays import OPAQUE_BFLOAT16, Shape, form_of
from q8codec.formats.floats import BFLOAT16, Float
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_VALUES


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

    def bytes_for(self, shape: Shape) -> int:
        return math.prod(shape) // self.block_values * self.block_bytes

    def bytes_in(self, items: int) -> int:
        """Items are values or, in a type of unknown size, bytes."""
        return items // self.block_values * (self.block_bytes or 1)


def _plain(name: str, id: int | None, dtype: Any) -> TensorType:
    return TensorType(name, id, 1, np.dtype(dtype).itemsize, dtype)


F32, F16, F64 = _plain("F32", 0, "<f4"), _plain("F16", 1, "<f2"), _plain("F64", 28, "<f8")
BF16 = _plain("BF16", 30, OPAQUE_BFLOAT16)
I8, I16, I32, I64 = (_plain(f"I{8 << i}", 24 + i, f"<i{1 << i}") for i in range(4))
U8, U16, U32, U64 = (_plain(f"U{8 << i}", None, f"<u{1 << i}") for i in range(4))
BOOL, C64 = _plain("BOOL", None, "?"), _plain("C64", None, "<c8")
Q8_0 = TensorType("Q8_0", 8, BLOCK_VALUES, BLOCK_BYTES)
PLAIN = (F32, F16, BF16, F64, I8, I16, I32, I64, U8, U16, U32, U64, BOOL, C64)

# name: (id, values in a block, bytes in a block)
_COPIED_RAW = {
    "Q4_0": (2, 32, 18), "Q4_1": (3, 32, 20), "Q5_0": (6, 32, 22), "Q5_1": (7, 32, 24),
    "Q8_1": (9, 32, 36), "Q2_K": (10, 256, 84), "Q3_K": (11, 256, 110), "Q4_K": (12, 256, 144),
    "Q5_K": (13, 256, 176), "Q6_K": (14, 256, 210), "Q8_K": (15, 256, 292),
    "IQ2_XXS": (16, 256, 66), "IQ2_XS": (17, 256, 74), "IQ3_XXS": (18, 256, 98),
    "IQ1_S": (19, 256, 50), "IQ4_NL": (20, 32, 18), "IQ3_S": (21, 256, 110),
    "IQ2_S": (22, 256, 82), "IQ4_XS": (23, 256, 136), "IQ1_M": (29, 256, 56),
    "TQ1_0": (34, 256, 54), "TQ2_0": (35, 256, 66), "MXFP4": (39, 32, 17), "NVFP4": (40, 64, 36),
    "Q1_0": (41, 128, 18), "Q2_0": (42, 64, 18), "F8_E4M3": (43, 1, 1),
}  # fmt: skip
_GGML = [*PLAIN, Q8_0, *(TensorType(name, *facts) for name, facts in _COPIED_RAW.items())]
_BY_ID = {kind.id: kind for kind in _GGML if kind.id is not None}
_BY_DTYPE = {kind.dtype: kind for kind in PLAIN}
BY_FORM = {kind.form: kind for kind in PLAIN if kind.form}

# The narrowest GGUF type that holds every value of one that GGUF lacks.
HELD_BY = {BOOL: I8, U8: I16, U16: I32, U32: I64}


def type_with_id(id: int) -> TensorType:
    return _BY_ID.get(id) or TensorType(f"UNKNOWN_{id}", id)


def type_of_dtype(dtype: np.dtype[Any]) -> TensorType:
    if dtype in _BY_DTYPE:
        return _BY_DTYPE[dtype]
    if dtype.type.__name__ == BFLOAT16.name:
        return BF16
    return _BY_DTYPE.get(dtype.newbyteorder("<")) or TensorType(dtype.name, size=dtype.itemsize)
