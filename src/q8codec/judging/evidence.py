"""A few blocks kept from a check, so that its report can say later why they differ."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.runs import widened
from q8codec.formats.floats import Float
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_VALUES

if TYPE_CHECKING:
    from q8codec.judging.diagnosis import Diagnosis


class Evidence(NamedTuple):
    """Copies of some blocks of one run and of their source values, a row for each."""

    start: int  # the number of the run's first block
    rows: list[int]  # the blocks' numbers within the run
    values: Array
    form: Float
    packed: Array

    @property
    def floats(self) -> Array:
        return widened(self.values, self.form).astype(np.float32)

    def first(self, count: int) -> "Evidence":
        if count >= len(self.rows):
            return self
        values, packed = self.values[:count].copy(), self.packed[:count].copy()
        return Evidence(self.start, self.rows[:count], values, self.form, packed)


def copy_blocks(run: Array, form: Float, packed: Array, rows: list[int], start: int) -> Evidence:
    chosen = np.array(rows, np.intp)
    values = run.reshape(-1, BLOCK_VALUES).take(chosen, axis=0)
    blocks = packed.reshape(-1, BLOCK_BYTES).take(chosen, axis=0)
    return Evidence(start, rows, values, form, blocks)


def describe_block(evidence: Iterable[Evidence], number: int) -> str:
    """How one of the blocks that were kept differs from the reference's."""
    from q8codec.judging.diagnosis import describe_difference  # a sound file never needs it

    part = next(part for part in evidence if number - part.start in part.rows)
    row = part.rows.index(number - part.start)
    return describe_difference(part.floats[row], part.packed[row])


def diagnose_blocks(evidence: list[Evidence]) -> "Diagnosis":
    from q8codec.judging.diagnosis import diagnose

    values, packed = [part.floats for part in evidence], [part.packed for part in evidence]
    return diagnose(np.concatenate(values), np.concatenate(packed))
