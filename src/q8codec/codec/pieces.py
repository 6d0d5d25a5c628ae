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


def _suits_the_kernel(rows: int, columns: int, itemsize: int) -> bool:
    is_large = min(rows, columns) >= SQUARE and rows * columns >= _WORTH_A_KERNEL
    return is_large and itemsize in INTEGER_OF_SIZE


def _is_column_major(array: Array) -> bool:
    return (
        array.ndim > 1
        and array.strides[-2] == array.itemsize
        and _suits_the_kernel(array.shape[-2], array.shape[-1], array.itemsize)
    )


def _can_transpose(target: Array, source: Array) -> bool:
    return (
        source.ndim > 1
        and 0 < source.strides[-2] < abs(source.strides[-1])
        and _suits_the_kernel(source.shape[-2], source.shape[-1], source.itemsize)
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
        for index in np.ndindex(source.shape[:-2]):
            matrix = source[index]
            if matrix.strides[0] != matrix.itemsize:  # the kernel needs columns with no gaps
                matrix = np.asfortranarray(matrix)
            transpose(matrix, target[index], *matrix.shape, matrix.strides[1], target.strides[-2])
    elif source.dtype.kind == "V":  # bfloat16, which NumPy copies far faster as integers
        target.view(np.uint16)[...] = source.view(np.uint16)
    else:
        target[...] = source


def rows_as_stored(array: Array) -> list[int]:
    """The order of axes in which the array's rows follow each other as they do in memory."""
    *leading, last = range(array.ndim)
    return [*sorted(leading, key=lambda axis: -abs(array.strides[axis])), last]


def column_boxes(array: Array, block_values: int) -> list[Box]:
    """Boxes that cover an array whose pieces would scatter over memory; none for other arrays.

    A transposed embedding is such an array, and box by box it encodes up to four times faster.
    Each box starts on a block, and with its axes in the order of `rows_as_stored` it is one
    column-major matrix.
    """
    width = array.shape[-1]
    band_fits = SQUARE * width * array.itemsize <= _STAGED_BYTES_AT_MOST // 4
    if not array.size or array.itemsize not in array.strides[:-1]:
        return []
    if band_fits and _is_column_major(array):
        return []
    sides, height = [1] * array.ndim, 1
    wanted_height = max(_BOX_HEIGHT, _STAGED_ITEMS // width)
    for axis in reversed(rows_as_stored(array)[:-1]):
        if array.strides[axis] == height * array.itemsize:  # it continues the box's columns
            sides[axis] = min(array.shape[axis], wanted_height // height)
            height *= sides[axis]
            if sides[axis] < array.shape[axis]:
                break
    if not _suits_the_kernel(height, width, array.itemsize):
        return []
    sides[-1] = max(_STAGED_ITEMS // height // block_values, 1) * block_values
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
        is_alike = array.shape == self.shape and array.dtype == dtype
        self.is_direct = is_alike and array.flags.c_contiguous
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
