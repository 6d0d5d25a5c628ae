"""The known ways to get a Q8_0 encoder wrong, as changes to the steps of the readable codec.

To teach `q8 conform`, `check` and `verify` another, add it to ENCODER_MISTAKES and to the table in
docs/conform.md, and plant it in tests/helpers/planted.py.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from q8codec.formats.floats import FP16_LEAST_NORMAL
from q8codec.formats.q8_0.layout import BLOCK_DTYPE, MAX_CODE
from q8codec.formats.q8_0.readable import Numbers, Step, zero_unless_finite

_FP32_LEAST_NORMAL = 2.0**-126


class Mistake(NamedTuple):
    """A departure from the spec: its name, and what the spec asks for instead."""

    name: str
    rule: str


class Change(NamedTuple):
    """One way to make a mistake. It replaces a step of the readable codec, or amends its result."""

    step: str
    compute: Step
    amends: bool = False


def flushed(x: Numbers, least_normal: float) -> Numbers:
    return np.where(np.abs(x) < least_normal, np.copysign(np.zeros_like(x), x), x)


def _fp16_below(d: Numbers) -> Numbers:
    nearest = d.astype(np.float16)
    return np.where(nearest > d, np.nextafter(nearest, np.float16(0)), nearest)


def _fp16_half_up(d: Numbers) -> Numbers:
    below = _fp16_below(d)
    above = np.nextafter(below, np.float16(np.inf))
    return np.where(d - below >= above - d, above, below)


def _half_up(x: Numbers) -> Numbers:
    below = np.floor(x)
    rounded: Numbers = below + (x - below >= 0.5)
    return rounded


def _running_maximum(x: Numbers, replaces: np.ufunc) -> Numbers:
    """As a loop from 0 finds it. Whether an equal value replaces it decides the sign of a zero."""
    m = np.zeros_like(x[:, 0])
    for column in x.T:
        m = np.where(replaces(column, m), column, m)
    return m[:, None]


def _guarded(step: str, quotient: Step) -> list[Change]:
    """A division, under each test for zero that programs put before it, and under none."""
    return [
        Change(step, lambda w: zero_unless_finite(quotient(w))),
        Change(step, lambda w: np.where(w.d != 0, quotient(w), 0)),
        Change(step, lambda w: np.where(w.m != 0, quotient(w), 0)),
        Change(step, quotient),
    ]


_MULTIPLY = "r = 1 / d, and each code comes from x * r"
_BEFORE_FP16 = "the codes come from r = 1 / d, with d not yet rounded to fp16"
_HALVES = "codes are rounded to nearest, with halves away from zero"
_SCALE = "the scale is d rounded to the nearest fp16, with ties to even"

# Decoders make these too.
FLUSHED_SCALE = Mistake(
    "flushed subnormal scale", "a scale below 2^-14 is a subnormal, and is kept"
)
UNSIGNED_CODES = Mistake("unsigned codes", "codes stand for signed numbers")
SWAPPED_FIELDS = Mistake("swapped fields", "the fields are in the order of the spec's layout")
SWAPPED_BYTES = Mistake("swapped byte order", "the fields of a block are little-endian")

ENCODER_MISTAKES: dict[Mistake, list[Change]] = {
    Mistake("float64 arithmetic", "each operation is rounded to float32"): [
        Change("x", lambda w: w.values.astype(np.float64)),
        # JavaScript with Math.fround around d, or around d and r.
        Change("r", lambda w: zero_unless_finite(1 / w.d.astype(np.float64))),
        Change("scaled", lambda w: w.x.astype(np.float64) * w.r),
    ],
    Mistake("flushed float32 subnormals", "subnormal float32 numbers are not flushed"): [
        Change("x", lambda w: flushed(w.x, _FP32_LEAST_NORMAL), amends=True),
        Change("d", lambda w: flushed(w.d, _FP32_LEAST_NORMAL), amends=True),
    ],
    Mistake("maximum without abs", "m = max(|x[i]|)"): [
        Change("m", lambda w: w.x.max(axis=1, keepdims=True)),
        Change("m", lambda w: _running_maximum(w.x, np.greater)),
        Change("m", lambda w: _running_maximum(w.x, np.greater_equal)),
    ],
    Mistake("dividing by 128", "d = m / 127"): [
        Change("divisor", lambda w: np.full_like(w.m, 128)),
    ],
    Mistake("m * (1 / 127)", "d = m / 127, as a division"): [
        Change("d", lambda w: w.m * (1 / w.divisor)),
    ],
    Mistake("truncated scale", _SCALE): [Change("scale", lambda w: _fp16_below(w.d))],
    Mistake("scale ties away from zero", _SCALE): [Change("scale", lambda w: _fp16_half_up(w.d))],
    FLUSHED_SCALE: [
        Change("d", lambda w: flushed(w.d, FP16_LEAST_NORMAL), amends=True),
        Change("scale", lambda w: flushed(w.scale, FP16_LEAST_NORMAL), amends=True),
        Change("scale", lambda w: np.where(w.d < FP16_LEAST_NORMAL, 0, w.scale), amends=True),
    ],
    Mistake("no test for d = 0", "r = 0 when d = 0"): _guarded("r", lambda w: 1 / w.d),
    Mistake("x * (127 / m)", _MULTIPLY): _guarded("r", lambda w: w.divisor / w.m),
    Mistake("reciprocal of the stored scale", _BEFORE_FP16): [
        *_guarded("r", lambda w: 1 / w.scale.astype(w.x.dtype)),
        *_guarded("scaled", lambda w: w.x / w.scale),
    ],
    Mistake("x / d", _MULTIPLY): _guarded("scaled", lambda w: w.x / w.d),
    Mistake("x / m * 127", _MULTIPLY): [
        *_guarded("scaled", lambda w: w.x / w.m * w.divisor),
        *_guarded("scaled", lambda w: w.x * w.divisor / w.m),
    ],
    Mistake("halves to even", _HALVES): [Change("rounded", lambda w: np.rint(w.scaled))],
    Mistake("halves upward", _HALVES): [
        Change("rounded", lambda w: _half_up(w.scaled)),
        Change("rounded", lambda w: np.floor(w.scaled + 0.5)),
    ],
    Mistake("adding 0.5 to round", f"{_HALVES}, so 0.49999997 gives 0 and -0.7 gives -1"): [
        Change("rounded", lambda w: np.trunc(w.scaled + np.copysign(np.float32(0.5), w.scaled))),
        Change("rounded", lambda w: np.trunc(w.scaled + 0.5)),
        Change("rounded", lambda w: np.trunc(w.scaled.astype(np.float64) + 0.5)),
    ],
    Mistake("truncated codes", _HALVES): [Change("rounded", lambda w: np.trunc(w.scaled))],
    UNSIGNED_CODES: [
        Change("codes", lambda w: w.codes.view(np.uint8) + np.uint8(128), amends=True),
        Change("codes", lambda w: w.codes.view(np.uint8) + np.uint8(127), amends=True),
        Change("codes", lambda w: np.maximum(w.codes, 0), amends=True),
    ],
}


def _narrowed(fit: Callable[[Numbers], Numbers]) -> Change:
    return Change("codes", lambda w: fit(w.rounded).astype(np.int32).astype(np.int8))


def _clamped(least: int, nan: int) -> Change:
    return _narrowed(lambda code: np.where(np.isnan(code), nan, code).clip(least, MAX_CODE))


# Sound programs differ in these ways, which show only once a mistake has made a code too large or
# not a number.
HARMLESS_CHANGES = [
    Change("r", lambda w: np.where(w.d != 0, 1 / w.d, 0)),  # C's own test
    _narrowed(lambda code: np.where(np.abs(code) < 2**31, code, 0)),  # wrapped
    # As x86's vector instructions do it.
    _narrowed(lambda code: np.where(np.abs(code) < 2**31, code, -128).clip(-128, MAX_CODE)),
    *(_clamped(least, nan) for least in (-MAX_CODE, -128) for nan in (0, least, MAX_CODE)),
]

_CODES_FIRST = np.dtype([(name, BLOCK_DTYPE[name]) for name in ("codes", "scale")])

LAYOUTS: dict[tuple[Mistake, ...], np.dtype[Any]] = {
    (): BLOCK_DTYPE,
    (SWAPPED_BYTES,): BLOCK_DTYPE.newbyteorder(),
    (SWAPPED_FIELDS,): _CODES_FIRST,
    (SWAPPED_FIELDS, SWAPPED_BYTES): _CODES_FIRST.newbyteorder(),
}
