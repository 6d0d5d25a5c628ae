"""`apply`: one scheme on one array, with everything that it makes."""

from typing import Any, NamedTuple

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.threads import run_tasks
from q8codec.errors import DataError
from q8codec.lab.groups import Groups, Tile, tiles, workers_for_schemes
from q8codec.lab.numbers import as_floats, as_matrix
from q8codec.lab.scheme import Scheme


class Quantized(NamedTuple):
    """The first three have the input's shape; the rest, (groups down, groups across)."""

    codes: Array
    values: Array  # decoded, in float64
    clamped: Array
    scales: Array
    zero_points: Array | None  # whole numbers, as floats: a free one can pass int64
    minimums: Array | None  # of the offset mapping


def apply(values: Any, scheme: Scheme) -> Quantized:
    array = as_floats(values)
    matrix = as_matrix(array)
    groups = Groups(matrix, scheme)
    codes, back, clamped = (np.empty(matrix.shape, dtype) for dtype in (np.int32, float, bool))

    def fill(tile: Tile) -> None:
        grid = groups.grid_over(scheme, tile)
        raw = grid.raw_codes(matrix[tile].astype(float))
        codes[tile] = grid.clamp(raw)
        back[tile], clamped[tile] = grid.back(codes[tile]), raw != codes[tile]

    run_tasks(fill, tiles(matrix.shape), workers_for_schemes(matrix, 1))
    grid = groups.grid(scheme)
    zero_points = grid.zero if scheme.mapping == "zero-point" else None
    shaped = codes.reshape(array.shape), back.reshape(array.shape), clamped.reshape(array.shape)
    return Quantized(*shaped, grid.scale, zero_points, grid.origin)


class Collision(NamedTuple):
    code: int
    distinct: int  # values that have this code
    low: float
    high: float


def collisions(values: Any, codes: Any) -> list[Collision]:
    """How many distinct values share each code, largest first. Meant for one group's values."""
    flat, flat_codes = as_matrix(values).ravel(), np.ravel(codes)
    if flat.size != flat_codes.size:
        raise DataError(f"there are {flat.size:,} values but {flat_codes.size:,} codes")
    order = np.lexsort((flat, flat_codes))
    flat, flat_codes = flat[order], flat_codes[order]
    used, starts = np.unique(flat_codes, return_index=True)
    is_new = np.concatenate([[True], flat[1:] != flat[:-1]])
    is_new[starts] = True
    columns = used, np.add.reduceat(is_new, starts), flat[starts], np.maximum.reduceat(flat, starts)
    found = map(Collision._make, zip(*(column.tolist() for column in columns), strict=True))
    return sorted(found, key=lambda collision: -collision.distinct)
