"""How an array of packed bytes says what type they are: by its dtype.

Plain uint8 is Q8_0, as in gguf-py. The bytes of any other type have a structured dtype whose first
field is named after it. NumPy keeps that through every copy, and refuses to join two of them.
"""

import functools
from typing import Any

import numpy as np

from q8codec.formats.format import BlockFormat

UNLABELLED = "Q8_0"
# NumPy would silently cast a single field to uint8, as in `buffer[:] = data`. An empty second one
# forbids that, and its name is then part of NumPy's message.
_NO_CASTS = ("use .view(np.uint8)", "V0")
BIG_ENDIAN = "big-endian "  # goes before the name of the type


@functools.cache
def byte_dtype(type: str, big_endian: bool = False) -> np.dtype[Any]:
    label = BIG_ENDIAN * big_endian + type
    return np.dtype(np.uint8 if label == UNLABELLED else [(label, np.uint8), _NO_CASTS])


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
