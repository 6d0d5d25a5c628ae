"""The encoders of the types with one scale for the whole block, from Q1_0 to Q5_1."""

from functools import partial

from q8codec.formats import simple
from q8codec.formats.encoder import Encoder
from q8codec.formats.encoders.centred import search_scale
from q8codec.formats.encoders.direct import direct_encoder
from q8codec.formats.encoders.kernels import Steps, encoders, plain_encoder
from q8codec.formats.encoders.offset import WEIGHTED_SWEEP, search_line
from q8codec.formats.encoders.rounding import (
    inverse,
    is_finite,
    zero_unless_finite,
)
from q8codec.formats.encoders.tile import Tile
from q8codec.formats.encoders.weights import row_spread, scaled_importances
from q8codec.formats.q8_0.steps import rounded
from q8codec.formats.writer import BlockWriter, pack
from q8codec.jit.strands import Strands
from q8codec.jit.vector import I8, I32, Vec


def _weights(tile: Tile) -> Strands:
    return scaled_importances(tile, tile.values.length, row_spread(tile))(0)


def _choose_centred(tile: Tile, reach: int) -> None:
    tile.store_scale(search_scale(tile.values, _weights(tile), reach, tile.codes))


def _choose_offset(tile: Tile, top: int) -> None:
    scale, minimum = search_line(tile.values, _weights(tile), top, WEIGHTED_SWEEP, tile.codes)
    tile.store_scale(scale)
    tile.store_scale(minimum, "minimum")


def _choose_q1_0(tile: Tile) -> None:
    x = tile.values
    tile.store_scale(x.total(lambda i: abs(x[i])) / x.length)
    tile.codes.fill(lambda i: (x[i] >= 0).zero_extend(I32))


def _choose_q2_0(tile: Tile) -> None:
    tile.store_scale(tile.largest)
    # Where the inverse overflows, every code is 0.
    multiplier = inverse(tile.largest)
    shift, multiplier = is_finite(multiplier).zero_extend(I32), zero_unless_finite(multiplier)
    tile.codes.fill(lambda i: rounded(tile.values[i] * multiplier) + shift)


def _pack_one_bit(block: BlockWriter, codes: Vec) -> None:
    block.store("codes", (codes > 0).view(I8))


def _pack_two_bits(block: BlockWriter, codes: Vec) -> None:
    block.store("codes", pack(codes, bits=2, span=1))


def pack_four_bits(block: BlockWriter, codes: Vec) -> None:
    block.store("codes", pack(codes, bits=4, span=16))


def _pack_five_bits(block: BlockWriter, codes: Vec) -> None:
    pack_four_bits(block, codes)
    block.store("high_bits", (codes > 15).view(I32))


def _both(steps: Steps, cost: int) -> tuple[Encoder, Encoder]:
    """The steps are for use with importances. Without them there is nothing to search."""
    return direct_encoder(steps.format, steps.pack), encoders(steps, (cost, cost), whole_rows=True)[
        1
    ]


_Q4_0 = Steps(simple.q4_0, partial(_choose_centred, reach=8), pack_four_bits)
_Q5_0 = Steps(simple.q5_0, partial(_choose_centred, reach=16), _pack_five_bits)
_Q4_1 = Steps(simple.q4_1, partial(_choose_offset, top=15), pack_four_bits)
_Q5_1 = Steps(simple.q5_1, partial(_choose_offset, top=31), _pack_five_bits)
ENCODERS = {
    "Q1_0": [plain_encoder(Steps(simple.q1_0, _choose_q1_0, _pack_one_bit), cost=2)],
    "Q2_0": [plain_encoder(Steps(simple.q2_0, _choose_q2_0, _pack_two_bits), cost=2)],
    "Q4_0": _both(_Q4_0, cost=16),
    "Q5_0": _both(_Q5_0, cost=16),
    "Q4_1": _both(_Q4_1, cost=56),
    "Q5_1": _both(_Q5_1, cost=56),
}
