"""The lab's input: finite arrays as matrices, and single numbers taken exactly."""

import operator
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from q8codec.codec.arrays import Array, as_array, form_of
from q8codec.codec.runs import index_text, recast_run
from q8codec.errors import DataError
from q8codec.formats.floats import FLOAT32

Number: TypeAlias = float | str | Decimal | Fraction

LARGEST = 1e150  # sums of squares stay finite below this
_LEAST_EXPONENT = -400  # below any float; 1e-999999999 as a fraction would fill the memory


def exactly(number: Number, role: str) -> Fraction:
    """A float stands for its shortest decimal, which is what was typed: 0.05 is 1/20."""
    if isinstance(number, Fraction):
        return number
    try:
        decimal = Decimal(str(number).replace("\N{MINUS SIGN}", "-"))
        if abs(decimal) < LARGEST and decimal.adjusted() > _LEAST_EXPONENT:
            return Fraction(decimal)
    except ArithmeticError:
        pass
    raise DataError(f"{role} must be a finite decimal number such as -0.15, not {number!r}")


def whole(number: Any, role: str, least: int) -> int:
    if not hasattr(number, "__index__") or number < least:
        raise DataError(f"{role} must be a whole number of at least {least}, not {number!r}")
    return operator.index(number)


def as_floats(values: Any) -> Array:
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


def as_matrix(values: Any) -> Array:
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
