"""How a matrix falls into groups that share a scale, and each group's range."""

from collections.abc import Callable, Iterator

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.threads import thread_count
from q8codec.lab.grid import Grid
from q8codec.lab.scheme import Scheme

Tile = tuple[slice, slice]  # the rows and columns of a box in a matrix

_SCHEME_COST = 8  # for thread_count
_TILE_VALUES = 1 << 17  # with fewer, threads spend their time queueing for the GIL


def tiles(shape: tuple[int, ...]) -> Iterator[Tile]:
    """Cut a matrix into boxes that are small enough to work on in the cache."""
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
    """The group that holds this cell."""
    sides = zip(cell, group_shape(scheme, shape), shape, strict=True)
    rows, columns = (slice(i // n * n, min(i // n * n + n, end)) for i, n, end in sides)
    return rows, columns


def range_of_groups(groups: Array, scheme: Scheme) -> tuple[Array, Array]:
    """`groups` has the shape (groups down, rows in one, groups across, columns in one)."""
    if scheme.percentile is None:
        return groups.min((1, 3)), groups.max((1, 3))
    down, _, across, _ = groups.shape
    ordered = groups.swapaxes(1, 2).copy().reshape(down, across, -1)
    ordered.sort()
    return range_of_sorted(ordered, scheme)


def range_of_sorted(groups: Array, scheme: Scheme) -> tuple[Array, Array]:
    """Each group's values lie in order along the last axis."""
    low, high, size = groups[..., 0], groups[..., -1], groups.shape[-1]
    if scheme.percentile is None:
        return low, high

    def value(rank: int) -> Array:
        return groups[..., rank]

    def magnitude(rank: int) -> Array:
        # The rank + 1 least magnitudes are neighbours: take the stretch that reaches least far.
        return np.asarray(np.maximum(-groups[..., : size - rank], groups[..., rank:]).min(-1))

    def percentile(percent: float, of_rank: Callable[[int], Array]) -> Array:
        rank, fraction = divmod(percent / 100 * (size - 1), 1)
        below = of_rank(int(rank)).astype(float)
        return below + (of_rank(int(rank) + 1) - below) * fraction if fraction else below

    if scheme.mapping == "symmetric":
        top = percentile(scheme.percentile, magnitude)
        bottom = -top
    else:
        tail = (100 - scheme.percentile) / 2
        bottom, top = percentile(tail, value), percentile(100 - tail, value)
    # Where the percentile leaves no range, as in a group of mostly zeros, nothing is clipped.
    return np.where(bottom < top, bottom, low), np.where(bottom < top, top, high)


class Groups:
    """The ranges of a matrix's groups. Schemes with the same `key` can share one."""

    def __init__(self, matrix: Array, scheme: Scheme) -> None:
        self.height, self.width = group_shape(scheme, matrix.shape)
        rows, columns = matrix.shape
        full = columns // self.width * self.width
        parts = [matrix[:, :full].reshape(rows // self.height, self.height, -1, self.width)]
        if full < columns:  # each row ends in a short block
            parts.append(matrix[:, None, None, full:])
        ranges = [range_of_groups(part, scheme) for part in parts]
        self.low, self.high = (np.hstack(ends) for ends in zip(*ranges, strict=True))

    @staticmethod
    def key(scheme: Scheme) -> object:
        clipping = scheme.percentile and (scheme.percentile, scheme.mapping == "symmetric")
        return scheme.granularity, scheme.block_size, clipping

    def grid(self, scheme: Scheme, groups: Tile = (slice(None), slice(None))) -> Grid:
        """With an item for each group."""
        return Grid.of_groups(scheme, self.low[groups], self.high[groups])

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
