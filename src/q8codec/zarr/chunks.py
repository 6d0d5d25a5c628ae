"""Follows a write to part of a chunk, and refuses one that would change a neighbour's value.

To write part of a chunk, Zarr decodes it, assigns to a selection of a copy, and encodes that copy.
The codec is not told the selection, so the decoded chunk watches for the assignment itself.
Zarr's partial-encode mixin would be told, but Zarr passes it over in an array that has a compressor
or a filter, and by default an array has a compressor.
"""

from typing import Any, Self

import numpy as np
from zarr.core.buffer import cpu

from q8codec.codec.arrays import Array, blocks_in_row
from q8codec.errors import DataError
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_VALUES


class DecodedChunk(cpu.NDBuffer):
    """A chunk's values, with the bytes that they came from and the blocks written since."""

    stored: Array | None = None  # None in a slice, which Zarr takes only to read
    block_axis: int  # the last one, unless a TransposeCodec has moved it
    written_blocks: Array  # booleans in the chunk's shape, but one to a block along `block_axis`

    @classmethod
    def of(cls, values: Array, stored: Array) -> Self:
        chunk = cls.from_numpy_array(values)
        chunk.stored, chunk.block_axis = stored, values.ndim - 1
        *rows, width = values.shape
        chunk.written_blocks = np.zeros((*rows, blocks_in_row(width)), bool)
        return chunk

    def copy(self) -> Self:
        twin = super().copy()
        if self.stored is not None:
            twin.stored, twin.block_axis = self.stored, self.block_axis
            twin.written_blocks = self.written_blocks.copy()
        return twin

    def transpose(self, axes: Any) -> Self:
        view = super().transpose(axes)
        if self.stored is not None:
            view.stored, view.block_axis = self.stored, list(axes).index(self.block_axis)
            view.written_blocks = self.written_blocks.transpose(axes)
        return view

    def __setitem__(self, key: Any, value: Any) -> None:
        selected = np.zeros(self.shape, bool)
        selected[key] = True
        written = self._any_in_block(selected)
        if (written & self._any_in_block(~selected)).any():  # else there is no need to read values
            left_out = (self.as_numpy_array() != 0) & ~selected
            if (clashes := written & self._any_in_block(left_out)).any():
                raise DataError(self._explain(np.argwhere(clashes)[0].tolist()))
        super().__setitem__(key, value)
        self.written_blocks |= written

    def merged_with_stored(self, packed: Array) -> Array:
        """Only written blocks come from `packed`: encoding decoded values can change them."""
        if self.stored is None:
            return packed
        blocks, written = self.stored.reshape(-1, BLOCK_BYTES).copy(), self.written_blocks.ravel()
        blocks[written] = packed.reshape(-1, BLOCK_BYTES)[written]
        return blocks

    def _any_in_block(self, flags: Array) -> Array:
        starts = np.arange(0, self.shape[self.block_axis], BLOCK_VALUES)
        return np.logical_or.reduceat(flags, starts, self.block_axis)

    def _explain(self, block: list[int]) -> str:
        axis = self.block_axis
        start = block[axis] * BLOCK_VALUES
        place = [str(index) for index in block]
        place[axis] = f"{start}:{min(start + BLOCK_VALUES, self.shape[axis])}"
        return (
            f"this write covers only part of the Q8_0 block at [{', '.join(place)}] of a chunk,"
            " whose values share one scale. The chunk is unchanged."
            f" Write whole rows (all of axis {axis}), or whole blocks of {BLOCK_VALUES}."
            " If a resize cut this block, grow the array back, and write the whole block with zeros"
            " in the part to cut off"
        )
