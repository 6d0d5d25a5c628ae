"""The encoders of TQ1_0 and TQ2_0."""

from q8codec.formats import ternary
from q8codec.formats.encoders.kernels import Steps, plain_encoder
from q8codec.formats.encoders.rounding import zero_unless_finite
from q8codec.formats.encoders.tile import Tile
from q8codec.formats.q8_0.steps import rounded
from q8codec.formats.writer import BlockWriter, pack
from q8codec.jit.vector import I8, I16, Vec

_TRITS = 5  # in a byte


def _choose(tile: Tile) -> None:
    tile.store_scale(tile.largest)
    multiplier = zero_unless_finite(1 / tile.largest)
    tile.codes.fill(lambda i: rounded(tile.values[i] * multiplier) + 1)


def _fractions(trits: list[Vec]) -> Vec:
    """The least byte that, over 256, starts with these digits in base 3."""
    number = trits[0]
    for digit in trits[1:]:
        number = number + number + number + digit
    wide: Vec = number.zero_extend(I16) * 3 ** (_TRITS - len(trits))
    return (wide + (wide * 13 + 242) / 243).to(I8)  # 256 is 243 + 13


def _pack_tq1_0(block: BlockWriter, codes: Vec) -> None:
    wide, narrow, last = (codes.shuffle(range(*run)) for run in [(160,), (160, 240), (240, 256)])
    # As in the decoder, the codes that start the block are taken in two parts.
    block.start.store(_fractions(wide.parts(_TRITS)))
    (block.start + 32).store(_fractions(narrow.parts(_TRITS)))
    block.store("last_codes", _fractions(last.parts(4)))


def _pack_tq2_0(block: BlockWriter, codes: Vec) -> None:
    block.store("codes", pack(codes, bits=2, span=32))


ENCODERS = {
    "TQ1_0": [plain_encoder(Steps(ternary.tq1_0, _choose, _pack_tq1_0, registers=1), cost=2)],
    "TQ2_0": [plain_encoder(Steps(ternary.tq2_0, _choose, _pack_tq2_0, registers=1), cost=2)],
}
