"""`apply`: one scheme on one array, with everything that it makes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from q8codec.codec.array_types import Values
from q8codec.codec.arrays import Array, as_array
from q8codec.codec.threads import run_tasks
from q8codec.errors import DataError
from q8codec.lab.groups import Groups, Tile, tiles, workers_for_schemes
from q8codec.lab.inputs import as_floats, as_matrix
from q8codec.lab.scheme import Scheme


class Quantized(NamedTuple):
    """Everything that a scheme makes of an array.

    Attributes:
        codes: Each value's code, in the input's shape.
        values: The values that the codes stand for, in the input's shape.
        clamped: Whether each value lay beyond the end codes, in the input's shape.
        scales: Each group's scale, in the shape (groups down, groups across).
        zero_points: Each group's zero point under the zero-point mapping, or else None. They are
            whole numbers held as floats, because a free one can be too large for int64.
        minimums: Each group's minimum under the offset mapping, or else None.

    Example:
        >>> q8codec.lab.apply(np.ones((4, 64)), q8codec.lab.Scheme(granularity="block"))
        <Quantized: shape (4, 64), 8 scales, 0 clamped>
    """

    codes: NDArray[np.int32]
    values: NDArray[np.float64]
    clamped: NDArray[np.bool_]
    scales: NDArray[np.float64]
    zero_points: NDArray[np.float64] | None
    minimums: NDArray[np.float64] | None

    def __repr__(self) -> str:
        scales = f"{self.scales.size:,} scale{'s' * (self.scales.size != 1)}"
        return f"<Quantized: shape {self.codes.shape}, {scales}, {self.clamped.sum():,} clamped>"


def apply(values: Values, scheme: Scheme) -> Quantized:
    """Quantize an array with one scheme, in float64.

    Args:
        values: Real numbers of any shape. The last axis gives the columns, and all others the rows.
        scheme: The quantizer.

    Returns:
        The codes, the values that they stand for, and each group's scale.

    Raises:
        DataError: There are no values, or one is not finite or has a magnitude of 1e150 or more.

    Example:
        >>> result = q8codec.lab.apply([-7, 0.4, 3.6], q8codec.lab.Scheme(bits=4))
        >>> result.codes.tolist(), result.values.tolist()
        ([-7, 0, 4], [-7.0, 0.0, 4.0])
    """
    array = as_floats(values)
    matrix = as_matrix(array)
    groups = Groups(matrix, scheme)
    codes, back, clamped = (np.empty(matrix.shape, dtype) for dtype in (np.int32, float, bool))

    def fill(tile: Tile) -> None:
        grid = groups.grid_over(scheme, tile)
        codes[tile], back[tile], clamped[tile] = grid.quantize(matrix[tile].astype(float))

    run_tasks(fill, tiles(matrix.shape), workers_for_schemes(matrix, 1))
    grid = groups.grid(scheme)
    zero_points = grid.zero if scheme.mapping == "zero-point" else None
    shaped = codes.reshape(array.shape), back.reshape(array.shape), clamped.reshape(array.shape)
    return Quantized(*shaped, grid.scale, zero_points, grid.origin)


class Collision(NamedTuple):
    """The values that share one code.

    Attributes:
        code: The code.
        distinct: How many different values have it.
        low: The least of them.
        high: The greatest of them.

    Example:
        >>> q8codec.lab.collisions([0.1, 0.2], [0, 0])
        [Collision(code=0, distinct=2, low=0.1, high=0.2)]
    """

    code: int
    distinct: int
    low: float
    high: float


def largest_first(codes: Array, distinct: Array, lows: Array, highs: Array) -> list[Collision]:
    order = np.argsort(-distinct, kind="stable")
    columns = (column[order].tolist() for column in (codes, distinct, lows, highs))
    return list(map(Collision, *columns))


def collisions(values: Values, codes: Values) -> list[Collision]:
    """Count the distinct values that share each code.

    Args:
        values: The values of one group. Codes of different groups do not compare.
        codes: The code of each value.

    Returns:
        An entry for each code in use, with the most crowded first.

    Raises:
        DataError: There are no values, one is not finite, or the codes differ in number.

    Example:
        >>> found = q8codec.lab.collisions([5, 1, 1, 2], [2, 0, 0, 0])
        >>> [(collision.code, collision.distinct) for collision in found]
        [(0, 2), (2, 1)]
    """
    flat, flat_codes = as_matrix(values).ravel(), as_array(codes, "codes").ravel()
    if flat.size != flat_codes.size:
        raise DataError(f"there are {flat.size:,} values but {flat_codes.size:,} codes")
    order = np.lexsort((flat, flat_codes))
    flat, flat_codes = flat[order], flat_codes[order]
    used, starts = np.unique(flat_codes, return_index=True)
    is_new = np.concatenate([[True], flat[1:] != flat[:-1]])
    is_new[starts] = True
    distinct, highs = np.add.reduceat(is_new, starts), np.maximum.reduceat(flat, starts)
    return largest_first(used, distinct, flat[starts], highs)
