"""The encoders of the K-quants.

Each finds a scale for every group, turns those into integer factors of the block's scale, and then
rounds the values again, under the scales that a decoder will see.
"""

from collections.abc import Callable

from q8codec.formats import k_quants
from q8codec.formats.encoders.centred import descend_to_scale, search_scale
from q8codec.formats.encoders.factors import round_factors, search_factors
from q8codec.formats.encoders.offset import WEIGHTED_SWEEP, Sweep, search_line
from q8codec.formats.encoders.rounding import (
    NEGLIGIBLE,
    nearest,
    nearest_between,
    peak,
    sum_of_squares,
    zero_where,
)
from q8codec.formats.encoders.tile import Tile, encoders
from q8codec.formats.writer import BlockWriter, pack
from q8codec.jit.series import Series
from q8codec.jit.shuffles import concatenated
from q8codec.jit.vector import F32, I32, Vec

_BLOCK = 256
_SMALL_GROUP, _LARGE_GROUP = 16, 32


def _round_again(tile: Tile, size: int, group: Vec, step: Vec, code: Callable[[Vec], Vec]) -> None:
    """Give each value its `code`. A group whose step is 0 keeps the codes of its search."""
    x, codes = tile.values.part(group, size), tile.codes.part(group, size)
    codes.fill(lambda i: step.equals(0).where(codes[i], code(x[i])))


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


