"""The encoders of the K-quants.

Each finds a scale for every group, turns those into integer factors of the block's scale, and then
rounds the values again, under the scales that a decoder will see.
"""

from collections.abc import Callable
from typing import NamedTuple

from q8codec.formats import k_quants
from q8codec.formats.encoders.centred import descend_to_scale, search_scale
from q8codec.formats.encoders.factors import round_factors, search_factors
from q8codec.formats.encoders.kernels import Steps, encoders
from q8codec.formats.encoders.offset import WEIGHTED_SWEEP, Sweep, search_line
from q8codec.formats.encoders.rounding import (
    NEGLIGIBLE,
    nearest,
    nearest_between,
    peak,
    zero_where,
)
from q8codec.formats.encoders.tile import Tile
from q8codec.formats.encoders.weights import (
    WeightsOf,
    block_spread,
    importances,
    magnitudes,
    raised_magnitudes,
    scaled_importances,
    squares,
)
from q8codec.formats.writer import BlockWriter, pack
from q8codec.jit.shuffles import concatenated
from q8codec.jit.strands import Strands
from q8codec.jit.vector import F32, I32, Vec

_BLOCK = 256
_SMALL_GROUP, _LARGE_GROUP = 16, 32


def _round_again(tile: Tile, size: int, group: Vec, step: Vec, code: Callable[[Vec], Vec]) -> None:
    """Give each value its `code`. A group whose step is 0 keeps the codes of its search."""
    x, codes = tile.values.part(group, size), tile.codes.part(group, size)
    kept = step.equals(0).to(I32)  # as a mask, since a choice would become a slow masked store
    codes.fill(lambda i: codes[i] & kept | code(x[i]) & -1 - kept)


