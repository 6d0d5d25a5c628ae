"""The lab's input: finite arrays as matrices, and single numbers taken exactly."""

import math
import operator
import reprlib
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from q8codec.codec.array_types import Values
from q8codec.codec.arrays import Array, as_array, form_of
from q8codec.codec.runs import index_text, recast_run
from q8codec.errors import DataError
from q8codec.formats.floats import FLOAT32

Number: TypeAlias = float | str | Decimal | Fraction

LARGEST = 1e150  # sums of squares stay finite below this
_LEAST_EXPONENT = -400  # below any float; 1e-999999999 as a fraction would fill the memory


def as_decimal(number: Number, role: str) -> Decimal:
    """A float stands for its shortest decimal, which is what was typed."""
    with suppress(ArithmeticError, ValueError):  # ValueError: an int too long to print
        decimal = Decimal(str(number).replace("\N{MINUS SIGN}", "-"))
        if abs(decimal) < LARGEST and decimal.adjusted() > _LEAST_EXPONENT:
            return decimal
    raise DataError(
        f"{role} must be a finite decimal number such as -0.15, below {LARGEST:g} in magnitude,"
        f" not {_brief(number)}"
    )


def exactly(number: Number, role: str) -> Fraction:
    """The float 0.05 gives 1/20."""
    if isinstance(number, Fraction) and abs(number) < LARGEST:
        return number
    return Fraction(as_decimal(number, role))


def whole(number: Any, role: str, least: int, most: float = math.inf) -> int:
    if not hasattr(number, "__index__") or number < least:
        raise DataError(f"{role} must be a whole number of at least {least}, not {_brief(number)}")
    if number > most:
        raise DataError(f"{role} must be at most {most:,}, not {_brief(number)}")
    return operator.index(number)


def _brief(thing: object) -> str:
    is_huge = isinstance(thing, int | Fraction) and not -LARGEST <= thing <= LARGEST
    return "a number of over 150 digits" if is_huge else reprlib.repr(thing)


def as_floats(values: Values) -> Array:
    """float32 where that is exact, else float64."""
    array = as_array(values, "values")
    form = form_of(array.dtype)
    if form and form.size < FLOAT32.size:
        wide = np.empty(array.shape, np.float32)
        recast_run(np.ascontiguousarray(array), form, wide, FLOAT32, 0, array.shape)
        return wide
    if not form and array.dtype.kind not in "iuf":
        raise DataError(f"the values must be real numbers, not {array.dtype}")
    return array.astype("f4" if form and form.size == FLOAT32.size else "f8", copy=False)


def as_matrix(values: Values) -> Array:
    """The last axis gives the columns; all the others, the rows."""
    array = np.atleast_1d(as_floats(values))
    if not array.size:
        raise DataError(f"there are no values: the shape {array.shape} is empty")
    if not -LARGEST < float(array.min()) <= float(array.max()) < LARGEST:
        position = int(np.argmin(np.abs(array) < np.float64(LARGEST)))
        value = str(array.flat[position]).replace("nan", "NaN").replace("inf", "infinity")
        raise DataError(
            f"{value} at {index_text(position, array.shape)}: values must be finite,"
            f" and below {LARGEST:g} in magnitude"
        )
    return array.reshape(-1, array.shape[-1])
