"""The encoders' kernels: they load blocks into lanes, and write what a type's steps choose."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from q8codec.formats.encoder import Encoder
from q8codec.formats.encoders.rounding import is_finite
from q8codec.formats.floats import (
    FLOAT32,
    FP16_INFINITY,
    FP16_MAGNITUDE,
    Float,
    float_bits,
    from_fp16,
    load_floats,
    magnitude_bits,
    to_fp16,
)
from q8codec.formats.format import BlockFormat
from q8codec.formats.writer import BlockWriter
from q8codec.jit.kernel import kernel
from q8codec.jit.program import Address, Program, Table
from q8codec.jit.series import ITEM_BYTES, Series
from q8codec.jit.vector import F32, I8, I32, I64, Int64, Vec, joined, lane_numbers

# No type can hold a value this large, and below it no sum of ggml's own weights overflows.
MAGNITUDE_LIMIT = 2.0**29
_PREFETCH_BYTES = 8192
_REGISTERS = 2  # for each item, so that one register has work while the other waits for a sum


class Importances(NamedTuple):
    """A row of float32 importances, and where in a row the kernel's first block is."""

    start: Address
    row_blocks: Vec
    first_block: Vec


class Source(NamedTuple):
    """What a kernel encodes."""

    start: Address
    form: Float
    blocks: Vec
    importances: Importances | None


