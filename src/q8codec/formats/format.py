"""A block format as one value, like a row of ggml's type traits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from q8codec.formats.reader import BlockReader
from q8codec.formats.registry import FORMAT_IDS
from q8codec.formats.schema import dtype_of, swap_fields


class Levels(NamedTuple):
    """Facts of a type in which each value has a code of its own, and the levels rise with it.

    The code's lowest bits are in the field `codes`, and any others in `high_bits`.
    """

    bits: int  # of a code
    group_values: int = 32  # that share their levels
    minimum_bytes: int = 0  # that a block spends on minimums


class BlockFormat:
    """A GGML type that stores `block_values` values in each record of `schema`.

    `decode` builds the part of the decode kernel that turns one block into values. A type whose
    blocks are too small to fill a vector is handed `blocks_at_once` of them. If so many importances
    as `lost_group` are zero side by side, ggml's search loses the values under them.
    """

    def __init__(
        self,
        name: str,
        block_values: int,
        schema: Any,
        decode: Callable[[BlockReader], None],
        blocks_at_once: int = 1,
        levels: Levels | None = None,
        lost_group: int | None = None,
    ) -> None:
        self.lost_group = lost_group
        self.name, self.block_values, self.levels = name, block_values, levels
        self.schema, self.decode, self.blocks_at_once = schema, decode, blocks_at_once
        self.dtype = dtype_of(schema)
        self.block_bytes: int = self.dtype.itemsize

    @property
    def id(self) -> int:
        """In GGUF."""
        return FORMAT_IDS[self.name]

    def __repr__(self) -> str:
        return f"BlockFormat({self.name}: {self.block_values} values in {self.block_bytes} bytes)"

    def swap_bytes(self, data: NDArray[np.uint8]) -> None:
        """Change the byte order of whole blocks, in place."""
        swap_fields(data.view(self.dtype))


def block_format(
    *,
    values: int,
    schema: Any,
    blocks_at_once: int = 1,
    levels: Levels | None = None,
    lost_group: int | None = None,
) -> Callable[[Callable[[BlockReader], None]], BlockFormat]:
    """Makes a format of its decode steps. The function's name, in capitals, is the type's."""
    return lambda decode: BlockFormat(
        decode.__name__.upper(), values, schema, decode, blocks_at_once, levels, lost_group
    )
