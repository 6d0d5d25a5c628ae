"""The smallest evidence of a failure: one block, field by field."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from q8codec.codec.diagnosis import describe_difference
from q8codec.conform.cases import Case, Rows
from q8codec.formats.format import BlockFormat


@dataclass(frozen=True)
class Field:
    """A part of a block: its bytes in hex, and the numbers that they stand for."""

    name: str
    hex: str
    numbers: list[float]


@dataclass(frozen=True)
class Evidence:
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


def evidence_of(
    case: Case, actual: Rows, block: int, format: BlockFormat, *, encoding: bool
) -> Evidence:
    values = np.dtype([("values", "<f4", (format.block_values,))])
    given, right, wrong = case.input[block], case.expected[block], actual[block]
    if encoding:
        taken, made = values, format.dtype
        summary = describe_difference(given.view("<f4"), wrong)
    else:
        taken, made = format.dtype, values
        summary = _describe_values(right, wrong)
    fields = _fields(given, taken), _fields(right, made), _fields(wrong, made)
    return Evidence(case.name, block, *fields, summary)
