"""Pieces of an array in logical C order, whatever its memory order and with its rows padded.

Kernels want contiguous runs. A piece is copied into one only if it is not one already.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from q8codec.codec.arrays import BYTE, Array, Shape
from q8codec.codec.transpose import SQUARE, transpose_matrix
from q8codec.formats.floats import INTEGER_OF_SIZE

Box = tuple[slice, ...]

STAGED_COST = 4  # for thread_count

_DIRECT_ITEMS = 1 << 22  # with fewer, threads fault in the same huge pages of a new output
_STAGED_ITEMS = 1 << 18  # stays in the cache between the copy and the kernel
_STAGED_BYTES_AT_MOST = 3 << 20
_BOX_HEIGHT = 128
_SHARES = 8
_WORTH_A_KERNEL = 1 << 12


def boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Cover items start..stop, in order, with fewer than 2 * len(shape) rectangular boxes."""
    inner = math.prod(shape[1:])
    while start < stop:
        row, offset = divmod(start, inner)
        if offset or stop - start < inner:
            end = min(inner, offset + stop - start)
            yield from ((slice(row, row + 1), *box) for box in boxes(shape[1:], offset, end))
            start += end - offset
        else:
            yield slice(row, stop // inner), *(slice(0, size) for size in shape[1:])
            start = stop // inner * inner


def boxed(run: Array, shape: Shape, start: int) -> Iterator[tuple[Box, Array]]:
    """Each box of the piece that `run` holds, with its part of `run` in the box's shape."""
    used = 0
    for box in boxes(shape, start, start + run.size):
        sizes = [side.stop - side.start for side in box]
        yield box, run[used : used + math.prod(sizes)].reshape(sizes)
        used += math.prod(sizes)


def _is_column_major(array: Array) -> bool:
    return (
        array.ndim > 1
        and array.itemsize in INTEGER_OF_SIZE
        and array.strides[-2] == array.itemsize
        and min(array.shape[-2:]) >= SQUARE
        and array.shape[-2] * array.shape[-1] >= _WORTH_A_KERNEL
    )


def _can_transpose(target: Array, source: Array) -> bool:
    return (
        _is_column_major(source)
        and target.shape == source.shape
        and target.strides[-1] == target.itemsize
        and target.flags.writeable
    )


def copy_values(target: Array, source: Array) -> None:
    if target.dtype != source.dtype:
        with np.errstate(over="ignore"):  # the kernel refuses the infinity, and names it
            target[...] = source
    elif _can_transpose(target, source):
        transpose = transpose_matrix.variant(size=source.itemsize)
        geometry = *source.shape[-2:], source.strides[-1], target.strides[-2]
        for index in np.ndindex(source.shape[:-2]):
            transpose(source[index], target[index], *geometry)
    elif source.dtype.kind == "V":  # bfloat16, which NumPy copies far faster as integers
        target.view(np.uint16)[...] = source.view(np.uint16)
    else:
        target[...] = source


def column_boxes(array: Array, block_values: int) -> list[Box]:
    """Boxes that cover an array whose pieces would scatter over memory; none for other arrays.

    A transposed embedding is such an array, and box by box it encodes up to four times faster.
    Each is flat but for the array's contiguous axis and its last, and starts on a block.
    """
    if array.itemsize not in array.strides[:-1]:
        return []
    axis, last = array.strides.index(array.itemsize), array.ndim - 1
    band_fits = SQUARE * array.shape[-1] * array.itemsize <= _STAGED_BYTES_AT_MOST // 4
    if (axis == last - 1 and band_fits) or not _is_column_major(np.moveaxis(array, axis, -2)):
        return []
    sides = [1] * array.ndim
    sides[axis] = min(array.shape[axis], _BOX_HEIGHT)
    sides[last] = max(_STAGED_ITEMS // sides[axis] // block_values, 1) * block_values
    cuts = (
        [slice(start, min(start + side, size)) for start in range(0, size, side)]
        for size, side in zip(array.shape, sides, strict=True)
    )
    return list(itertools.product(*cuts))


def copy_piece(run: Array, array: Array, shape: Shape, start: int) -> None:
    """Fill `run` from item `start` of the array, its rows zero-filled to those of `shape`."""
    if array.flags.c_contiguous and array.shape == shape:
        copy_values(run, array.reshape(-1)[start : start + run.size])
        return
    if array.shape != shape:
        run.view(BYTE).fill(0)
    for box, part in boxed(run, shape, start):
        source = array[box]
        copy_values(part[..., : source.shape[-1]], source)


class Flat:
    """An array seen as one long row of `dtype`, its own rows zero-filled to `width`."""

    def __init__(self, array: Array, width: int, dtype: np.dtype[Any]) -> None:
        self.array, self.dtype = array, dtype
        self.shape = (*array.shape[:-1], width)
        self.size = math.prod(self.shape)
        self.is_direct = array.flags.c_contiguous and (array.shape, array.dtype) == (
            self.shape,
            dtype,
        )
        self._flat = array.reshape(-1) if self.is_direct else None

    def step(self, unit: int) -> int:
        """A good length for pieces: a multiple of `unit`, whatever the number of threads."""
        items = _STAGED_ITEMS
        if self._flat is not None:
            items = min(max(items, self.size // _SHARES), _DIRECT_ITEMS)
        elif _is_column_major(self.array):
            # Whole squares of rows, and enough of them to read several lines of each column.
            band = SQUARE * self.shape[-1]
            bands = min(max(4, items // band), _STAGED_BYTES_AT_MOST // self.dtype.itemsize // band)
            items = band * bands or items
        return items // unit * unit

    def read(self, start: int, stop: int) -> Array:
        if self._flat is not None:
            return self._flat[start:stop]
        run = np.empty(min(stop, self.size) - start, self.dtype)
        copy_piece(run, self.array, self.shape, start)
        return run

    def write(self, start: int, run: Array) -> None:
        """Store a piece, dropping its padding."""
        for box, part in boxed(run, self.shape, start):
            target = self.array[box]
            copy_values(target, part[..., : target.shape[-1]])
