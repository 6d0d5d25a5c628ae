"""The search for a scale, where the codes choose among IQ4's sixteen uneven levels."""

from q8codec.formats.codebooks import codebook
from q8codec.formats.encoders.centred import BestScale, Sums
from q8codec.formats.encoders.rounding import NEGLIGIBLE, peak, zero_where
from q8codec.jit.lookup import look_up_bytes
from q8codec.jit.program import Program
from q8codec.jit.strands import Strands
from q8codec.jit.vector import F32, I8, I32, Vec

_LEVELS = codebook("iq4_nl").ravel().tolist()
_TRIED = range(_LEVELS[0] - 7, _LEVELS[0] + 8)  # where the peak is put
_TRIALS_AT_ONCE = 3  # they share their loads
# If a position lies in the k-th step of this size from -8 steps, level k or k + 1 is nearest.
_STEP = 13.5
# Each level's code is within a tenth of _CODE_OF_ZERO + level * (_SLOPE + _BEND * |level|).
_CODE_OF_ZERO, _SLOPE, _BEND = 7.9, 0.0885, -0.000215


def _level(program: Program, levels: list[int], code: Vec) -> Vec:
    unsigned = bytes(level + 128 for level in levels)
    return ((look_up_bytes(program, unsigned, code.view(I8)).view(I32) & 255) - 128).to(F32)


def _level_and_next(program: Program, near_code: Vec) -> tuple[Vec, Vec, Vec]:
    """The code that this is when rounded down, its level, and the next level."""
    code = near_code.at_most(14).at_least(0).truncated()
    return code, _level(program, _LEVELS, code), _level(program, [*_LEVELS[1:], 0], code)


def _nearest(program: Program, position: Vec) -> tuple[Vec, Vec]:
    """The nearest level's code, and that level. A tie or a NaN goes to the higher."""
    code, low, high = _level_and_next(program, position * (1 / _STEP) + 8)
    is_low = position < (low + high) * 0.5
    return is_low.where(code, code + 1), is_low.where(low, high)


def _levels_around(program: Program, position: Vec) -> tuple[Vec, Vec]:
    """The neighbouring levels that a position lies between, or at most 2 outside."""
    code = position * (abs(position) * _BEND + _SLOPE) + _CODE_OF_ZERO
    return _level_and_next(program, code)[1:]


def nearest_code(program: Program, position: Vec) -> Vec:
    return _nearest(program, position)[0]


def search_uneven_scale(x: Strands, weights: Strands) -> Vec:
    """The search in ggml's quantize_row_iq4_nl_impl."""
    program, top, best = x.program, peak(x), BestScale(x)

    def terms(i: Vec, level: Vec) -> Sums:
        weighted = weights[i] * level
        return Sums(weighted * x[i], weighted * level)

    # The multipliers that are tried differ by less than neighbouring midpoints do, so each value
    # has one of two levels. Its terms are worked out once for both, and a trial only chooses.
    opening, middle = 1 / (-top / _LEVELS[0]), _LEVELS[0] / top
    cross, square = x.variable(), x.variable()
    midpoints, low_cross, low_square, high_cross, high_square = (x.another() for _ in range(5))
    with x.loop() as i:
        term = terms(i, _nearest(program, opening * x[i])[1])
        cross.value += term.cross
        square.value += term.square
    with x.loop() as i:
        below, above = _levels_around(program, middle * x[i])
        midpoints[i] = (below + above) * 0.5
        low_cross[i], low_square[i] = terms(i, below)
        high_cross[i], high_square[i] = terms(i, above)
    best.consider(Sums(cross.value, square.value), is_first=top.equals(top))

    with program.loop(len(_TRIED), _TRIALS_AT_ONCE) as trial:
        places = [(trial + (_TRIED[0] + k)).to(F32) for k in range(_TRIALS_AT_ONCE)]
        trials = [(top.like(place) / top, x.variable(), x.variable()) for place in places]
        with x.loop() as i:
            value, midpoint = x[i], midpoints[i]
            low, high = Sums(low_cross[i], low_square[i]), Sums(high_cross[i], high_square[i])
            for multiplier, cross, square in trials:
                is_low = multiplier * value < midpoint
                cross.value += is_low.where(low.cross, high.cross)
                square.value += is_low.where(low.square, high.square)
        for _, cross, square in trials:
            best.consider(Sums(cross.value, square.value))
    return zero_where(abs(top) < NEGLIGIBLE, best.scale.value)
