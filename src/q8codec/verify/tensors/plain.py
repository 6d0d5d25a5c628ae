"""The verifications of a tensor that should hold its source's very values, or has no source."""

import numpy as np

from q8codec.codec.comparing import same_bytes
from q8codec.errors import DataError, naming, placed
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.walk import Scratch
from q8codec.verify.report import TensorReport
from q8codec.verify.structure.holes import zero_probes
from q8codec.verify.tensors.examination import as_numbers
from q8codec.verify.tensors.verification import IN_THE_SOURCE, Verification, report_on
from q8codec.writing.plan import PlannedTensor

_BF16_STEP = 2.0**-7  # of a value
_ERROR_OF_SUMS = 2.0**-21  # of the largest value nearby


class Finite(Verification[list[int]]):
    """With no source: no NaN or infinity. It also notes where in the file to look for holes."""

    def __init__(self, tensor: StoredTensor) -> None:
        super().__init__(tensor, tensor)
        self.probes: list[int] = []

    def examine(self, piece: Piece, scratch: Scratch) -> list[int]:
        return zero_probes(self._read_finite(piece, scratch))

    def add(self, piece: Piece, finding: list[int]) -> None:
        if finding:
            start = self.tensor.offset + self.tensor.type.bytes_in(piece.first)
            self.probes += [start + offset for offset in finding]

    def verdict(self) -> TensorReport:
        return report_on(self.tensor, "finite")


class SameBytes(Verification[None]):
    """A copy of the source, or the source rounded to a float type."""

    def examine(self, piece: Piece, scratch: Scratch) -> None:
        tensor, kind = self.tensor, self.tensor.type
        data = self._read_finite(piece, scratch)
        planned = PlannedTensor(tensor.name, kind, self.source)
        try:
            expected = planned.produce(piece, scratch.take, tensor.big_endian)
        except DataError as error:
            raise placed(error, IN_THE_SOURCE) from None
        if not same_bytes(data, expected):
            block = int((data != expected).argmax()) // (kind.block_bytes or 1)
            raise self._differs_at(piece.first + block * kind.block_values)

    def verdict(self) -> TensorReport:
        return report_on(self.tensor, "equal")


class SameNumbers(Verification[bool]):
    """The source's numbers in any other plain type, exactly or within a relative tolerance."""

    def __init__(self, tensor: StoredTensor, source: StoredTensor, tolerance: float) -> None:
        super().__init__(tensor, source)
        self._tolerance, self._is_equal = tolerance, True

    def examine(self, piece: Piece, scratch: Scratch) -> bool:
        stored = as_numbers(self.tensor, self._read_finite(piece, scratch), piece)
        with naming(IN_THE_SOURCE):
            source = as_numbers(self.source, self.source.read(piece, scratch.take), piece)
        allowed = equal = stored == source
        if self._tolerance:
            allowed = np.isclose(stored, source, rtol=self._tolerance, atol=0)
        if not allowed.all():
            raise self._differs_at(piece.first + int(allowed.argmin()))
        return bool(equal.all())

    def add(self, piece: Piece, finding: bool) -> None:
        self._is_equal &= finding

    def verdict(self) -> TensorReport:
        return report_on(self.tensor, "equal" if self._is_equal else "close")


class SameMerge(Verification[bool]):
    """A float matrix of an adapter's merge, which may be PEFT's, and kept in BF16 since.

    Its sums ran in another order, and that shows where the base and the change nearly cancel.
    """

    def __init__(self, tensor: StoredTensor, source: StoredTensor) -> None:
        super().__init__(tensor, source)
        self._ours, self._is_equal = SameBytes(tensor, source), True

    def examine(self, piece: Piece, scratch: Scratch) -> bool:
        if not isinstance(self._ours.work(piece, scratch), DataError):
            return True
        stored = as_numbers(self.tensor, self._read_finite(piece, scratch), piece)
        with naming(IN_THE_SOURCE):
            data = self.source.read(piece, scratch.take)
            self.source.require_finite(data, piece.first)
        source = as_numbers(self.source, data, piece)
        slack = _ERROR_OF_SUMS * np.abs(source).max()
        if not (allowed := np.isclose(stored, source, rtol=_BF16_STEP, atol=slack)).all():
            raise self._differs_at(piece.first + int(allowed.argmin()))
        return False

    def add(self, piece: Piece, finding: bool) -> None:
        self._is_equal &= finding

    def verdict(self) -> TensorReport:
        return report_on(self.tensor, "equal" if self._is_equal else "close")
