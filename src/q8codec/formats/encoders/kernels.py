"""The two kernels that run any type's steps, and the `Encoder` values that name them."""

import math
from collections.abc import Callable
from contextlib import nullcontext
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

# No fp16 scale reaches a value this large, and below it no sum of ggml's own weights overflows.
_BEYOND_ANY_SCALE = 2.0**29


class Steps(NamedTuple):
    """How a type is encoded: `choose` works on a tile, and `pack` on each of its blocks."""

    format: BlockFormat
    choose: Callable[[Tile], None]
    pack: Pack
    # The lanes fill this many registers, so that some have work while others wait for a result.
    registers: int = 4
    magnitude_limit: float = math.inf  # for a type that has no fp16 scale to overflow


def _encode(program: Program, steps: Steps, operands: Operands, packed: Address) -> None:
    lanes = steps.registers * program.target.float_lanes
    limit = _BEYOND_ANY_SCALE if math.isinf(steps.magnitude_limit) else steps.magnitude_limit
    with program.loop(operands.blocks, lanes) as first:
        tile = Tile(program, steps.format, operands, first, lanes, limit)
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
    fused: bool = False,
) -> None:
    """Stops at the first block that it refuses."""
    operands = Operands(values, form, blocks, ImportanceRow(importances, row_blocks, first_block))
    with program.fusing() if fused else nullcontext():
        _encode(program, steps, operands, packed)


def _as_float32(importance: NDArray[Any]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return np.array(importance, np.float32)


def plain_encoder(steps: Steps, cost: int) -> Encoder:
    """A type's encoder without importances."""
    return Encoder(
        lambda form, stream: encode_plain.variant(steps, form),
        cost,
        magnitude_limit=steps.magnitude_limit,
        compile_fused=lambda form, stream: encode_fused.variant(steps, form),
    )


def encoders(
    steps: Steps, costs: tuple[int, int], whole_rows: bool = False
) -> tuple[Encoder, Encoder]:
    """A type's encoder without importances and the one with them, which `whole_rows` is about."""
    return (
        plain_encoder(steps, costs[0]),
        Encoder(
            lambda form, stream: encode_weighted.variant(steps, form),
            costs[1],
            weights=_as_float32,
            whole_rows=whole_rows,
            compile_fused=lambda form, stream: encode_weighted.variant(steps, form, True),
        ),
    )
