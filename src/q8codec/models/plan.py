"""A plan says, for each tensor of an output, its name, its type and where its values come from.

Quantize, dequantize, convert and edit differ only in their plans, which `streamer` carries out.
A plan that moves values about, as a transposition does, gives its source a `Store` that does so.
"""

import mmap
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from q8codec.codec.arrays import BYTE, Array, Shape
from q8codec.codec.importance import Importance
from q8codec.codec.packer import packer_for
from q8codec.files.layout import Layout
from q8codec.files.tensor import PIECE_VALUES, Piece, StoredTensor, swap_bytes
from q8codec.files.types import Q8_0, TensorType
from q8codec.formats.encoder import Method

_WIDEST_VALUE = 8


class Buffers(threading.local):
    """Room for three pieces on each thread. They are reused, so that they stay in the cache."""

    def __init__(self) -> None:
        size = 3 * PIECE_VALUES * _WIDEST_VALUE
        # Mapped directly: NumPy would ask for huge pages, and small jobs would pay to zero them.
        memory = np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), BYTE)
        self.first, self.second, self.third = memory.reshape(3, -1)


@dataclass(slots=True)
class PlannedTensor:
    """One tensor of an output. It has its source's shape."""

    name: str
    type: TensorType
    source: StoredTensor
    kept: str | None = None  # why it is not converted, for the summary
    method: Method = "reference"
    finite_only: bool = False  # refuse NaN and infinity even in a plain copy
    importance: Importance | None = None  # weights for the refined method

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def nbytes(self) -> int:
        is_copy = self.type == self.source.type
        return self.source.nbytes if is_copy else self.type.bytes_for(self.shape)

    def offset_of(self, position: int) -> int:
        return self.type.bytes_in(position)

    def produce(self, piece: Piece, buffers: Buffers, big_endian: bool) -> Array:
        """A piece's bytes in the planned type and byte order. `buffers.third` is left alone."""
        source, kind = self.source, self.type
        data, is_big = source.read(piece, buffers.first), source.big_endian
        if kind == source.type:
            if self.finite_only:
                source.require_finite(data, piece.first)
        else:
            stored, data, is_big = data, buffers.second[: kind.bytes_in(piece.size)], False
            if kind == Q8_0:
                run, form = source.encodable(stored, piece.first)
                packer = packer_for(kind, self.method, bool(self.importance))
                packer = packer._replace(importance=self.importance)
                packer.pack(run, form, data, piece.first, source.shape)
            elif kind.form:
                source.to_floats(stored, data, kind.form, piece.first)
            else:
                data.view(f"i{kind.block_bytes}")[:] = source.items(stored)
        if is_big != big_endian:
            swap_bytes(data, kind)
        return data


class PlannedFile(NamedTuple):
    path: Path
    tensors: Sequence[PlannedTensor]
    layout: Layout
