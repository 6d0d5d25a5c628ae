"""How an array of packed bytes says what type they are: by its dtype.

Plain uint8 is Q8_0, as in gguf-py. The bytes of any other type have a structured dtype whose first
field is named after it. NumPy keeps that through every copy, and refuses to mix two of them.
"""

import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from q8codec.formats.format import BlockFormat
from q8codec.formats.registry import FORMAT_IDS

UNLABELLED = "Q8_0"
_MORE_THAN_ANY_ID = 64
BIG_ENDIAN = "big-endian "  # goes before the name of the type


@functools.cache
def byte_dtype(type: str, big_endian: bool = False) -> np.dtype[Any]:
    label = BIG_ENDIAN * big_endian + type
    if label == UNLABELLED:
        return np.dtype(np.uint8)
    # NumPy assigns field by field, whatever their names, and refuses only if their numbers differ.
    # So an empty second field bars uint8, and its name is then part of NumPy's message. Within
    # that, each type has a number of fields of its own, which bars the others.
    number = FORMAT_IDS.get(type, 1) + _MORE_THAN_ANY_ID * big_endian
    barrier = [(str(field), "V0") for field in range(number)]
    return np.dtype([(label, np.uint8), ("use .view(np.uint8)", barrier, (0,))])


@functools.cache
def record_dtype(format: BlockFormat) -> np.dtype[Any]:
    """Several types have the same fields, so the first field has the label as its title."""
    if format.name == UNLABELLED:
        return format.dtype
    first, *others = [(name, format.dtype[name]) for name in format.dtype.names or ()]
    return np.dtype([((format.name, first[0]), first[1]), *others])


def label_of(dtype: np.dtype[Any]) -> str | None:
    if not dtype.names or not dtype.fields:
        return None
    _, _, *title = dtype.fields[dtype.names[0]]
    return str(title[0]) if title else dtype.names[0] if dtype.itemsize == 1 else None


class LabelledBytes(np.ndarray[Any, np.dtype[Any]]):
    """Labelled bytes as callers get them, so that gguf-py's writer records the right shape.

    It takes the last axis for bytes only if the dtype is uint8, and otherwise for values. No dtype
    is both labelled and uint8, and NumPy must see the label, so the answer depends on who asks.
    """

    def __getattribute__(self, name: str) -> Any:
        if name == "dtype" and sys._getframe(1).f_globals.get("__name__") == "gguf.gguf_writer":
            return np.dtype(np.uint8)
        return super().__getattribute__(name)

    def __array_function__(self, *call: Any) -> Any:
        return for_caller(super().__array_function__(*call))

    def __array_wrap__(self, array: Any, context: Any = None, scalar: bool = False, /) -> Any:
        return array[()] if scalar else np.asarray(array)  # no arithmetic gives labelled bytes

    def view(self, *args: Any, **options: Any) -> Any:
        viewed = super().view(*args, **options)
        return viewed if viewed.dtype == self.dtype else np.asarray(viewed)

    def __repr__(self) -> str:
        return f"<{label_of(self.dtype)} bytes of shape {self.shape}>"


def for_caller(array: NDArray[Any]) -> NDArray[Any]:
    """The same memory, as `LabelledBytes` if that is what it holds."""
    is_labelled = type(array) is np.ndarray and array.itemsize == 1 and array.dtype.names
    return array.view(LabelledBytes) if is_labelled else array
