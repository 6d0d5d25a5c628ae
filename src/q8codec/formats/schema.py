"""What a block's Construct schema implies: its NumPy dtype, and how its byte order changes."""

from typing import Any

import numpy as np
from construct import Array, Renamed, Struct
from numpy.typing import NDArray


def dtype_of(schema: Any) -> np.dtype[Any]:
    if isinstance(schema, Renamed):
        return dtype_of(schema.subcon)
    if isinstance(schema, Struct):
        return np.dtype([(field.name, dtype_of(field)) for field in schema.subcons])
    if isinstance(schema, Array):
        return np.dtype((dtype_of(schema.subcon), (schema.count,)))
    # NumPy's "L" is a C long, which may have eight bytes; Construct's always has four.
    return np.dtype(str(schema.fmtstr).replace("L", "I"))


def swap_fields(records: NDArray[Any]) -> None:
    """Reverse the bytes of every number in the records, in place."""
    if records.dtype.names:
        for name in records.dtype.names:
            swap_fields(records[name])
    elif records.itemsize > 1:
        records.byteswap(inplace=True)
