"""Blocks side by side: loading them into lanes, and writing what a type's steps choose."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from q8codec.formats.encoders.rounding import is_finite, largest_magnitude
from q8codec.formats.floats import (
    FP16_INFINITY,
    FP16_MAGNITUDE,
    Float,
    float_bits,
    from_fp16,
    load_floats,
    to_fp16,
)
from q8codec.formats.format import BlockFormat
from q8codec.formats.writer import BlockWriter
from q8codec.jit.program import Address, Program, Table
from q8codec.jit.strands import ITEM_BYTES, Strands
from q8codec.jit.vector import I8, I32, I64, Kind, Vec, joined, lane_numbers

_PREFETCH_BYTES = 8192

# A type's packing. It is given a BlockWriter, the block's codes, and its factors if it has any.
Pack: TypeAlias = Callable[..., None]


class ImportanceRow(NamedTuple):
    """A row of float32 importances, and where in a row the kernel's first block is."""

    start: Address
    row_blocks: Vec
    first_block: Vec


class Operands(NamedTuple):
    """What a kernel encodes."""

    start: Address
    form: Float
    blocks: Vec
    importances: ImportanceRow | None


class Tile:
    """Consecutive blocks, one to a lane. A type's steps read `values`, and give the rest.

    They fill `codes`, set `factors` if there are any, and call `store_scale` for each fp16 field.
    A type with a codebook sets `words`, an int32 for each row of that, in place of `codes`.
    Lanes past the last block repeat it, so nothing outside the arrays is touched.
    `largest` is each block's greatest magnitude. A block is refused if that reaches `limit`.
    """

    def __init__(
        self,
        program: Program,
        format: BlockFormat,
        operands: Operands,
        first: Vec,
        lanes: int,
        limit: float,
    ) -> None:
        self.program, self.is_weighted = program, operands.importances is not None
        self._format, self.operands, self.first = format, operands, first
        self._count = (operands.blocks - first).minimum(lanes)
        self._scales: dict[str, Table] = {}
        self.values = Strands.empty(program, format.block_values, lanes)
        self.codes = self.values.another(I32)
        self.words: Strands | None = None
        self.factors: Strands | None = None

        block_bytes = format.block_values * operands.form.size
        blocks = lane_numbers(program.builder, lanes).to(I64).minimum(self._count - 1)
        ahead = max(_PREFETCH_BYTES, lanes * block_bytes)
        start = operands.start + first * block_bytes
        self.gather(self.values, start, blocks * block_bytes, operands.form, ahead)
        self.largest = largest_magnitude(self.values)
        self._fault = program.variable((self.largest.view(I32) >= float_bits(limit)).to(I32))

    def gather(
        self, target: Strands, start: Address, offsets: Vec, form: Float, ahead: int = 0
    ) -> None:
        """Fill each lane from its offset. With `ahead`, prefetch what lies that much further on."""
        table = self.program.table(offsets)

        def load(lane: Vec, first: Vec, count: int) -> Vec:
            address = start + first * form.size + table.at(lane)
            if ahead:
                (address + ahead).prefetch(count * form.size)
            return load_floats(self.program, address, form, count)

        target.gather(load)

    def for_each_lane(self, kind: Kind, item: Callable[[Vec], Vec]) -> Vec:
        """A vector of `item(block)`, given the number of the lane's block within the call."""
        lanes = self.values.lanes
        items = self.program.table(self.program.constant(kind, 0, lanes))
        with self.program.loop(lanes) as lane:
            items.put(lane, item(self.first + lane.minimum(self._count - 1)))
        return items.at(0, lanes)

    def require_finite(self, x: Vec) -> None:
        """Refuse the blocks of the lanes where x is not."""
        self._fault.value = is_finite(x).where(self._fault.value, -1)

    def round_scale(self, scale: Vec) -> Vec:
        """The bits of a scale in fp16. A block whose scale overflows is refused."""
        bits = to_fp16(self.program, scale)
        self._fault.value |= (bits & FP16_MAGNITUDE >= FP16_INFINITY).to(I32)
        return bits

    def store_scale(self, scale: Vec, name: str = "scale") -> Vec:
        """Round a scale to its fp16 field, and give the value that is stored."""
        bits = self.round_scale(scale)
        self._scales[name] = self.program.table(bits)
        return from_fp16(self.program, bits)

    def write(self, packed: Address, pack: Pack) -> None:
        """Write the blocks, or refuse the first that cannot be stored."""
        program, format, codes, factors = self.program, self._format, self.codes, self.factors
        faulty = self._fault.value.differs(0)
        with program.when(faulty.any()):
            lane = faulty.where(lane_numbers(program.builder, codes.lanes), codes.lanes)
            program.refuse((self.first + lane.reduce("smin").to(I64)) * format.block_values)

        def word(i: Vec) -> Vec:
            a, b, c, d = (codes[i * 4 + k] for k in range(4))
            return a | b << 8 | c << 16 | d << 24

        words = self.words or codes.another(I32, codes.length // 4).fill(word)
        by_block = program.scratch(words.lanes * words.length * ITEM_BYTES)
        words.scatter(by_block)
        with program.loop(self._count) as lane:
            block = BlockWriter(packed + (self.first + lane) * format.block_bytes, format.dtype)
            for name, bits in self._scales.items():
                block.store(name, bits.at(lane))
            own = by_block + lane * (words.length * ITEM_BYTES)
            fields = [own.load(I32, words.length) if self.words else own.load(I8, codes.length)]
            if factors:
                lowest_bytes = (factors.address(i, lane).load(I8) for i in range(factors.length))
                fields.append(joined(list(lowest_bytes)))
            pack(block, *fields)
