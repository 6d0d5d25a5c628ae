"""The encoders of IQ1_S and IQ1_M."""

from typing import NamedTuple

from q8codec.formats import iq1
from q8codec.formats.encoders.factors import odd_factors
from q8codec.formats.encoders.kernels import Steps, encoders
from q8codec.formats.encoders.nearest_rows import Wanted, index_of
from q8codec.formats.encoders.rounding import zero_where
from q8codec.formats.encoders.shifted_rows import (
    BOOK,
    TrySplits,
    add_row,
    search_shifted_rows,
    splits_with_one_shift,
    splits_with_two_shifts,
)
from q8codec.formats.encoders.tile import Tile
from q8codec.formats.encoders.weights import (
    block_spread,
    require_summable,
    scaled_importances,
    squares,
)
from q8codec.formats.writer import BlockWriter, join_words, pack
from q8codec.jit.strands import Strands
from q8codec.jit.vector import F32, I8, I16, I32, Vec

_DOWNWARD_SHIFT = 11  # a row's word has its index, and in this bit whether it is shifted down


class _Chosen(NamedTuple):
    scale: Vec
    is_zero: Vec
    factors: Strands
    weights: Strands
    rows: Strands
    downward: Strands


def _choose(tile: Tile, size: int, try_splits: TrySplits, negligible: float) -> _Chosen:
    values = tile.values
    if tile.is_weighted:
        weights_of = scaled_importances(tile, size, block_spread(tile, 2))
    else:
        weights_of = squares(tile, size)
    weights, scales = values.another(), values.another(length=values.length // size)
    rows, downward = (values.another(I32, values.length // BOOK.width) for _ in range(2))
    with scales.loop() as group:
        own = weights_of(group)
        require_summable(tile, own)
        wanted = Wanted(values.part(group, size), weights.part(group, size).fill(lambda i: own[i]))
        results = (strands.part(group, size // BOOK.width) for strands in (rows, downward))
        scales[group] = search_shifted_rows(wanted, try_splits, negligible, *results)
        tile.require_finite(scales[group])
    factors = tile.factors = scales.another(I32)
    scale, is_zero = odd_factors(scales, 7, factors)
    tile.words = rows.another(I32).fill(
        lambda k: index_of(rows[k]) | zero_where(is_zero, downward[k]) << _DOWNWARD_SHIFT
    )
    return _Chosen(scale, is_zero, factors, weights, rows, downward)


def _choose_iq1_s(tile: Tile) -> None:
    tile.store_scale(_choose(tile, 32, splits_with_one_shift, negligible=1e-12).scale * 1.125)


def _choose_iq1_m(tile: Tile) -> None:
    scale, is_zero, factors, weights, rows, downward = _choose(
        tile, 16, splits_with_two_shifts, negligible=1e-7
    )
    sums = [rows.variable(), rows.variable()]
    with rows.loop() as k:
        wanted = Wanted(tile.values, weights).part(k, BOOK.width)
        add_row(sums, wanted, rows[k], downward[k], (factors[k >> 1] * 2 + 1).to(F32))
    cross, square = (total.value for total in sums)
    scale = zero_where(is_zero, (square > 0).where(cross / square, scale))
    # The block has no field for its scale, so each group's factor takes one bit of it along.
    bits = tile.round_scale(scale * 1.1125).zero_extend(I32)
    factors.fill(lambda group: factors[group] | (bits >> group.to(I32) & 1) << 3)


def _pack_iq1_s(block: BlockWriter, words: Vec, factors: Vec) -> None:
    block.store("indices", words.to(I8))
    high = (words >> 8).to(I16)
    downward = high.shuffle(range(0, words.lanes, 4)) >> 3
    groups = join_words(high, bits=3, count=4) | factors.zero_extend(I16) << 12 | downward << 15
    block.store("groups", groups)


def _pack_iq1_m(block: BlockWriter, words: Vec, factors: Vec) -> None:
    block.store("indices", words.to(I8))
    block.store("high_bits", pack((words >> 8).to(I8), bits=4, span=1))
    wide = factors.zero_extend(I16)
    nibbles = join_words(wide >> 3, bits=1, count=4)
    block.store("scales", join_words(wide, bits=3, count=4) | nibbles << 12)


_S = Steps(iq1.iq1_s, _choose_iq1_s, _pack_iq1_s, registers=2)
_M = Steps(iq1.iq1_m, _choose_iq1_m, _pack_iq1_m, registers=2)
ENCODERS = {
    "IQ1_S": encoders(_S, costs=(75, 75))[1:],  # ggml makes it only with importances
    "IQ1_M": encoders(_M, costs=(120, 120)),
}