class Tile:
    """Consecutive blocks, one to a lane. A type's steps read `values`, and fill `codes`.

    Lanes past the last block repeat it, so nothing outside the arrays is touched.
    """

    def __init__(
        self, program: Program, format: BlockFormat, source: Source, first: Vec, lanes: int
    ) -> None:
        self.program, self.is_weighted = program, source.importances is not None
        self._format, self._source, self._first = format, source, first
        self._count = (source.blocks - first).minimum(lanes)
        self._scales: dict[str, Table] = {}
        self.values = Series.empty(program, format.block_values, lanes)
        self.codes = self.values.another(I32)
        self.factors: Series | None = None

        block_bytes = format.block_values * source.form.size
        self._blocks = lane_numbers(program.builder, lanes).to(I64).minimum(self._count - 1)
        ahead = max(_PREFETCH_BYTES, lanes * block_bytes)
        start = source.start + first * block_bytes
        self._gather(self.values, start, self._blocks * block_bytes, source.form, ahead)
        largest = program.variable(program.constant(I32, 0, lanes))
        with self.values.loop() as i:
            largest.value = largest.value.maximum(magnitude_bits(self.values[i]))
        self._fault = program.variable((largest.value >= float_bits(MAGNITUDE_LIMIT)).to(I32))

    def _gather(
        self, target: Series, start: Address, offsets: Vec, form: Float, ahead: int = 0
    ) -> None:
        table = self.program.table(offsets)

        def load(lane: Vec, first: Vec, count: int) -> Vec:
            address = start + first * form.size + table.at(lane)
            if ahead:
                (address + ahead).prefetch(count * form.size)
            return load_floats(self.program, address, form, count)

        target.gather(load)

    def _for_each_lane(self, initial: Vec, item: Callable[[Vec], Vec]) -> Vec:
        """A vector of `item(block)`, given the number of the lane's block within the call."""
        items = self.program.table(initial)
        with self.program.loop(initial.lanes) as lane:
            items.put(lane, item(self._first + lane.minimum(self._count - 1)))
        return items.at(0, initial.lanes)

    def importances(self, size: int) -> Callable[[Vec | int], Series]:
        """Gives the importances of a group of `size` values, by the group's number."""
        assert self._source.importances
        start, row_blocks, first_block = self._source.importances
        places = self._for_each_lane(self._blocks, lambda block: (first_block + block) % row_blocks)
        offsets = places * (self.values.length * FLOAT32.size)

        def of_group(group: Vec | int) -> Series:
            found = self.values.another(length=size)
            self._gather(found, start + group * (size * FLOAT32.size), offsets, FLOAT32)
            return found

        return of_group

    def weights(self, size: int, spread: Vec) -> Callable[[Vec | int], Series]:
        """The same for importance * sqrt(spread + value * value), which most types weigh by."""
        importances = self.importances(size)

        def of_group(group: Vec | int) -> Series:
            x, found = self.values.part(group, size), importances(group)
            return found.fill(lambda i: found[i] * (spread + x[i] * x[i]).sqrt())

        return of_group

    def row_mean_square(self) -> Vec:
        """Of the whole row that each block is in. The kernel must have been given whole rows."""
        assert self._source.importances
        program, source, lanes = self.program, self._source, self.values.lanes
        row_blocks = self._source.importances.row_blocks
        block_bytes = self.values.length * source.form.size
        means = Table(program.scratch(lanes * ITEM_BYTES), F32)
        # These sums too run in order, so they are made for as many rows as there are lanes.
        with program.when((self._first % (row_blocks * lanes)).equals(0), rarely=False):
            last_row = (source.blocks - self._first) / row_blocks - 1
            rows = lane_numbers(program.builder, lanes).to(I64).minimum(last_row)
            offsets = rows * (row_blocks * block_bytes)
            x, total = self.values.another(), self.values.variable()
            with program.loop(row_blocks) as block:
                start = source.start + (self._first + block) * block_bytes
                self._gather(x, start, offsets, source.form)
                with x.loop() as i:
                    total.value += x[i] * x[i]
            means.home.store(total.value / (row_blocks * x.length).to(F32))
        return self._for_each_lane(
            program.constant(F32, 0, lanes), lambda block: means.at(block / row_blocks % lanes)
        )

    def require_finite(self, x: Vec) -> None:
        self._fault.value = is_finite(x).where(self._fault.value, -1)

    def store_scale(self, scale: Vec, name: str = "scale") -> Vec:
        """Round a scale to its fp16 field, and give the value that is stored."""
        bits = to_fp16(self.program, scale)
        self._fault.value |= (bits & FP16_MAGNITUDE >= FP16_INFINITY).to(I32)
        self._scales[name] = self.program.table(bits)
        return from_fp16(self.program, bits)

    def write(self, packed: Address, pack: "Pack") -> None:
        """Write the blocks, or refuse the first that cannot be stored."""
        program, format, codes, factors = self.program, self._format, self.codes, self.factors
        faulty = self._fault.value.differs(0)
        with program.when(faulty.any()):
            lane = faulty.where(lane_numbers(program.builder, codes.lanes), codes.lanes)
            program.refuse((self._first + lane.reduce("smin").to(I64)) * format.block_values)

        def word(i: Vec) -> Vec:
            a, b, c, d = (codes[i * 4 + k] for k in range(4))
            return a | b << 8 | c << 16 | d << 24

        code_bytes = program.scratch(codes.lanes * codes.length)
        codes.another(I32, codes.length // 4).fill(word).scatter(code_bytes)
        with program.loop(self._count) as lane:
            block = BlockWriter(packed + (self._first + lane) * format.block_bytes, format.dtype)
            for name, bits in self._scales.items():
                block.store(name, bits.at(lane))
            fields = [(code_bytes + lane * codes.length).load(I8, codes.length)]
            if factors:
                lowest_bytes = (factors.address(i, lane).load(I8) for i in range(factors.length))
                fields.append(joined(list(lowest_bytes)))
            pack(block, *fields)


Pack = Callable[..., None]  # given a BlockWriter, the block's codes, and its factors if it has any


class Steps(NamedTuple):
    """How a type is encoded: `choose` works on a tile, and `pack` on each of its blocks."""

    format: BlockFormat
    choose: Callable[[Tile], None]
    pack: Pack


def _encode(program: Program, steps: Steps, source: Source, packed: Address) -> None:
    lanes = _REGISTERS * program.target.float_lanes
    with program.loop(source.blocks, lanes) as first:
        tile = Tile(program, steps.format, source, first, lanes)
        steps.choose(tile)
        tile.write(packed, steps.pack)


@kernel
def encode_plain(
    program: Program, values: Address, packed: Address, blocks: Int64, *, steps: Steps, form: Float
) -> None:
    """Stops at the first block that it refuses."""
    _encode(program, steps, Source(values, form, blocks, None), packed)


@kernel
def encode_weighted(
    program: Program,
    values: Address,
    packed: Address,
    blocks: Int64,
    importances: Address,
    row_blocks: Int64,
    first_block: Int64,
    *,
    steps: Steps,
    form: Float,
) -> None:
    """Stops at the first block that it refuses."""
    source = Source(values, form, blocks, Importances(importances, row_blocks, first_block))
    _encode(program, steps, source, packed)


def _as_float32(importance: NDArray[Any]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return np.array(importance, np.float32)


def encoders(
    format: BlockFormat,
    choose: Callable[[Tile], None],
    pack: Pack,
    costs: tuple[int, int],
    whole_rows: bool = False,
) -> tuple[Encoder, Encoder]:
    """A type's encoder without importances and the one with them, which `whole_rows` is about."""
    steps = Steps(format, choose, pack)
    return (
        Encoder(lambda form, stream: encode_plain.variant(steps, form), costs[0]),
        Encoder(
            lambda form, stream: encode_weighted.variant(steps, form),
            costs[1],
            weights=_as_float32,
            whole_rows=whole_rows,
        ),
    )
