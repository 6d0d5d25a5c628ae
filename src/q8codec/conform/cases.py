"""What a program is given and must answer: llama.cpp's golden files, then seeded blocks."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from q8codec.codec.arrays import output_form, storage_dtype
from q8codec.codec.encoding import encode
from q8codec.codec.importance import importance_for
from q8codec.codec.packer import Packer, packer_for
from q8codec.codec.runs import widened
from q8codec.conform.misreadings import decode_or_nan
from q8codec.conform.seeded import float_fields, seeded_blocks, seeded_groups, seeded_values
from q8codec.formats.format import BlockFormat
from q8codec.formats.q8_0 import readable
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_VALUES, CODES_OFFSET
from q8codec.formats.registry import encoders_of, format_named, needs_importances
from q8codec.judging.selftest import Goldens

Kind: TypeAlias = Literal["golden", "seeded", "undefined", "refused"]
Rows: TypeAlias = NDArray[np.uint8]  # a row of bytes for each block

_SHORT_RUNS = (1, 2, 7, 63)  # blocks; for the remainders of unrolled and vectorised loops
_LEAST_GROUP = 16


class Case(NamedTuple):
    """One run of the program. For input that the spec refuses, `expected` only gives a size."""

    name: str
    kind: Kind
    input: Rows
    expected: Rows
    defined_bytes: int | None = None  # how many of a block's first bytes C defines, if not all


def _value_rows(values: NDArray[np.floating], per_block: int) -> Rows:
    return np.ascontiguousarray(values, "<f4").view(np.uint8).reshape(-1, 4 * per_block)


def _rows(data: bytes, per_block: int) -> Rows:
    return np.frombuffer(data, np.uint8).reshape(-1, per_block)


def _with_short_runs(case: Case) -> Iterator[Case]:
    yield case
    start = 0
    for count in _SHORT_RUNS:
        piece = slice(start, start := start + count)
        name = f"{count} block{'s' * (count > 1)}"
        yield Case(name, case.kind, case.input[piece], case.expected[piece])


def _encodable_cases(goldens: Goldens, seed: int) -> Iterator[tuple[Case, NDArray[np.bool_]]]:
    """Each case, and which of its blocks have codes that C leaves undefined."""
    for name, dtype in goldens.manifest["input_dtypes"].items():
        if dtype:
            form = output_form(dtype)
            x = widened(np.frombuffer(goldens.read(f"{name}.input"), storage_dtype(form)), form)
            packed = _rows(goldens.read(f"{name}.q8"), BLOCK_BYTES)
            undefined = readable.has_undefined_codes(readable.work_through(x))
            yield Case(name, "golden", _value_rows(x, BLOCK_VALUES), packed), undefined
    for name, x in seeded_values(seed):
        work = readable.work_through(x)
        packed = _rows(readable.pack(work), BLOCK_BYTES)
        case = Case(name, "seeded", _value_rows(x, BLOCK_VALUES), packed)
        yield case, readable.has_undefined_codes(work)


def _q8_0_cases(goldens: Goldens, seed: int) -> Iterator[Case]:
    inputs, outputs = [], []
    for case, undefined in _encodable_cases(goldens, seed):
        inputs.append(case.input[undefined])
        outputs.append(case.expected[undefined])
        case = case._replace(input=case.input[~undefined], expected=case.expected[~undefined])
        yield from _with_short_runs(case) if case.name == "near ties" else [case]
    yield Case("1 / d overflows", "undefined", np.vstack(inputs), np.vstack(outputs), CODES_OFFSET)


def _may_be_undefined(format: BlockFormat, x: NDArray[np.float32]) -> NDArray[np.bool_]:
    """The blocks with a group so narrow that an inverse may overflow, or a rounding wrap.

    In IQ3_S that includes a group of zeros, after which ggml loses values and we do not.
    """
    groups = x.reshape(len(x), -1, min(_LEAST_GROUP, x.shape[1]))
    spans, largest = np.ptp(groups, axis=2), np.abs(groups).max(axis=2)
    is_narrow = (spans > 0) & (spans < largest * 2.0**-12) | (largest > 0) & (largest < 1e-30)
    if format.name == "IQ3_S":
        is_narrow |= largest == 0
    return np.asarray(is_narrow.any(axis=1))


def importance_of(name: str) -> NDArray[np.float32] | None:
    """A program is given no importances, so where a type needs them they are all 1."""
    return np.ones(format_named(name).block_values, "f4") if needs_importances(name) else None


def reference_packer(name: str) -> Packer:
    """What makes the bytes that a program must give, from rows of one block."""
    format = format_named(name)
    if (ones := importance_of(format.name)) is None:
        return packer_for(name)
    importance = importance_for(ones.shape, ones, format.block_values)
    return packer_for(name, weighted=True)._replace(importance=importance)


def _too_large(format: BlockFormat) -> float:
    """The least magnitude that the type refuses or, where that depends on the block, a huge one."""
    limit = encoders_of(format.name)[0].magnitude_limit
    return limit if np.isfinite(limit) else 1e9


def _other_cases(goldens: Goldens, format: BlockFormat, seed: int) -> Iterator[Case]:
    x = goldens.encoder_input(format.name)[0].reshape(-1, format.block_values)
    values = _value_rows(x, format.block_values)
    packed = _rows(goldens.read(f"{format.name}.encoded"), format.block_bytes)
    undefined = _may_be_undefined(format, x)
    yield Case(format.name, "golden", values[~undefined], packed[~undefined])
    for name, x in seeded_groups(format, seed):
        x = x[~_may_be_undefined(format, x) & (np.abs(x) < _too_large(format)).all(axis=1)]
        expected = encode(x, type=format.name, importance=importance_of(format.name)).view(np.uint8)
        case = Case(name, "seeded", _value_rows(x, format.block_values), expected)
        yield from _with_short_runs(case) if name == "weights" else [case]
    yield Case("narrow groups", "undefined", values[undefined], packed[undefined], 0)


def encoder_cases(goldens: Goldens, format: BlockFormat, seed: int) -> Iterator[Case]:
    """Blocks that a sound program may die on come last, in cases of their own."""
    is_q8_0 = format.name == "Q8_0"
    yield from _q8_0_cases(goldens, seed) if is_q8_0 else _other_cases(goldens, format, seed)
    too_large = _too_large(format)
    for name, value in {"NaN": np.nan, "infinity": np.inf, "too large": too_large}.items():
        given = _value_rows(np.append(np.ones(format.block_values - 1), value), format.block_values)
        yield Case(name, "refused", given, np.zeros((1, format.block_bytes), np.uint8))


def _golden_decodings(goldens: Goldens, format: BlockFormat) -> Iterator[Case]:
    is_q8_0 = format.name == "Q8_0"
    for name in goldens.manifest["input_dtypes"] if is_q8_0 else [format.name]:
        packed = goldens.read(f"{name}.q8" if is_q8_0 else f"{name}.blocks")
        decoded = _rows(goldens.read(f"{name}.decoded"), 4 * format.block_values)
        yield Case(name, "golden", _rows(packed, format.block_bytes), decoded)


def _refused_blocks(
    format: BlockFormat, packed: Rows, refused: NDArray[np.bool_]
) -> Iterator[tuple[str, Rows]]:
    if scales := float_fields(format.dtype):
        for name, scale in {"NaN scale": np.nan, "infinite scale": np.inf}.items():
            block = packed[:1].copy()
            block.view(format.dtype)[scales[0]] = scale
            yield name, block
    elif refused.any():  # in NVFP4, every block is finite
        yield "not finite", packed[refused][:1]


def decoder_cases(goldens: Goldens, format: BlockFormat, seed: int) -> Iterator[Case]:
    yield from _golden_decodings(goldens, format)
    packed = seeded_blocks(format, seed)
    values = decode_or_nan(format, packed)
    refused = np.isnan(values[:, 0])
    expected = _value_rows(values[~refused], format.block_values)
    yield from _with_short_runs(Case("arbitrary bytes", "seeded", packed[~refused], expected))

    for name, block in _refused_blocks(format, packed, refused):
        yield Case(name, "refused", block, np.zeros_like(expected[:1]))
