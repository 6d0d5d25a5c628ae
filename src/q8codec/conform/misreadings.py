"""The known ways to get a decoder wrong, as changes before and after the right decoder."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from q8codec.codec.decoding import decode
from q8codec.conform.seeded import float_fields
from q8codec.errors import DataError
from q8codec.formats.floats import FP16_LEAST_NORMAL
from q8codec.formats.format import BlockFormat
from q8codec.formats.q8_0.readable import Numbers
from q8codec.judging import mistakes
from q8codec.judging.mistakes import Mistake

Edit: TypeAlias = Callable[[Numbers], Numbers]

HIGH_NIBBLE_FIRST = Mistake("high nibble first", "a byte's low nibble is the earlier value")
INTERLEAVED = Mistake(
    "interleaved nibbles", "a run of bytes gives all its low nibbles, and then its high ones"
)
FP16_VALUES = Mistake("values rounded to fp16", "values are computed in float32")
ZERO_SIGN = Mistake("sign of zero", "zero times a negative number is -0, and keeps that sign")

# For types with 4-bit codes: how many bytes give their low nibbles before any gives its high one.
_NIBBLE_RUNS = dict.fromkeys(["Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", "MXFP4"], 16)
_NIBBLE_RUNS |= {"NVFP4": 8, "Q4_K": 32, "Q5_K": 32, "Q6_K": 64}
# For types whose value is scale * (code - offset).
_CODE_OFFSETS = {"Q2_0": 1, "Q4_0": 8, "Q5_0": 16, "TQ1_0": 1, "TQ2_0": 1}


class Misreading(NamedTuple):
    """One way to make a mistake. Each part is optional."""

    records: Edit | None = None  # gives the blocks that the program takes these for
    codes: Edit | None = None  # changes the integers that the block's one scale multiplies
    values: Edit | None = None  # changes the decoded values
    output: Edit | None = None  # changes how they are written


def decode_or_nan(format: BlockFormat, packed: Numbers) -> Numbers:
    """A row of values for each block, all NaN where the spec refuses the block."""
    values = np.full((len(packed), format.block_values), np.nan, np.float32)

    def fill(start: int, stop: int) -> None:
        try:
            values[start:stop] = decode(packed[start:stop], type=format.name)
        except DataError:
            if stop - start > 1:
                fill(start, (start + stop) // 2)
                fill((start + stop) // 2, stop)

    # Halving finds every refused block, but those with a bad scale are quicker to set aside.
    records = packed.view(format.dtype)[:, 0]
    bad_scale = np.zeros(len(packed), bool)
    for field in float_fields(format.dtype):
        bad_scale |= ~np.isfinite(records[field])
    packed = np.where(bad_scale[:, None], 0, packed)
    fill(0, len(packed))
    values[bad_scale] = np.nan
    return values


def _in_fields(names: list[str], edit: Edit) -> Edit:
    def edited(records: Numbers) -> Numbers:
        result = records.copy()
        for name in names:
            result[name] = edit(records[name])
        return result

    return edited


def _read_in_order(order: list[str], records: Numbers) -> Numbers:
    believed = records.view([(name, records.dtype[name]) for name in order])
    return believed[list(records.dtype.names or ())].astype(records.dtype)


def _other_orders(format: BlockFormat) -> Iterator[list[str]]:
    """Two neighbouring fields swapped, or the scales at the block's other end."""
    names, scales = list(format.dtype.names or ()), float_fields(format.dtype)
    for i in range(len(names) - 1):
        yield [*names[:i], names[i + 1], names[i], *names[i + 2 :]]
    if scales and len(names) > 2:
        rest = [name for name in names if name not in scales]
        yield rest + scales if names[0] in scales else scales + rest


def _transposed(x: Numbers, rows: int, columns: int) -> Numbers:
    return x.reshape(-1, rows, columns).swapaxes(1, 2).reshape(x.shape)


def _nibble_mistakes(run: int) -> dict[Mistake, list[Misreading]]:
    """Each twice, for the higher bits and group scales may move with a nibble or stay behind."""

    def interleaved(codes: Numbers) -> Numbers:
        nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(-1, 2, run)
        return np.reshape(nibbles[:, 0] | nibbles[:, 1] << 4, codes.shape)

    return {
        HIGH_NIBBLE_FIRST: [
            Misreading(_in_fields(["codes"], lambda codes: codes >> 4 | codes << 4)),
            Misreading(values=lambda x: x.reshape(-1, 2, run)[:, ::-1].reshape(x.shape)),
        ],
        INTERLEAVED: [
            Misreading(_in_fields(["codes"], interleaved)),
            Misreading(values=lambda x: _transposed(x, 2, run)),
        ],
    }


def _unsigned_codes(format: BlockFormat) -> list[Misreading]:
    if format.name in _CODE_OFFSETS:
        return [Misreading(codes=lambda codes: codes + _CODE_OFFSETS[format.name])]
    if format.name in ("Q8_0", "Q8_K"):
        return [
            Misreading(codes=lambda codes: codes % 256),
            Misreading(codes=lambda codes: codes % 256 - 128),
        ]
    return []


def decoder_mistakes(format: BlockFormat) -> dict[Mistake, list[Misreading]]:
    """The mistakes that a decoder of this type can make, in the order in which they act."""
    fields, scales = list(format.dtype.names or ()), float_fields(format.dtype)
    fp16_scales = [name for name in scales if format.dtype[name] == np.float16]
    swapped = np.ndarray.byteswap
    return {
        mistakes.SWAPPED_FIELDS: [
            Misreading(partial(_read_in_order, order)) for order in _other_orders(format)
        ],
        mistakes.SWAPPED_BYTES: [
            Misreading(_in_fields(fields, swapped)),
            Misreading(_in_fields(scales, swapped)),
            Misreading(output=swapped),
            Misreading(_in_fields(fields, swapped), output=swapped),
        ],
        mistakes.FLUSHED_SCALE: [
            Misreading(_in_fields(fp16_scales, lambda s: mistakes.flushed(s, FP16_LEAST_NORMAL))),
            Misreading(
                _in_fields(fp16_scales, lambda s: np.where(abs(s) < FP16_LEAST_NORMAL, 0, s))
            ),
        ],
        **(_nibble_mistakes(_NIBBLE_RUNS[format.name]) if format.name in _NIBBLE_RUNS else {}),
        mistakes.UNSIGNED_CODES: _unsigned_codes(format),
        FP16_VALUES: [Misreading(values=lambda x: x.astype(np.float16).astype(np.float32))],
        ZERO_SIGN: [Misreading()],  # changes the comparison, for programs lose it in many ways
    }