def _round_centred(tile: Tile, scale: Vec, reach: int, factor: Callable[[Vec], Vec]) -> None:
    with tile.program.loop(_BLOCK // _SMALL_GROUP) as group:
        step = scale * factor(group).to(F32)
        _round_again(
            tile,
            _SMALL_GROUP,
            group,
            step,
            lambda value: nearest_between(value / step, -reach, reach - 1) + reach,
        )


def _centred_scales(tile: Tile, search: Callable[[Vec, Strands, Strands], Vec]) -> Strands:
    """Each group's scale, from `search(group, values, codes)`."""
    scales = tile.values.another(length=_BLOCK // _SMALL_GROUP)
    with scales.loop() as group:
        x, codes = (strands.part(group, _SMALL_GROUP) for strands in (tile.values, tile.codes))
        scales[group] = search(group, x, codes)
        tile.require_finite(scales[group])
    return scales


def _q3_k_scale(tile: Tile, factors: Strands) -> Vec:
    scales = _centred_scales(tile, lambda group, x, codes: descend_to_scale(x, 4, codes))
    top = peak(scales)
    multiplier, is_zero = -32 / top, top.equals(0)
    factors.fill(
        lambda i: zero_where(is_zero, nearest_between(multiplier * scales[i], -32, 31) + 32)
    )
    return zero_where(is_zero, 1 / multiplier)


def _weighted_q3_k_scale(tile: Tile, factors: Strands) -> Vec:
    weights_of = scaled_importances(tile, _SMALL_GROUP, block_spread(tile, 2))
    totals = factors.another(F32)

    def search(group: Vec, x: Strands, codes: Strands) -> Vec:
        weights = weights_of(group)
        totals[group] = weights.total(lambda i: weights[i])
        return search_scale(x, weights, 4, codes)

    return search_scale(_centred_scales(tile, search), totals, 32, factors)


def _choose_q3_k(tile: Tile) -> None:
    tile.factors = factors = tile.values.another(I32, _BLOCK // _SMALL_GROUP)
    scale = (_weighted_q3_k_scale if tile.is_weighted else _q3_k_scale)(tile, factors)
    _round_centred(tile, tile.store_scale(scale), 4, lambda group: factors[group] - 32)


def _choose_q6_k(tile: Tile) -> None:
    weights_of = (importances if tile.is_weighted else squares)(tile, _SMALL_GROUP)
    scales = _centred_scales(
        tile, lambda group, x, codes: search_scale(x, weights_of(group), 32, codes)
    )
    top = peak(scales)
    multiplier, negligible = -128 / top, abs(top) < NEGLIGIBLE
    tile.factors = factors = scales.another(I32)
    factors.fill(lambda i: zero_where(negligible, nearest(multiplier * scales[i]).minimum(127)))
    with tile.program.when(negligible.any()):
        tile.codes.fill(lambda i: zero_where(negligible, tile.codes[i]))
    scale = tile.store_scale(zero_where(negligible, 1 / multiplier))
    _round_centred(tile, scale, 32, lambda group: factors[group])


class _WithMinimums(NamedTuple):
    """What sets Q2_K, Q4_K and Q5_K apart."""

    size: int  # of a group
    top: int  # the greatest code
    top_factor: int
    spread: int  # with importances, the multiple of a block's mean square that is in the weights
    plain_weights: Callable[[Tile, int], WeightsOf]  # these two are for use without importances
    plain_sweep: Sweep
    # Without importances and with them: how factors that are too large end up in their fields.
    cuts: tuple[Callable[[Strands], None], Callable[[Strands], None]]

    def choose(self, tile: Tile) -> None:
        size, groups = self.size, _BLOCK // self.size
        if tile.is_weighted:
            weights_of = scaled_importances(tile, size, block_spread(tile, self.spread))
            sweep = WEIGHTED_SWEEP
        else:
            weights_of, sweep = self.plain_weights(tile, size), self.plain_sweep

        # These two have an item for every group's scale, and then one for every group's minimum.
        found, factors = (tile.values.another(kind, 2 * groups) for kind in (F32, I32))
        totals = found.another(length=groups)
        with tile.program.loop(groups) as group:
            x, weights = tile.values.part(group, size), weights_of(group)
            line = search_line(x, weights, self.top, sweep, tile.codes.part(group, size))
            found[group], found[group + groups] = line.scale, -line.minimum
            if tile.is_weighted:
                totals[group] = weights.total(lambda i: weights[i])

        scales = found.another(length=2)
        with scales.loop() as half:
            items, chosen = found.part(half, groups), factors.part(half, groups)
            if tile.is_weighted:
                scales[half] = search_factors(items, totals, self.top_factor, chosen)
            else:
                scales[half] = round_factors(items, self.top_factor, chosen)
        self.cuts[tile.is_weighted](factors)
        tile.factors = factors

        scale = tile.store_scale(scales[0])
        minimum_scale = tile.store_scale(scales[1], "minimum_scale")
        with tile.program.loop(groups) as group:
            step = scale * factors[group].to(F32)
            depth = minimum_scale * factors[group + groups].to(F32)

            def code(value: Vec) -> Vec:
                return nearest_between((value + depth) / step, 0, self.top)

            _round_again(tile, size, group, step, code)


def _saturate(factors: Strands) -> None:
    factors.fill(lambda i: factors[i].minimum(63))


def _spill_into_minimums(factors: Strands) -> None:
    """A group's two factors share a byte, so the high bits of the first run into the second."""
    for_scale, for_minimum = factors.part(0, 16), factors.part(1, 16)
    for_minimum.fill(lambda i: (for_minimum[i] | for_scale[i] >> 4) & 15)
    for_scale.fill(lambda i: for_scale[i] & 15)


def _spill_into_last_groups(factors: Strands) -> None:
    """The high bits of the first four groups' factors run into those of the last four."""
    with factors.program.loop(2) as half, factors.program.loop(4) as i:
        eight = factors.part(half, 8)
        eight[i + 4] = eight[i + 4] & 63 | eight[i] >> 6 << 4
        eight[i] &= 63


_Q2_K = _WithMinimums(
    size=_SMALL_GROUP,
    top=3,
    top_factor=15,
    spread=1,
    plain_weights=magnitudes,
    plain_sweep=Sweep(-0.5, 0.1, 16, penalty=abs),
    cuts=(_spill_into_minimums, _spill_into_minimums),
)
_Q4_K = _WithMinimums(
    size=_LARGE_GROUP,
    top=15,
    top_factor=63,
    spread=2,
    plain_weights=raised_magnitudes,
    plain_sweep=Sweep(-1.0, 0.1, 21),
    cuts=(_saturate, _spill_into_last_groups),
)
_Q5_K = _Q4_K._replace(top=31, plain_sweep=Sweep(-0.5, 0.1, 16), cuts=(_saturate, _saturate))


def _pack_q2_k(block: BlockWriter, codes: Vec, factors: Vec) -> None:
    block.store("group_scales", pack(factors, bits=4, span=16))
    block.store("codes", pack(codes, bits=2, span=32))


def _pack_q3_k(block: BlockWriter, codes: Vec, factors: Vec) -> None:
    low, high = pack(factors, bits=4, span=8), pack(factors, bits=2, span=4, lowest=4)
    block.store("group_scales", concatenated(low, high))
    block.store("codes", pack(codes, bits=2, span=32))
    block.store("high_bits", pack(codes, bits=1, span=32, lowest=2))


def _pack_q4_k(block: BlockWriter, codes: Vec, factors: Vec) -> None:
    scales, last_scales, minimums, last_minimums = factors.parts(4)
    fields = (
        scales | last_scales >> 4 << 6,
        minimums | last_minimums >> 4 << 6,
        last_scales & 15 | last_minimums << 4,
    )
    block.store("group_scales", concatenated(*fields))
    block.store("codes", pack(codes, bits=4, span=32))


def _pack_q5_k(block: BlockWriter, codes: Vec, factors: Vec) -> None:
    _pack_q4_k(block, codes, factors)
    block.store("high_bits", pack(codes, bits=1, span=32, lowest=4))


def _pack_q6_k(block: BlockWriter, codes: Vec, factors: Vec) -> None:
    block.store("group_scales", factors)
    block.store("codes", pack(codes, bits=4, span=64))
    block.store("high_bits", pack(codes, bits=2, span=32, lowest=4))


ENCODERS = {
    "Q2_K": encoders(Steps(k_quants.q2_k, _Q2_K.choose, _pack_q2_k), costs=(28, 64)),
    "Q3_K": encoders(Steps(k_quants.q3_k, _choose_q3_k, _pack_q3_k), costs=(16, 20)),
    "Q4_K": encoders(Steps(k_quants.q4_k, _Q4_K.choose, _pack_q4_k), costs=(32, 56)),
    "Q5_K": encoders(Steps(k_quants.q5_k, _Q5_K.choose, _pack_q5_k), costs=(24, 56)),
    "Q6_K": encoders(Steps(k_quants.q6_k, _choose_q6_k, _pack_q6_k), costs=(16, 16)),
}
