"""What an error in each value costs. ggml has several rules, with importances and without."""

from collections.abc import Callable
from typing import TypeAlias

from q8codec.formats.encoders.tile import Tile
from q8codec.formats.floats import FLOAT32
from q8codec.jit.program import Table
from q8codec.jit.strands import ITEM_BYTES, Strands
from q8codec.jit.vector import F32, I64, Vec, lane_numbers

# Given the number of a group within its block, the weights of its values.
WeightsOf: TypeAlias = Callable[[Vec | int], Strands]


def _sum_of_squares(x: Strands) -> Vec:
    return x.total(lambda i: x[i] * x[i])


def squares(tile: Tile, size: int) -> WeightsOf:
    return lambda group: tile.values.part(group, size).map(lambda value: value * value)


def magnitudes(tile: Tile, size: int) -> WeightsOf:
    return lambda group: tile.values.part(group, size).map(abs)


def raised_magnitudes(tile: Tile, size: int) -> WeightsOf:
    """Each magnitude plus its group's root mean square."""

    def of_group(group: Vec | int) -> Strands:
        x = tile.values.part(group, size)
        root_mean_square = (_sum_of_squares(x) / size).sqrt()
        return x.map(lambda value: root_mean_square + abs(value))

    return of_group


def importances(tile: Tile, size: int) -> WeightsOf:
    assert tile.operands.importances
    start, row_blocks, first_block = tile.operands.importances
    places = tile.for_each_lane(I64, lambda block: (first_block + block) % row_blocks)
    offsets = places * (tile.values.length * FLOAT32.size)

    def of_group(group: Vec | int) -> Strands:
        found = tile.values.another(length=size)
        tile.gather(found, start + group * (size * FLOAT32.size), offsets, FLOAT32)
        return found

    return of_group


def scaled_importances(tile: Tile, size: int, spread: Vec) -> WeightsOf:
    """importance * sqrt(spread + value * value)"""
    importances_of = importances(tile, size)

    def of_group(group: Vec | int) -> Strands:
        x, found = tile.values.part(group, size), importances_of(group)
        return found.fill(lambda i: found[i] * (spread + x[i] * x[i]).sqrt())

    return of_group


def block_spread(tile: Tile, multiple: int) -> Vec:
    """A multiple of the block's mean square."""
    return _sum_of_squares(tile.values) * (multiple / tile.values.length)


def row_spread(tile: Tile) -> Vec:
    """The mean square of the row that each block is in. The kernel must be given whole rows."""
    program, operands, lanes = tile.program, tile.operands, tile.values.lanes
    assert operands.importances
    row_blocks, block_bytes = (
        operands.importances.row_blocks,
        tile.values.length * operands.form.size,
    )
    # These sums too run in order, so each lane takes a row. They last until those rows are done.
    means = Table(program.scratch(lanes * ITEM_BYTES), F32)
    with program.when((tile.first % (row_blocks * lanes)).equals(0), rarely=False):
        rows = ((operands.blocks - tile.first) / row_blocks).minimum(lanes)
        x = Strands.empty(program, tile.values.length, program.target.float_lanes)
        with program.loop(rows, x.lanes) as first_row:
            numbers = (lane_numbers(program.builder, x.lanes).to(I64) + first_row).minimum(rows - 1)
            offsets, total = numbers * (row_blocks * block_bytes), x.variable()
            with program.loop(row_blocks) as block:
                start = operands.start + (tile.first + block) * block_bytes
                tile.gather(x, start, offsets, operands.form)
                with x.loop() as i:
                    total.value += x[i] * x[i]
            means.put(first_row, total.value / (row_blocks * x.length).to(F32))
    return tile.for_each_lane(F32, lambda block: means.at(block / row_blocks % lanes))


def require_summable(tile: Tile, weights: Strands) -> None:
    """Refuse a group whose weights could overflow, once multiplied by values and levels."""
    tile.require_finite(weights.total(lambda i: weights[i]) * 2.0**38)