def _choose_q3_k(tile: Tile) -> None:
    size = _SMALL_GROUP
    scales, totals = (tile.values.another(length=_BLOCK // size) for _ in range(2))
    tile.factors = factors = scales.another(I32)
    if tile.is_weighted:
        weights_of = tile.weights(size, sum_of_squares(tile.values) * (2 / _BLOCK))
    with scales.loop() as group:
        x, codes = tile.values.part(group, size), tile.codes.part(group, size)
        if tile.is_weighted:
            weights = weights_of(group)
            totals[group] = x.total(lambda i: weights[i])
            scales[group] = search_scale(x, weights, 4, codes)
        else:
            scales[group] = descend_to_scale(x, 4, codes)
        tile.require_finite(scales[group])
    if tile.is_weighted:
        scale = search_scale(scales, totals, 32, factors)
    else:
        top = peak(scales)
        multiplier, is_zero = -32 / top, top.equals(0)
        factors.fill(
            lambda i: zero_where(is_zero, nearest_between(multiplier * scales[i], -32, 31) + 32)
        )
        scale = zero_where(is_zero, 1 / multiplier)
    _round_centred(tile, tile.store_scale(scale), 4, lambda group: factors[group] - 32)


def _choose_q6_k(tile: Tile) -> None:
    size = _SMALL_GROUP
    scales = tile.values.another(length=_BLOCK // size)
    if tile.is_weighted:
        weights_of = tile.importances(size)
    with scales.loop() as group:
        x = tile.values.part(group, size)
        weights = weights_of(group) if tile.is_weighted else x.map(lambda value: value * value)
        scales[group] = search_scale(x, weights, 32, tile.codes.part(group, size))
        tile.require_finite(scales[group])
    top = peak(scales)
    multiplier, negligible = -128 / top, abs(top) < NEGLIGIBLE
    tile.factors = factors = scales.another(I32)
    factors.fill(lambda i: zero_where(negligible, nearest(multiplier * scales[i]).minimum(127)))
    with tile.program.when(negligible.any()):
        tile.codes.fill(lambda i: zero_where(negligible, tile.codes[i]))
    scale = tile.store_scale(zero_where(negligible, 1 / multiplier))
    _round_centred(tile, scale, 32, lambda group: factors[group])


def _choose_offset(
    tile: Tile,
    size: int,
    top: int,
    top_factor: int,
    sweep: Sweep,
    own_weights: Callable[[Series], Series],
    spread: float,
    cut_factors: Callable[[Series], None],
) -> None:
    """Q2_K, Q4_K and Q5_K. `sweep` and `own_weights` are for use without importances.

    `cut_factors` makes of the factors' bytes what the block's fields will hold.
    """
    program, groups = tile.program, _BLOCK // size
    # Each of these has an item for every group's scale, and then one for every group's minimum.
    found = tile.values.another(length=2 * groups)
    tile.factors = factors = found.another(I32)
    totals = found.another(length=groups)
    if tile.is_weighted:
        weights_of = tile.weights(size, sum_of_squares(tile.values) * (spread / _BLOCK))
    with program.loop(groups) as group:
        x = tile.values.part(group, size)
        if tile.is_weighted:
            weights, sweep = weights_of(group), WEIGHTED_SWEEP
            totals[group] = x.total(lambda i: weights[i])
        else:
            weights = own_weights(x)
        line = search_line(x, weights, top, sweep, tile.codes.part(group, size))
        found[group], found[group + groups] = line.scale, -line.minimum

    scales = found.another(length=2)
    with scales.loop() as half:
        items, chosen = found.part(half, groups), factors.part(half, groups)
        if tile.is_weighted:
            scales[half] = search_factors(items, totals, top_factor, chosen)
        else:
            scales[half] = round_factors(items, top_factor, chosen)
    cut_factors(factors)
    scale, minimum_scale = tile.store_scale(scales[0]), tile.store_scale(scales[1], "minimum_scale")
    with program.loop(groups) as group:
        step = scale * factors[group].to(F32)
        depth = minimum_scale * factors[group + groups].to(F32)
        _round_again(
            tile, size, group, step, lambda value: nearest_between((value + depth) / step, 0, top)
        )


def _choose_q2_k(tile: Tile) -> None:
    def cut_factors(factors: Series) -> None:
        """The two factors share a byte, and a scale's that is too large runs into the other."""
        for_scale, for_minimum = factors.part(0, 16), factors.part(1, 16)
        for_minimum.fill(lambda i: (for_minimum[i] | for_scale[i] >> 4) & 15)
        for_scale.fill(lambda i: for_scale[i] & 15)

    sweep = Sweep(-0.5, 0.1, 16, penalty=abs)
    _choose_offset(tile, _SMALL_GROUP, 3, 15, sweep, lambda x: x.map(abs), 1, cut_factors)


def _magnitudes_and_their_mean(x: Series) -> Series:
    root_mean_square = (sum_of_squares(x) / x.length).sqrt()
    return x.map(lambda value: root_mean_square + abs(value))


def _saturate(factors: Series) -> None:
    factors.fill(lambda i: factors[i].minimum(63))


def _overflow(factors: Series) -> None:
    """The high bits of the first four groups' factors run into those of the last four."""
    with factors.program.loop(2) as half, factors.program.loop(4) as i:
        eight = factors.part(half, 8)
        eight[i + 4] = eight[i + 4] & 63 | eight[i] >> 6 << 4
        eight[i] &= 63


def _choose_q4_k(tile: Tile) -> None:
    sweep, cut_factors = Sweep(-1.0, 0.1, 21), _overflow if tile.is_weighted else _saturate
    _choose_offset(tile, _LARGE_GROUP, 15, 63, sweep, _magnitudes_and_their_mean, 2, cut_factors)


def _choose_q5_k(tile: Tile) -> None:
    sweep = Sweep(-0.5, 0.1, 16)
    _choose_offset(tile, _LARGE_GROUP, 31, 63, sweep, _magnitudes_and_their_mean, 2, _saturate)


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
    "Q2_K": encoders(k_quants.q2_k, _choose_q2_k, _pack_q2_k, costs=(32, 64)),
    "Q3_K": encoders(k_quants.q3_k, _choose_q3_k, _pack_q3_k, costs=(24, 20)),
    "Q4_K": encoders(k_quants.q4_k, _choose_q4_k, _pack_q4_k, costs=(32, 56)),
    "Q5_K": encoders(k_quants.q5_k, _choose_q5_k, _pack_q5_k, costs=(24, 56)),
    "Q6_K": encoders(k_quants.q6_k, _choose_q6_k, _pack_q6_k, costs=(16, 16)),
}
