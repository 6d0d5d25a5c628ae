"""The smallest evidence of a failure: one block, field by field."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from q8codec.conform.cases import Case, Rows
from q8codec.conform.misreadings import decode_or_nan
from q8codec.formats.format import BlockFormat
from q8codec.judging.diagnosis import describe_difference


@dataclass(frozen=True)
class Field:
    """A part of a block: its bytes in hex, and the numbers that they stand for."""

    name: str
    hex: str
    numbers: list[float]


@dataclass(frozen=True)
class WrongBlock:
    case: str
    block: int  # counted from 0 within the case
    input: list[Field]
    expected: list[Field]
    actual: list[Field]
    summary: str


def _fields(data: Rows, dtype: np.dtype[Any]) -> list[Field]:
    record = data.view(dtype)
    parts = {name: record[name].reshape(-1) for name in dtype.names or ()}
    return [
        Field(name, part.tobytes().hex(" "), [] if part.dtype.names else part.tolist())
        for name, part in parts.items()
    ]


def _describe_values(expected: Rows, actual: Rows) -> str:
    unlike = np.flatnonzero(expected.view("<u4") != actual.view("<u4"))
    right, wrong = (row.view("<f4") for row in (expected, actual))
    return (
        f"{len(unlike)} of {len(right)} values {'differs' if len(unlike) == 1 else 'differ'}:"
        f" value {unlike[0]} is {wrong[unlike[0]]:.9g}, the reference's {right[unlike[0]]:.9g}"
    )


def _describe_block(format: BlockFormat, given: Rows, expected: Rows, actual: Rows) -> str:
    right, wrong = (row.view(format.dtype) for row in (expected, actual))
    names = [n for n in format.dtype.names or () if right[n].tobytes() != wrong[n].tobytes()]
    decoded = decode_or_nan(format, np.vstack([expected, actual])).astype(np.float64)
    reference, found = ((decoded - given.view("<f4")) ** 2).sum(axis=1)
    return (
        f"the bytes differ in {', '.join(names)};"
        f" the squared error is {found:.6g}, the reference's {reference:.6g}"
    )


def wrong_block(
    case: Case, actual: Rows, block: int, format: BlockFormat, *, encoding: bool
) -> WrongBlock:
    values = np.dtype([("values", "<f4", (format.block_values,))])
    given, right, wrong = case.input[block], case.expected[block], actual[block]
    taken, made = (values, format.dtype) if encoding else (format.dtype, values)
    if not encoding:
        summary = _describe_values(right, wrong)
    elif format.name == "Q8_0":
        summary = describe_difference(given.view("<f4"), wrong)
    else:
        summary = _describe_block(format, given, right, wrong)
    fields = _fields(given, taken), _fields(right, made), _fields(wrong, made)
    return WrongBlock(case.name, block, *fields, summary)
