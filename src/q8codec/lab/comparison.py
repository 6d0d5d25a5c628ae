"""`compare`: the error and cost of schemes over a whole tensor, beside the real GGML types."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from q8codec.codec.array_types import Values
from q8codec.codec.arrays import Array
from q8codec.codec.comparing import ErrorFigures
from q8codec.codec.decoding import decode
from q8codec.codec.encoding import encode
from q8codec.codec.threads import run_tasks
from q8codec.errors import DataError
from q8codec.formats.q8_0.decode import q8_0
from q8codec.judging.checking import check
from q8codec.lab.costs import Storage, block_storage, storage
from q8codec.lab.ggml_types import GgmlType, types_named
from q8codec.lab.grid import Rounded
from q8codec.lab.groups import Groups, Tile, tiles, workers_for_schemes
from q8codec.lab.inputs import as_floats, as_matrix, whole
from q8codec.lab.norms import decibels, norm
from q8codec.lab.scheme import GRANULARITIES, MAPPINGS, Granularity, Scheme


@dataclass(frozen=True)
class Result(ErrorFigures):
    """What one scheme or GGML type does to a whole tensor: its `ErrorFigures`, and these.

    Attributes:
        name: The scheme's name, or the type's, such as "Q8_0".
        scheme: The scheme, or None for a GGML type, which the codec computes.
        clamped: How many values lay beyond the end codes.
        storage: What the codes and scales cost to store.

    Example:
        >>> q8codec.lab.compare(np.linspace(-1, 1, 64))[-1]
        <Q8_0: max error 0.0039, RMSE 0.00225, SNR 48.3 dB, 0 clamped, 8.50 bits per weight>
    """

    name: str
    scheme: Scheme | None
    clamped: int
    storage: Storage

    def __repr__(self) -> str:
        cost = f"{self.storage.bits_per_weight:.2f} bits per weight"
        return f"<{self.name}: {super().__repr__()}, {self.clamped:,} clamped, {cost}>"


class _Errors(NamedTuple):
    largest: float
    norm: float
    clamped: int

    @classmethod
    def of(cls, errors: Array, clamped: int = 0) -> "_Errors":
        return cls(float(max(errors.max(), -errors.min())), norm(errors), clamped)

    @classmethod
    def joined(cls, parts: Iterable["_Errors"]) -> "_Errors":
        largest, norms, clamped = zip(*parts, strict=True)
        return cls(max(largest), math.hypot(*norms), sum(clamped))


class _TileFigures(NamedTuple):
    size: int
    mean: float
    spread: float  # the norm of the values' distances from `mean`
    errors: list[_Errors]  # of each scheme


def default_granularities(rows: int) -> tuple[Granularity, ...]:
    """In a single row, "row" is the tensor again and "column" a scale for each value."""
    return GRANULARITIES if rows > 1 else ("tensor", "block")


def default_schemes(rows: int = 2) -> list[Scheme]:
    """List the schemes that `compare` uses by default.

    Args:
        rows: How many rows the values have. A single row gets no scheme per row or per column.

    Returns:
        An 8-bit scheme for each granularity and mapping.

    Raises:
        DataError: `rows` is not a whole number above 0.

    Example:
        >>> [scheme.name for scheme in q8codec.lab.default_schemes()[:2]]
        ['8-bit symmetric per tensor', '8-bit offset per tensor']
    """
    granularities = default_granularities(whole(rows, "rows", 1))
    return [Scheme(granularity=g, mapping=m) for g in granularities for m in MAPPINGS]


def _measure_q8_0(array: Array) -> Result:
    packed = encode(array, pad=True)
    if array.dtype == np.float32:
        report = check(array, packed)
        figures = report.max_error, report.rmse, report.snr_db
    else:  # `check` would round the values to float32 first, and leave that part of the error out
        errors = _Errors.of(decode(packed, array.shape) - array)
        rmse = errors.norm / math.sqrt(array.size)
        figures = errors.largest, rmse, decibels(norm(array), errors.norm)
    cost = block_storage(array.size, packed.size // q8_0.block_bytes, q8_0, bits=8)
    return Result(*figures, "Q8_0", None, 0, cost)


def _errors_of_type(type: GgmlType, array: Array) -> _Errors:
    matrix, format = array.reshape(-1, array.shape[-1]), type.format
    blocks = type.encode(array).reshape(len(matrix), -1, format.block_bytes)

    def measure_tile(tile: Tile) -> _Errors:
        (rows, columns), x = tile, matrix[tile].astype(float)
        first, end = (column // format.block_values for column in (columns.start, columns.stop))
        packed = blocks[rows, first:end].reshape(len(x), -1)
        clamped = int(np.count_nonzero(type.clamped(x, packed)))
        x -= type.decode(packed)
        return _Errors.of(x, clamped)

    parts: list[_Errors] = []
    run_tasks(measure_tile, tiles(matrix.shape), workers_for_schemes(matrix, 1), parts.append)
    return _Errors.joined(parts)


class Comparison:
    """The results, with the matrix and its groups for the views that look closer.

    With `if_possible`, a type that cannot hold the values is no error: `left_out` says why.
    """

    def __init__(
        self,
        values: Values,
        schemes: Iterable[Scheme] | None = None,
        types: Iterable[str] = (),
        *,
        if_possible: bool = False,
    ) -> None:
        array = np.atleast_1d(as_floats(values))
        self.shape, self.matrix = array.shape, as_matrix(array)
        self.schemes = default_schemes(len(self.matrix)) if schemes is None else list(schemes)
        # The GGML types come first, because they may refuse the values.
        q8_0_result = _measure_q8_0(array)
        by_type: dict[GgmlType, _Errors] = {}
        self.left_out: dict[str, str] = {}
        for type in types_named(types):
            try:
                by_type[type] = _errors_of_type(type, array)
            except DataError as error:
                if not if_possible:
                    raise DataError(f"{type.name} cannot hold these values: {error}") from None
                self.left_out[type.name] = str(error)
        self.types = list(by_type)

        alike = {Groups.key(scheme): scheme for scheme in self.schemes}
        shared = {key: Groups(self.matrix, scheme) for key, scheme in alike.items()}
        self.groups = {scheme: shared[Groups.key(scheme)] for scheme in self.schemes}

        parts: list[_TileFigures] = []
        workers = workers_for_schemes(self.matrix, len(self.schemes))
        run_tasks(self._measure_tile, tiles(self.matrix.shape), workers, parts.append)
        self.mean = sum(part.mean * (part.size / array.size) for part in parts)
        spreads = (
            math.hypot(part.spread, (part.mean - self.mean) * math.sqrt(part.size))
            for part in parts
        )
        self.deviation = math.hypot(*spreads) / math.sqrt(array.size)

        by_scheme = map(_Errors.joined, zip(*(part.errors for part in parts), strict=True))
        self.results = [
            self._result(scheme.name, scheme, errors, storage(self.shape, scheme))
            for scheme, errors in zip(self.schemes, by_scheme, strict=True)
        ]
        for type, errors in by_type.items():
            blocks = array.size // type.format.block_values
            cost = block_storage(array.size, blocks, type.format, type.bits, type.minimum_bytes)
            self.results.append(self._result(type.name, None, errors, cost))
        self.results.append(q8_0_result)

    def notes(self) -> list[str]:
        """One for each reason why types were left out."""
        names_by_reason: dict[str, list[str]] = {}
        for name, reason in self.left_out.items():
            names_by_reason.setdefault(reason, []).append(name)
        return [f"left out {', '.join(names)}: {why}" for why, names in names_by_reason.items()]

    def _result(self, name: str, scheme: Scheme | None, errors: _Errors, cost: Storage) -> Result:
        rmse = errors.norm / math.sqrt(self.matrix.size)
        snr_db = decibels(math.hypot(self.mean, self.deviation), rmse)
        return Result(errors.largest, rmse, snr_db, name, scheme, errors.clamped, cost)

    def _measure_tile(self, tile: Tile) -> _TileFigures:
        x, errors = self.matrix[tile].astype(float), []
        room = Rounded.room_for(x)
        for scheme in self.schemes:
            _, back, clamped = self.groups[scheme].grid_over(scheme, tile).quantize(x, room)
            back -= x
            errors.append(_Errors.of(back, int(np.count_nonzero(clamped))))
        mean = float(x.mean())
        x -= mean
        return _TileFigures(x.size, mean, norm(x), errors)


def compare(
    values: Values, schemes: Iterable[Scheme] | None = None, *, types: Iterable[str] = ()
) -> list[Result]:
    """Measure the error and the size of each scheme on these values, and of real Q8_0.

    Args:
        values: Real numbers of any shape. The last axis gives the columns, and all others the rows.
        schemes: The schemes to measure. By default, those of `default_schemes`.
        types: More GGML types to measure, such as "Q4_K": Q4_0 to Q5_1, K-quants and IQ4.

    Returns:
        A result for each scheme, then for each type, and last one for Q8_0.

    Raises:
        DataError: There are no values, or one is not finite or is too large for Q8_0. Or a type
            is unknown, or cannot hold the values, as when the rows are not whole blocks of it.

    Example:
        >>> x = np.random.default_rng(0).standard_normal((64, 64))
        >>> results = q8codec.lab.compare(x, [q8codec.lab.Scheme(bits=4, granularity="row")])
        >>> [(result.name, round(result.snr_db)) for result in results]
        [('4-bit symmetric per row', 19), ('Q8_0', 46)]
        >>> [result.name for result in q8codec.lab.compare(x, [], types=["Q4_0", "Q4_1"])]
        ['Q4_0', 'Q4_1', 'Q8_0']
    """
    return Comparison(values, schemes, types).results
