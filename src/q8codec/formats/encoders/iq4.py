"""The encoders of IQ4_NL and IQ4_XS."""

from q8codec.formats import iq4
from q8codec.formats.encoders.kernels import Steps, encoders
from q8codec.formats.encoders.rounding import inverse, nearest_between, peak
from q8codec.formats.encoders.simple import pack_four_bits
from q8codec.formats.encoders.tile import Tile
from q8codec.formats.encoders.uneven import nearest_code, search_uneven_scale
from q8codec.formats.encoders.weights import block_spread, scaled_importances, squares
from q8codec.formats.writer import BlockWriter, pack
from q8codec.jit.strands import Strands
from q8codec.jit.vector import F32, I32, Vec

_GROUP = 32


def _group_scales(tile: Tile) -> Strands:
    values = tile.values
    if tile.is_weighted:
        weights_of = scaled_importances(tile, _GROUP, block_spread(tile, 2))
    else:
        weights_of = squares(tile, _GROUP)
    scales = values.another(length=values.length // _GROUP)
    with scales.loop() as group:
        scales[group] = search_uneven_scale(values.part(group, _GROUP), weights_of(group))
        tile.require_finite(scales[group])
    return scales


def _choose_codes(tile: Tile, group: Vec | int, scale: Vec) -> None:
    """`scale` has not been rounded to fp16."""
    x, multiplier = tile.values.part(group, _GROUP), inverse(scale)
    tile.codes.part(group, _GROUP).fill(lambda i: nearest_code(tile.program, multiplier * x[i]))


def _choose_iq4_nl(tile: Tile) -> None:
    scale = _group_scales(tile)[0]
    tile.store_scale(scale)
    _choose_codes(tile, 0, scale)


def _choose_iq4_xs(tile: Tile) -> None:
    scales = _group_scales(tile)
    scale = -peak(scales) / 32
    tile.store_scale(scale)
    tile.factors, multiplier = scales.another(I32), inverse(scale)
    with scales.loop() as group:
        factor = nearest_between(multiplier * scales[group], -32, 31)
        tile.factors[group] = factor + 32
        _choose_codes(tile, group, scale * factor.to(F32))


def _pack_iq4_xs(block: BlockWriter, codes: Vec, factors: Vec) -> None:
    pack_four_bits(block, codes)
    block.store("group_scales", pack(factors, bits=4, span=1))
    block.store("group_scales_high", pack(factors, bits=2, span=1, lowest=4))


# The search runs several trials at once, which keeps the CPU busy and takes its registers.
_NL = Steps(iq4.iq4_nl, _choose_iq4_nl, pack_four_bits, registers=1)
_XS = Steps(iq4.iq4_xs, _choose_iq4_xs, _pack_iq4_xs, registers=1)
ENCODERS = {"IQ4_NL": encoders(_NL, costs=(16, 16)), "IQ4_XS": encoders(_XS, costs=(16, 16))}
