"""A run of values beside its encoder, and the errors of blocks that are said to hold them."""

import math
from typing import NamedTuple

import numpy as np

from q8codec.codec.arrays import BYTE, Array, Shape
from q8codec.codec.comparing import FloatRun
from q8codec.codec.packer import Packer
from q8codec.formats.compare import list_scales, sum_block_errors
from q8codec.formats.format import BlockFormat


class Run(NamedTuple):
    """Values that start at flat position `first` of an array of `shape`, and how to pack them."""

    packer: Packer
    source: FloatRun
    first: int
    shape: Shape


class Errors(NamedTuple):
    """With an item for each block."""

    signal: Array  # the sum of the squared values
    noise: Array  # the sum of the squared errors
    worst: Array  # the largest error

    def of(self, blocks: Array) -> "Errors":
        return Errors(*(figure[..., blocks] for figure in self))


def judged_values(format: BlockFormat) -> int:
    """In a block as it is judged here. F8_E4M3's blocks are single values, so many count as one."""
    return format.block_values * format.blocks_at_once


def judged_bytes(format: BlockFormat) -> int:
    return format.block_bytes * format.blocks_at_once


def in_rows(run: Array, length: int) -> Array:
    """Zeros fill the last row."""
    short = -run.size % length
    return (np.pad(run.reshape(-1), (0, short)) if short else run).reshape(-1, length)


def measure(
    format: BlockFormat, source: FloatRun, packed: Array, *, with_squares: bool = False
) -> tuple[Errors, float]:
    """The blocks' errors and, if asked for, the sum of the squares of all that they decode to."""
    values = np.ascontiguousarray(in_rows(source.values, judged_values(format)))
    blocks = np.ascontiguousarray(in_rows(packed, judged_bytes(format)))
    if (len(values), values.itemsize, blocks.dtype) != (len(blocks), source.form.size, BYTE):
        raise ValueError(f"the check needs {len(values)} blocks, and values in their own format")
    figures, squares = np.empty((3, len(blocks)), np.float32), np.empty(1, np.float32)
    sum_errors = sum_block_errors.variant(format, source.form, with_squares)
    sum_errors(values, blocks, figures, squares, len(blocks))
    return Errors(*figures), squares.item()


def unlike_blocks(format: BlockFormat, a: Array, b: Array) -> Array:
    """The numbers of the blocks whose bytes differ."""
    size = judged_bytes(format)
    word = math.gcd(size, 8)  # wider words make fewer positions to list
    a, b = (in_rows(run, size).view(f"u{word}") for run in (a, b))
    differs = np.zeros(len(a), bool)
    differs[np.flatnonzero(a != b) // (size // word)] = True
    return np.flatnonzero(differs)


def scales_of(format: BlockFormat, packed: Array) -> Array:
    blocks = np.ascontiguousarray(in_rows(packed.view(BYTE), judged_bytes(format)))
    scales = np.empty(len(blocks), np.float32)
    list_scales.variant(format=format)(blocks, scales, len(blocks))
    return scales
