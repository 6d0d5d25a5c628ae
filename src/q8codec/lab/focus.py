"""Codes compare only within a group, so closer views take the one with the largest magnitude."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.formats.q8_0.layout import BLOCK_VALUES
from q8codec.lab.comparison import Result
from q8codec.lab.ggml_types import TYPES, GgmlType, StoredGroup
from q8codec.lab.grid import Grid, Q8Grid, Rounded
from q8codec.lab.groups import Tile, group_around, range_of_sorted
from q8codec.lab.inputs import Number
from q8codec.lab.norms import norm
from q8codec.lab.quantizer import collisions
from q8codec.lab.scheme import Scheme
from q8codec.lab.sorted_group import GroupFigures, SortedGroup
from q8codec.lab.tracing import Trace, trace_on, trace_q8_0, trace_stored

Quantizer: TypeAlias = Scheme | GgmlType | None  # None stands for Q8_0


def quantizer_of(result: Result) -> Quantizer:
    return result.scheme or TYPES.get(result.name)


def _grouping(quantizer: Quantizer) -> Scheme:
    """A scheme with the same groups."""
    if isinstance(quantizer, Scheme):
        return quantizer
    size = quantizer.group_values if quantizer else BLOCK_VALUES
    return Scheme(granularity="block", block_size=size)


class Focus:
    """The group around the largest magnitude, under any scheme, Q8_0, or one of `types`."""

    def __init__(self, matrix: Array, types: Iterable[GgmlType] = ()) -> None:
        self.matrix = matrix
        position = max(matrix.argmax(), matrix.argmin(), key=lambda i: abs(matrix.flat[i]))
        row, column = divmod(int(position), matrix.shape[1])
        self.cell = row, column
        self.largest = float(matrix[self.cell])
        self.q8_0_grid = Q8Grid(abs(self.largest))
        self._groups: dict[str, SortedGroup] = {}
        self.stored = {type: self._stored_group(type) for type in types}

    def _tile(self, quantizer: Quantizer) -> Tile:
        return group_around(_grouping(quantizer), self.matrix.shape, self.cell)

    def _stored_group(self, type: GgmlType) -> StoredGroup:
        (row, columns), size = self._tile(type), type.format.block_values
        left = columns.start // size * size
        block = self.matrix[row, left : left + size].astype(float)
        rounded, levels = type.quantize(block)
        in_order = columns.start - left + np.argsort(self.matrix[row, columns][0])
        members = Rounded(*(array[0, in_order] for array in rounded))
        return StoredGroup(block[0, in_order], members, levels[0, in_order[0]])

    def describe(self, quantizer: Quantizer) -> str:
        rows, columns = self._tile(quantizer)
        return {
            "tensor": "the whole tensor",
            "row": f"row {rows.start}",
            "column": f"column {columns.start}",
            "block": f"row {rows.start}, columns {columns.start} to {columns.stop - 1}",
        }[_grouping(quantizer).granularity]

    def group(self, quantizer: Quantizer) -> SortedGroup:
        if (where := self.describe(quantizer)) not in self._groups:
            self._groups[where] = SortedGroup(np.sort(self.matrix[self._tile(quantizer)], None))
        return self._groups[where]

    def sort_in_place(self, schemes: Iterable[Scheme]) -> None:
        """Sort these schemes' groups with no copy of the whole matrix, which loses its order."""
        whole_tensor = None
        for quantizer in (*schemes, *self.stored, None):
            if _grouping(quantizer).granularity == "tensor":
                whole_tensor = self.describe(quantizer)
            else:
                self.group(quantizer)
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

    def figures(self, quantizer: Quantizer) -> GroupFigures:
        if not isinstance(quantizer, GgmlType):
            return self.group(quantizer).measure(self.grid(quantizer))
        values, (codes, back, clamped), _ = self.stored[quantizer]
        rmse = norm(back - values) / values.size**0.5
        return GroupFigures(rmse, int(clamped.sum()), collisions(values, codes))

    def trace(self, value: Number, quantizer: Quantizer) -> Trace:
        if quantizer is None:
            return trace_q8_0(self.q8_0_grid, value)
        if isinstance(quantizer, GgmlType):
            return trace_stored(self.stored[quantizer], value)
        return trace_on(self.exact_grid(quantizer), value)
