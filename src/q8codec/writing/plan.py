"""A plan says, for each tensor of an output, its name, its type and where its values come from.

Quantize, dequantize, convert and edit differ only in their plans, which `streamer` carries out.
A plan that moves values about, as a transposition does, gives its source a `Store` that does so.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from q8codec.codec.arrays import Array, Shape
from q8codec.codec.packer import Packer, packer_for
from q8codec.codec.threads import MEMORY_BOUND
from q8codec.files.layout import Layout
from q8codec.files.source import Source
from q8codec.files.tensor import Piece, StoredTensor, Take, swap_bytes
from q8codec.files.types import F32, TensorType
from q8codec.transforms.balancing import BalancedTensor
from q8codec.transforms.padding import Rows


@dataclass(slots=True)
class PlannedTensor:
    """One tensor of an output. It has its source's shape."""

    name: str
    type: TensorType
    source: StoredTensor
    kept: str | None = None  # why it is not converted, for the summary
    finite_only: bool = False  # refuse NaN and infinity even where the type could hold them
    packer: Packer | None = None  # for blocks that are made anew; by default, the reference
    shape: Shape = field(init=False)
    nbytes: int = field(init=False)
    balanced: BalancedTensor | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        # The plain tensor stands as the source, so that all outputs share the reading of it.
        if isinstance(self.source, BalancedTensor):
            self.balanced, self.source = self.source, self.source.plain
        source, is_copy = self.source, self.type == self.source.type
        self.shape = source.shape
        self.nbytes = source.nbytes if is_copy else self.type.bytes_for(source.shape)
        if not (is_copy or self.packer) and self.type.format:
            self.packer = packer_for(self.type)

    @property
    def cost(self) -> int:
        return self.packer.cost if self.packer else MEMORY_BOUND

    @property
    def unit(self) -> int:
        """Every piece must be a multiple of this many values."""
        if self.balanced:
            return self.shape[-1]
        return self.packer.unit(self.shape) if self.packer else 1

    def has_bytes_of(self, other: "PlannedTensor") -> bool:
        """Given that they have one source."""
        return (self.type, self.packer, self.balanced) == (other.type, other.packer, other.balanced)

    def offset_of(self, position: int) -> int:
        return self.type.bytes_in(position)

    def produce(
        self, piece: Piece, take: Take, big_endian: bool, stored: Array | None = None
    ) -> Array:
        """A piece's bytes in the planned type and byte order.

        `stored` are its bytes in the source, if they have been read. They are left as they are.
        """
        source, kind = self.balanced or self.source, self.type
        if stored is None:
            stored = source.read(piece, take)
        elif self.balanced:
            plain, stored = stored, take(F32.bytes_in(piece.size))
            self.balanced.fill(stored, plain, piece.first)
        data, is_big = stored, source.big_endian
        if self.finite_only and not self.packer:  # encoders refuse such values themselves
            source.require_finite(data, piece.first)
        if kind != source.type:
            data, is_big = take(kind.bytes_in(piece.size)), False
            if self.packer:
                run, form = source.encodable(stored, piece.first, take)
                self.packer.pack(run, form, data, piece.first, source.shape)
            elif kind.form:
                source.to_floats(stored, data, kind.form, piece.first)
            else:
                data.view(f"i{kind.block_bytes}")[:] = source.items(stored)
        if is_big != big_endian:
            data = data.copy() if data is stored else data
            swap_bytes(data, kind)
        return data


@dataclass(slots=True, kw_only=True)
class Trimming(PlannedTensor):
    """A tensor whose rows lose their padding."""

    rows: Rows

    def __post_init__(self) -> None:
        self.shape, self.nbytes = self.source.shape, self.rows.bytes_before(self.source.size)

    def offset_of(self, position: int) -> int:
        return self.rows.bytes_before(position)

    def produce(
        self, piece: Piece, take: Take, big_endian: bool, stored: Array | None = None
    ) -> Array:
        data = PlannedTensor.produce(self, piece, take, big_endian, stored)
        bare = take(self.rows.bytes_in(piece))
        for source, target in self.rows.pairs(piece.first, data, bare):
            target[...] = source
        return bare


class PlannedFile(NamedTuple):
    path: Path
    tensors: Sequence[PlannedTensor]
    layout: Layout


class PlannedModel(NamedTuple):
    source: Source  # with the keys and the notes of this output
    files: Sequence[PlannedFile]  # one, or its shards in order
