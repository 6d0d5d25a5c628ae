"""The checks of a tensor that should hold its source's very values."""

from contextlib import suppress

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.comparing import same_bytes
from q8codec.codec.runs import index_text, recast_run, widened
from q8codec.errors import DataError, naming
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.types import BF16, F16, F32, TensorType
from q8codec.files.walk import Scratch
from q8codec.formats.floats import FLOAT32
from q8codec.verify.report import TensorReport
from q8codec.verify.tensors.check import (
    IN_THE_SOURCE,
    TensorCheck,
    as_numbers,
    read_finite,
    report_on,
)
from q8codec.writing.plan import PlannedTensor

_ERROR_OF_SUMS = 2.0**-18  # of the largest value nearby


class SameBytes(TensorCheck[bool]):
    """A copy of the source, or the source rounded to a float type. A piece is equal, or close."""

    _is_equal = True

    def examine(self, piece: Piece, scratch: Scratch) -> bool:
        tensor, kind = self.tensor, self.tensor.type
        data = read_finite(tensor, piece, scratch)
        planned = PlannedTensor(tensor.name, kind, self.source)
        with naming(IN_THE_SOURCE):
            expected = planned.produce(piece, scratch.take, tensor.big_endian)
        if not same_bytes(data, expected):
            block = int((data != expected).argmax()) // (kind.block_bytes or 1)
            raise self._differs_at(piece.first + block * kind.block_values)
        return True

    def _differs_at(self, position: int) -> DataError:
        is_sized = self.tensor.type.block_bytes
        place = index_text(position, self.tensor.shape) if is_sized else f"byte {position}"
        return DataError(f"differs from the source at {place}")

    def add(self, piece: Piece, finding: bool) -> None:
        self._is_equal &= finding

    def verdict(self) -> TensorReport:
        return report_on(self.tensor, "equal" if self._is_equal else "close")


class SameNumbers(SameBytes):
    """The source's numbers in any other plain type, exactly or within a relative tolerance."""

    def __init__(self, tensor: StoredTensor, source: StoredTensor, tolerance: float) -> None:
        super().__init__(tensor, source)
        self._tolerance = tolerance

    def examine(self, piece: Piece, scratch: Scratch) -> bool:
        stored = as_numbers(self.tensor, read_finite(self.tensor, piece, scratch), piece)
        with naming(IN_THE_SOURCE):
            source = as_numbers(self.source, self.source.read(piece, scratch.take), piece)
        allowed = equal = stored == source
        if self._tolerance:
            allowed = np.isclose(stored, source, rtol=self._tolerance, atol=0)
        if not allowed.all():
            raise self._differs_at(piece.first + int(allowed.argmin()))
        return bool(equal.all())


def _rounded(values: Array, *kinds: TensorType) -> Array:
    """To each of these float types in turn."""
    for kind in kinds:
        narrow, form = np.empty(values.size, kind.dtype), kind.form or FLOAT32
        recast_run(values.astype(np.float32), FLOAT32, narrow, form, 0, values.shape)
        values = widened(narrow, form)
    return values


class SameMerge(SameBytes):
    """A float matrix of an adapter's merge, which may be PEFT's, and kept in 16 bits since.

    Its sums ran in another order, so it is a rounding of values that differ in their last bits.
    """

    def examine(self, piece: Piece, scratch: Scratch) -> bool:
        with suppress(DataError):
            return super().examine(piece, scratch)
        stored = as_numbers(self.tensor, read_finite(self.tensor, piece, scratch), piece)
        with naming(IN_THE_SOURCE):
            source = as_numbers(self.source, read_finite(self.source, piece, scratch), piece)
        slack, agreeing = _ERROR_OF_SUMS * np.abs(source).max(), 0
        for kept_in in (F32, BF16, F16):
            with suppress(DataError):  # a value is too large for F16
                least, kept, most = (
                    _rounded(values, kept_in, self.tensor.type)
                    for values in (source - slack, stored, source + slack)
                )
                allowed = (least <= stored) & (stored <= most) & (kept == stored)
                if allowed.all():
                    return False
                agreeing = max(agreeing, int(allowed.argmin()))
        raise self._differs_at(piece.first + agreeing)
