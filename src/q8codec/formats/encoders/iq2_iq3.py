"""The encoders of IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS and IQ3_S."""

from functools import partial

from q8codec.formats import iq2_iq3
from q8codec.formats.encoders.factors import odd_factors
from q8codec.formats.encoders.kernels import Steps, encoders
from q8codec.formats.encoders.neighbours import Book
from q8codec.formats.encoders.rounding import NEGLIGIBLE, zero_where
from q8codec.formats.encoders.signed_rows import SIGNS_SHIFT, Search, search_signed_rows
from q8codec.formats.encoders.tile import Tile
from q8codec.formats.encoders.weights import (
    WeightsOf,
    block_spread,
    require_summable,
    scaled_importances,
    squares,
)
from q8codec.formats.writer import BlockWriter, join_words, pack
from q8codec.jit.shuffles import interleaved
from q8codec.jit.strands import Strands
from q8codec.jit.vector import I8, I16, I32, Vec

_IQ2_XXS = Search(
    Book("iq2_xxs", width=8, base=3, shells=2),
    group=32,
    negligible=NEGLIGIBLE,
    even_signs=True,
    trials=13,
    trial_step=0.1,
    again="all",
    fits_first=True,
)
_IQ2_XS = Search(
    Book("iq2_xs", width=8, base=3, shells=2),
    group=16,
    negligible=NEGLIGIBLE,
    even_signs=True,
    trials=19,
    trial_step=0.1,
    again="stand-ins",
)
_IQ2_S = _IQ2_XS._replace(
    book=Book("iq2_s", width=8, base=3, shells=1), negligible=1e-8, even_signs=False
)
_IQ3_XXS = Search(
    Book("iq3_xxs", width=4, base=8, shells=2),
    group=32,
    negligible=1e-8,
    even_signs=True,
    trials=31,
    trial_step=0.2,
    again="stand-ins",
)
_IQ3_S = Search(
    Book("iq3_s", width=4, base=8, shells=3),
    group=32,
    negligible=2.0**-149,  # only zeros
    even_signs=False,
    trials=19,
    trial_step=0.2,
    again="all if any",
)


def _choose(tile: Tile, search: Search, weights_of: WeightsOf, correction: float = 1) -> None:
    """`correction` multiplies the stored scale."""
    values, width = tile.values, search.book.width
    words = tile.words = values.another(I32, values.length // width)
    scales = values.another(length=values.length // search.group)
    with scales.loop() as group:
        x, weights = values.part(group, search.group), weights_of(group)
        require_summable(tile, weights)
        own_words = words.part(group, search.group // width)
        scales[group] = search_signed_rows(search, x, weights, own_words)
        tile.require_finite(scales[group])
    tile.factors = scales.another(I32)
    scale, is_zero = odd_factors(scales, 15, tile.factors)
    tile.store_scale(scale * correction)
    if search.even_signs:  # ggml clears such a block in just these types
        words.fill(lambda row: zero_where(is_zero, words[row]))


def _weights(tile: Tile, size: int, multiple: int) -> WeightsOf:
    if tile.is_weighted:
        return scaled_importances(tile, size, block_spread(tile, multiple))
    return squares(tile, size)


def _choose_iq2_xxs(tile: Tile) -> None:
    _choose(tile, _IQ2_XXS, _weights(tile, 32, multiple=1))


def _choose_iq2_xs(tile: Tile) -> None:
    _choose(tile, _IQ2_XS, _weights(tile, 16, multiple=1))


def _choose_iq2_s(tile: Tile) -> None:
    if tile.is_weighted:
        weights_of = _weights(tile, 16, multiple=2)
    else:
        floor = block_spread(tile, 2) * 0.25

        def weights_of(group: Vec | int) -> Strands:
            return tile.values.part(group, 16).map(lambda x: floor + x * x)

    _choose(tile, _IQ2_S, weights_of, correction=0.9875)


def _choose_iq3_xxs(tile: Tile) -> None:
    _choose(tile, _IQ3_XXS, _weights(tile, 32, multiple=2), correction=1.0125)


def _choose_iq3_s(tile: Tile) -> None:
    # After a skipped group ggml misplaces the later ones, and loses them. We do not.
    _choose(tile, _IQ3_S, _weights(tile, 32, multiple=2), correction=1.033)


def _sign_bytes(words: Vec) -> Vec:
    """The signs of each eight values."""
    signs = (words >> SIGNS_SHIFT).to(I8)
    return signs if words.lanes == 32 else pack(signs, bits=4, span=1)


def _signs_and_scales(words: Vec, factors: Vec) -> Vec:
    signs = join_words(_sign_bytes(words).zero_extend(I32), bits=7, count=4)
    return signs | factors.zero_extend(I32) << 28


def _pack_iq2_xxs(block: BlockWriter, words: Vec, factors: Vec) -> None:
    indices = words.to(I8).view(I32)
    block.store("groups", interleaved(indices, _signs_and_scales(words, factors), span=1))


def _pack_iq2_xs(block: BlockWriter, words: Vec, factors: Vec) -> None:
    block.store("indices_and_signs", (words | words >> SIGNS_SHIFT << 9).to(I16))
    block.store("group_scales", pack(factors, bits=4, span=1))


def _pack_iq3_xxs(block: BlockWriter, words: Vec, factors: Vec) -> None:
    block.store("indices", words.to(I8))
    block.store("signs_and_scales", _signs_and_scales(words, factors))


def _pack_with_all_signs(block: BlockWriter, words: Vec, factors: Vec, high_bits: int) -> None:
    block.store("indices", words.to(I8))
    block.store("high_bits", pack((words >> 8).to(I8), bits=high_bits, span=1))
    block.store("signs", _sign_bytes(words))
    block.store("group_scales", pack(factors, bits=4, span=1))


_pack_iq2_s = partial(_pack_with_all_signs, high_bits=2)
_pack_iq3_s = partial(_pack_with_all_signs, high_bits=1)

_IQ2_XXS_STEPS = Steps(iq2_iq3.iq2_xxs, _choose_iq2_xxs, _pack_iq2_xxs, registers=2)
_IQ2_XS_STEPS = Steps(iq2_iq3.iq2_xs, _choose_iq2_xs, _pack_iq2_xs, registers=2)
_IQ2_S_STEPS = Steps(iq2_iq3.iq2_s, _choose_iq2_s, _pack_iq2_s, registers=2)
_IQ3_XXS_STEPS = Steps(iq2_iq3.iq3_xxs, _choose_iq3_xxs, _pack_iq3_xxs, registers=2)
_IQ3_S_STEPS = Steps(iq2_iq3.iq3_s, _choose_iq3_s, _pack_iq3_s, registers=2)
ENCODERS = {
    # ggml makes these two only with importances.
    "IQ2_XXS": encoders(_IQ2_XXS_STEPS, costs=(150, 150))[1:],
    "IQ2_XS": encoders(_IQ2_XS_STEPS, costs=(140, 140))[1:],
    "IQ2_S": encoders(_IQ2_S_STEPS, costs=(110, 110)),
    "IQ3_XXS": encoders(_IQ3_XXS_STEPS, costs=(240, 240)),
    "IQ3_S": encoders(_IQ3_S_STEPS, costs=(170, 170)),
}
