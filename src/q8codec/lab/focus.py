"""Codes compare only within a group, so closer views take the one with the largest magnitude."""

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.decoding import blocks
from q8codec.codec.encoding import encode
from q8codec.lab.comparison import Comparison
from q8codec.lab.groups import Tile, group_around
from q8codec.lab.numbers import Number
from q8codec.lab.quantizer import Collision, apply, collisions
from q8codec.lab.scheme import Scheme
from q8codec.lab.tracing import Trace, trace, trace_q8_0

Q8_0_GROUPS = Scheme(granularity="block")


class Focus:
    """Methods take a result's scheme, where None stands for Q8_0."""

    def __init__(self, comparison: Comparison) -> None:
        self.matrix = matrix = comparison.matrix
        position = max(matrix.argmax(), matrix.argmin(), key=lambda i: abs(matrix.flat[i]))
        row, column = divmod(int(position), matrix.shape[1])
        self.cell = row, column

    def tile(self, scheme: Scheme | None) -> Tile:
        return group_around(scheme or Q8_0_GROUPS, self.matrix.shape, self.cell)

    def values(self, scheme: Scheme | None) -> Array:
        return self.matrix[self.tile(scheme)]

    def describe(self, scheme: Scheme | None) -> str:
        rows, columns = self.tile(scheme)
        return {
            "tensor": "the whole tensor",
            "row": f"row {rows.start}",
            "column": f"column {columns.start}",
            "block": f"row {rows.start}, columns {columns.start} to {columns.stop - 1}",
        }[(scheme or Q8_0_GROUPS).granularity]

    def trace(self, value: Number, scheme: Scheme | None) -> Trace:
        group = self.values(scheme)
        return trace(value, scheme, group) if scheme else trace_q8_0(value, group)

    def collisions(self, scheme: Scheme | None) -> list[Collision]:
        group = self.values(scheme)
        if scheme:
            return collisions(group, apply(group, scheme).codes)
        return collisions(group, np.ravel(blocks(encode(group, pad=True))["codes"])[: group.size])
