"""The two kernels that run any type's steps, and the `Encoder` values that name them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from q8codec.formats.encoder import Encoder
from q8codec.formats.encoders.tile import ImportanceRow, Operands, Pack, Tile
from q8codec.formats.floats import Float
from q8codec.formats.format import BlockFormat
from q8codec.jit.kernel import kernel
from q8codec.jit.program import Address, Program
from q8codec.jit.vector import Int64


class Steps(NamedTuple):
    """How a type is encoded: `choose` works on a tile, and `pack` on each of its blocks."""

    format: BlockFormat
    choose: Callable[[Tile], None]
    pack: Pack
    # The lanes fill this many registers, so that some have work while others wait for a result.
    registers: int = 4


def _encode(program: Program, steps: Steps, operands: Operands, packed: Address) -> None:
    lanes = steps.registers * program.target.float_lanes
    with program.loop(operands.blocks, lanes) as first:
        tile = Tile(program, steps.format, operands, first, lanes)
        steps.choose(tile)
        tile.write(packed, steps.pack)


@kernel
def encode_plain(
    program: Program, values: Address, packed: Address, blocks: Int64, *, steps: Steps, form: Float
) -> None:
    """Stops at the first block that it refuses."""
    _encode(program, steps, Operands(values, form, blocks, None), packed)


@kernel
def encode_fused(
    program: Program, values: Address, packed: Address, blocks: Int64, *, steps: Steps, form: Float
) -> None:
    with program.fusing():
        _encode(program, steps, Operands(values, form, blocks, None), packed)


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
    operands = Operands(values, form, blocks, ImportanceRow(importances, row_blocks, first_block))
    _encode(program, steps, operands, packed)


def _as_float32(importance: NDArray[Any]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return np.array(importance, np.float32)


def encoders(
    steps: Steps, costs: tuple[int, int], whole_rows: bool = False
) -> tuple[Encoder, Encoder]:
    """A type's encoder without importances and the one with them, which `whole_rows` is about."""
    return (
        Encoder(
            lambda form, stream: encode_plain.variant(steps, form),
            costs[0],
            compile_fused=lambda form, stream: encode_fused.variant(steps, form),
        ),
        Encoder(
            lambda form, stream: encode_weighted.variant(steps, form),
            costs[1],
            weights=_as_float32,
            whole_rows=whole_rows,
        ),
    )
