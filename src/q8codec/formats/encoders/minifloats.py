"""The encoders of MXFP4, NVFP4 and F8_E4M3."""

import itertools
import math

from q8codec.formats import minifloats
from q8codec.formats.encoder import Encoder
from q8codec.formats.encoders.kernels import Steps, plain_encoder
from q8codec.formats.encoders.rounding import largest_magnitude, zero_where
from q8codec.formats.encoders.simple import pack_four_bits
from q8codec.formats.encoders.tile import Tile
from q8codec.formats.floats import Float, drop_bits, float_bits, load_floats, magnitude_bits
from q8codec.formats.minifloats import DOUBLED_E2M1, from_e4m3
from q8codec.formats.writer import BlockWriter, pack
from q8codec.jit.kernel import kernel
from q8codec.jit.packing import to_bytes
from q8codec.jit.program import Address, Program, Stream
from q8codec.jit.strands import Strands
from q8codec.jit.vector import F32, I32, Int64, Vec

_MIDPOINTS = [(a + b) / 2 for a, b in itertools.pairwise(DOUBLED_E2M1[:8].tolist())]
_FRACTION_BITS = 23  # of a float32
_E4M3_DROPS = _FRACTION_BITS - 3
_E4M3_REBIAS = (127 - 7) << 3
_E4M3_LEAST_NORMAL, _E4M3_LEAST = 2.0**-6, 2.0**-9
_E4M3_TOP_EXPONENT, _E4M3_GREATEST = 0x78, 0x7E  # as codes
_NVFP4_GROUP = 16
_F8_AT_ONCE = 32

# ggml clips whatever lies beyond the last level. We refuse it from half a step beyond.
_F8_LIMIT = 464.0
_NVFP4_LIMIT = 7 * 448.0
_MXFP4_LIMIT = 2.0**127


def _choose_e2m1(x: Strands, unit: Vec, codes: Strands) -> None:
    """The nearest of the doubled levels times `unit`, or of two the one nearer to zero."""
    unit = (unit > 0).where(unit, math.inf)  # so that every code is 0
    midpoints = [(unit * midpoint).view(I32) for midpoint in _MIDPOINTS]

    def code(i: Vec) -> Vec:
        first, *others = ((magnitude_bits(x[i]) > midpoint).to(I32) for midpoint in midpoints)
        sign = first & x[i].view(I32) >> 28 & 8
        found: Vec = sign - sum(others, first)  # true is -1
        return found

    codes.fill(code)


def _floor_of_log2(x: Vec) -> Vec:
    """Of a float32 logarithm, which just under a power of two is rounded up to a whole number."""
    bits = x.view(I32)
    above = (bits >> _FRACTION_BITS) - 126
    share = (bits & (1 << _FRACTION_BITS) - 1 | float_bits(0.5)).view(F32)  # of 2 ** above
    logarithm = above.to(F32) + (share - 1) * math.log2(math.e)  # near enough where it matters
    return logarithm.equals(above.to(F32)).where(above, above - 1)


def _choose_mxfp4(tile: Tile) -> None:
    exponent = _floor_of_log2(tile.largest) + 125
    tile.factors = tile.values.another(I32, 1)
    tile.factors[0] = exponent.maximum(0)
    # Where the exponent would be negative, C is undefined, and the block is taken for zeros.
    four_units = zero_where(exponent < 0, exponent + 1 << _FRACTION_BITS).view(F32)
    _choose_e2m1(tile.values, four_units * 0.25, tile.codes)


def _pack_mxfp4(block: BlockWriter, codes: Vec, exponent: Vec) -> None:
    block.store("exponent", exponent)
    pack_four_bits(block, codes)


def _nvfp4_scale_code(scale: Vec) -> Vec:
    """Ties go up, a subnormal stays one, and the top exponent has only its greatest code."""
    small = (scale.at_most(1) * (1 / _E4M3_LEAST) + 0.5).truncated().minimum(7)
    normal = (scale.view(I32) + (1 << _E4M3_DROPS - 1) >> _E4M3_DROPS) - _E4M3_REBIAS
    normal = (normal < _E4M3_TOP_EXPONENT).where(normal, _E4M3_GREATEST)
    return (scale < _E4M3_LEAST_NORMAL).where(small, normal)


def _choose_nvfp4(tile: Tile) -> None:
    tile.factors = scales = tile.values.another(I32, tile.values.length // _NVFP4_GROUP)
    with scales.loop() as group:
        x, codes = (strands.part(group, _NVFP4_GROUP) for strands in (tile.values, tile.codes))
        scales[group] = _nvfp4_scale_code(largest_magnitude(x) / 6)
        _choose_e2m1(x, from_e4m3(tile.program, scales[group]) * 0.5, codes)


def _pack_nvfp4(block: BlockWriter, codes: Vec, scales: Vec) -> None:
    block.store("group_scales", scales)
    block.store("codes", pack(codes, bits=4, span=8))


@kernel
def encode_f8_e4m3(
    program: Program, values: Address, packed: Address, count: Int64, *, form: Float
) -> None:
    """Stops at or before a value that it refuses. Blocks of one value need no tile."""
    streams = Stream(values, form.size), Stream(packed, 1, written=True)
    with program.groups(count, _F8_AT_ONCE, *streams) as (group, _):
        source, target = group.addresses
        x = load_floats(program, source, form, _F8_AT_ONCE)
        bits = magnitude_bits(x)
        with program.when((bits >= float_bits(_F8_LIMIT)).any()):
            program.refuse(group.first)
        small = (abs(x) * (1 / _E4M3_LEAST)).nearest_integer()
        normal = drop_bits(bits, _E4M3_DROPS) - _E4M3_REBIAS
        magnitude = (bits < float_bits(_E4M3_LEAST_NORMAL)).where(small, normal)
        target.store(to_bytes(program, magnitude | (x.view(I32) < 0).to(I32) << 7))


_MXFP4 = Steps(minifloats.mxfp4, _choose_mxfp4, _pack_mxfp4, 1, magnitude_limit=_MXFP4_LIMIT)
_NVFP4 = Steps(minifloats.nvfp4, _choose_nvfp4, _pack_nvfp4, 1, magnitude_limit=_NVFP4_LIMIT)
ENCODERS = {
    "MXFP4": [plain_encoder(_MXFP4, cost=3)],
    "NVFP4": [plain_encoder(_NVFP4, cost=3)],
    "F8_E4M3": [
        Encoder(lambda form, stream: encode_f8_e4m3.variant(form), 1, magnitude_limit=_F8_LIMIT)
    ],
}
