"""How a matrix falls into groups that share a scale, and each group's range."""

from collections.abc import Iterator

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.threads import thread_count
from q8codec.lab.grid import Grid
from q8codec.lab.scheme import Scheme

Tile = tuple[slice, slice]

_SCHEME_COST = 8  # for thread_count
_TILE_VALUES = 1 << 17  # with fewer, threads spend their time queueing for the GIL


def tiles(shape: tuple[int, ...]) -> Iterator[Tile]:
    rows, columns = shape
    width = min(columns, _TILE_VALUES)
    height = _TILE_VALUES // width
    for top in range(0, rows, height):
        for left in range(0, columns, width):
            yield slice(top, min(top + height, rows)), slice(left, min(left + width, columns))


def workers_for_schemes(matrix: Array, schemes: int) -> int:
    return thread_count(None, matrix.size * schemes * _SCHEME_COST)


def group_shape(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, int]:
    rows, columns = shape
    return {
        "tensor": (rows, columns),
        "row": (1, columns),
        "column": (rows, 1),
        "block": (1, min(scheme.block_size, columns)),
    }[scheme.granularity]


def group_around(scheme: Scheme, shape: tuple[int, ...], cell: tuple[int, int]) -> Tile:
    sides = zip(cell, group_shape(scheme, shape), shape, strict=True)
    rows, columns = (slice(i // n * n, min(i // n * n + n, end)) for i, n, end in sides)
    return rows, columns


def ranges_of(groups: Array, scheme: Scheme) -> tuple[Array, Array]:
    """`groups` has the shape (groups down, rows in one, groups across, columns in one)."""
    within = (1, 3)
    low, high = groups.min(within), groups.max(within)
    if scheme.percentile is None:
        return low, high
    if scheme.mapping == "symmetric":
        top = np.percentile(abs(groups), [scheme.percentile], within, overwrite_input=True)[0]
        bottom = -top
    else:
        tail = (100 - scheme.percentile) / 2
        bottom, top = np.percentile(groups, [tail, 100 - tail], within)
    # Where the percentile leaves no range, as in a group of mostly zeros, nothing is clipped.
    return np.where(bottom < top, bottom, low), np.where(bottom < top, top, high)


class Groups:
    """The ranges of a matrix's groups. Schemes with the same `key` can share one."""

    def __init__(self, matrix: Array, scheme: Scheme) -> None:
        self.height, self.width = group_shape(scheme, matrix.shape)
        rows, columns = matrix.shape
        whole = columns // self.width * self.width
        parts = [matrix[:, :whole].reshape(rows // self.height, self.height, -1, self.width)]
        if whole < columns:
            parts.append(matrix[:, None, None, whole:])
        ranges = [ranges_of(part, scheme) for part in parts]
        self.low, self.high = (np.hstack(ends) for ends in zip(*ranges, strict=True))

    @staticmethod
    def key(scheme: Scheme) -> object:
        clipping = scheme.percentile and (scheme.percentile, scheme.mapping == "symmetric")
        return scheme.granularity, scheme.block_size, clipping

    def grid(self, scheme: Scheme, groups: Tile = (slice(None), slice(None))) -> Grid:
        """With an item for each group."""
        low, high = self.low[groups], self.high[groups]
        if scheme.range is None:
            return Grid.spanning(scheme, low.astype(float), high.astype(float))
        return Grid.of_given_range(scheme).map(
            lambda exact: np.full(low.shape, float(exact.item()))
        )

    def grid_over(self, scheme: Scheme, tile: Tile) -> Grid:
        """With arrays that broadcast over the tile's values."""
        sides = zip(tile, (self.height, self.width), strict=True)
        rows, columns = (slice(side.start // n, -(-side.stop // n)) for side, n in sides)
        grid = self.grid(scheme, (rows, columns))
        if self.width == 1 or grid.scale.shape[1] == 1:
            return grid
        edges = np.arange(columns.start, columns.stop + 1) * self.width
        counts = np.diff(edges.clip(tile[1].start, tile[1].stop))
        return grid.map(lambda array: array.repeat(counts, axis=1))
