"""How far one run of floats is from another, and the figures that sum it up."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.formats.compare import GROUP, sum_errors
from q8codec.formats.floats import Float

_TINY_SUM = 1e-24


def signal_to_noise_db(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    ratio = signal / noise
    return 10 * math.log10(ratio) if ratio > 0 else -math.inf


@dataclass(frozen=True)
class ErrorFigures:
    """The error of some values against those that they stand for.

    Attributes:
        max_error: The largest absolute error.
        rmse: The root of the mean squared error.
        snr_db: The sum of the squared originals over that of the squared errors, in decibels.
            It is infinite if there is no error, and 0 for values that were replaced by zeros.

    Example:
        >>> a, b = "fixtures/models/tiny-f16.gguf", "fixtures/models/tiny-q8.gguf"
        >>> q8codec.diff_models(a, b).total
        max error 0.000..., RMSE 0.000..., SNR 45.4 dB
    """

    max_error: float
    rmse: float
    snr_db: float

    def __repr__(self) -> str:
        return f"max error {self.max_error:.3g}, RMSE {self.rmse:.3g}, SNR {self.snr_db:.1f} dB"


@dataclass(slots=True)
class ErrorSums:
    """Sums over some number of values, which `add` extends to more."""

    count: int = 0
    signal: float = 0.0  # the squares of the originals
    noise: float = 0.0  # the squares of the errors
    max_error: float = 0.0

    def add(self, more: "ErrorSums") -> None:
        """An error that is NaN counts as infinite, so that no comparison can overlook it."""
        is_finite = math.isfinite(more.max_error)
        self.count += more.count
        self.signal += more.signal
        self.noise += more.noise if is_finite else math.inf
        self.max_error = max(self.max_error, more.max_error if is_finite else math.inf)

    def figures(self, padding: int = 0) -> ErrorFigures:
        """`padding` is how many of the values only filled rows to whole blocks."""
        rmse = math.sqrt(self.noise / max(self.count - padding, 1))
        return ErrorFigures(self.max_error, rmse, signal_to_noise_db(self.signal, self.noise))


class FloatRun(NamedTuple):
    """A contiguous array of one dimension, and the format of its values."""

    values: Array
    form: Float


def _fits_float32(sums: ErrorSums) -> bool:
    """Whether no square overflowed, and those that underflowed were too small to matter."""
    is_tiny = sums.max_error and min(sums.signal, sums.noise) < _TINY_SUM
    return math.isfinite(sums.signal + sums.noise) and not is_tiny


def compare_runs(source: FloatRun, stored: FloatRun) -> ErrorSums:
    count = source.values.size
    for values, form in (source, stored):
        if values.nbytes != count * form.size or not values.flags.c_contiguous:
            raise ValueError(f"both runs must be {count} contiguous values")
    sums, max_error = np.empty((-(-count // GROUP), 2)), np.empty(1, np.float32)
    for wide in (False, True):
        compiled = sum_errors.variant(source_form=source.form, stored_form=stored.form, wide=wide)
        compiled(source.values, stored.values, sums, max_error, count)
        signal, noise = sums.sum(axis=0).tolist()
        if _fits_float32(total := ErrorSums(count, signal, noise, max_error.item())):
            break
    return total


def same_bytes(a: Array, b: Array) -> bool:
    if a.size % 8 == 0:
        a, b = a.view(np.uint64), b.view(np.uint64)
    return bool((a == b).all())
