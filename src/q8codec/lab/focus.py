"""Codes compare only within a group, so closer views take the one with the largest magnitude."""

from collections.abc import Iterable

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.lab.grid import Grid, Q8Grid
from q8codec.lab.groups import Tile, group_around, range_of_sorted
from q8codec.lab.inputs import Number
from q8codec.lab.scheme import Scheme
from q8codec.lab.sorted_group import GroupFigures, SortedGroup
from q8codec.lab.tracing import Trace, trace_on, trace_q8_0

_Q8_0_GROUPS = Scheme(granularity="block")


class Focus:
    """Methods take a result's scheme, where None stands for Q8_0."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix
        position = max(matrix.argmax(), matrix.argmin(), key=lambda i: abs(matrix.flat[i]))
        row, column = divmod(int(position), matrix.shape[1])
        self.cell = row, column
        self.largest = float(matrix[self.cell])
        self.q8_0_grid = Q8Grid(abs(self.largest))
        self._groups: dict[str, SortedGroup] = {}

    def _tile(self, scheme: Scheme | None) -> Tile:
        return group_around(scheme or _Q8_0_GROUPS, self.matrix.shape, self.cell)

    def describe(self, scheme: Scheme | None) -> str:
        rows, columns = self._tile(scheme)
        return {
            "tensor": "the whole tensor",
            "row": f"row {rows.start}",
            "column": f"column {columns.start}",
            "block": f"row {rows.start}, columns {columns.start} to {columns.stop - 1}",
        }[(scheme or _Q8_0_GROUPS).granularity]

    def group(self, scheme: Scheme | None) -> SortedGroup:
        if (where := self.describe(scheme)) not in self._groups:
            self._groups[where] = SortedGroup(np.sort(self.matrix[self._tile(scheme)], axis=None))
        return self._groups[where]

    def sort_in_place(self, schemes: Iterable[Scheme]) -> None:
        """Sort these schemes' groups with no copy of the whole matrix, which loses its order."""
        whole_tensor = None
        for scheme in (*schemes, _Q8_0_GROUPS):
            if scheme.granularity == "tensor":
                whole_tensor = self.describe(scheme)
            else:
                self.group(scheme)
        if whole_tensor:
            values = self.matrix.ravel("K")
            values.sort()
            self._groups[whole_tensor] = SortedGroup(values)

    def grid(self, scheme: Scheme | None) -> Grid | Q8Grid:
        if scheme is None:
            return self.q8_0_grid
        return Grid.of_groups(scheme, *range_of_sorted(self.group(scheme).values[None], scheme))

    def exact_grid(self, scheme: Scheme) -> Grid:
        return Grid.exact(scheme, *range_of_sorted(self.group(scheme).values[None], scheme))

    def figures(self, scheme: Scheme | None) -> GroupFigures:
        return self.group(scheme).measure(self.grid(scheme))

    def trace(self, value: Number, scheme: Scheme | None) -> Trace:
        if scheme is None:
            return trace_q8_0(self.q8_0_grid, value)
        return trace_on(self.exact_grid(scheme), value)
