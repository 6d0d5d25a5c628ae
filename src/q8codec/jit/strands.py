"""Strands: a sequence of numbers in each lane, so that scalar steps run on many at once."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Self

from q8codec.jit.program import Address, Program, Variable
from q8codec.jit.shuffles import transposed
from q8codec.jit.vector import F32, Kind, Vec

ITEM_BYTES = 4


@dataclass(frozen=True)
class Strands:
    """`length` vectors of 32-bit items in scratch. `strands[i]` is item i of every lane."""

    program: Program
    home: Address
    length: int
    lanes: int
    kind: Kind = F32

    @classmethod
    def empty(cls, program: Program, length: int, lanes: int, kind: Kind = F32) -> Self:
        return cls(program, program.scratch(length * lanes * ITEM_BYTES), length, lanes, kind)

    def another(self, kind: Kind = F32, length: int | None = None) -> Self:
        """Empty strands with as many lanes, and by default as many items."""
        return self.empty(self.program, length or self.length, self.lanes, kind)

    def address(self, item: Vec | int, lane: Vec | int = 0) -> Address:
        return self.home + item * (self.lanes * ITEM_BYTES) + lane * ITEM_BYTES

    def __getitem__(self, item: Vec | int) -> Vec:
        return self.address(item).load(self.kind, self.lanes)

    def __setitem__(self, item: Vec | int, value: Vec) -> None:
        self.address(item).store(value)

    def part(self, number: Vec | int, length: int) -> Self:
        """A view of one of the consecutive parts that have `length` items."""
        return replace(self, home=self.address(number * length), length=length)

    def loop(self) -> AbstractContextManager[Vec]:
        return self.program.loop(self.length)

    def unrolled(self, times: int) -> Iterator[Vec]:
        """`for i in unrolled(times)` is `with loop() as i`, with that many steps to a turn."""
        with self.program.loop(self.length, times) as first:
            yield from (first + step for step in range(times))

    def fill(self, item: Callable[[Vec], Vec]) -> Self:
        with self.loop() as i:
            self[i] = item(i)
        return self

    def map(self, function: Callable[[Vec], Vec]) -> Self:
        """New strands of floats."""
        return self.another().fill(lambda i: function(self[i]))

    def variable(self, initial: float = 0.0) -> Variable:
        """A float for each lane."""
        return self.program.variable(self.program.constant(F32, initial, self.lanes))

    def total(self, term: Callable[[Vec], Vec], start: float = 0.0) -> Vec:
        """The sum of `term(i)` over the items, added in their order."""
        total = self.variable(start)
        with self.loop() as i:
            total.value += term(i)
        return total.value

    def gather(self, load: Callable[[Vec, Vec, int], Vec]) -> None:
        """Fill the strands a square at a time. `load(lane, first, count)` gives a lane's items."""
        side = self.program.target.float_lanes
        with self.program.loop(self.lanes, side) as lane, self.program.loop(self.length, side) as i:
            square = transposed([load(lane + k, i, side) for k in range(side)])
            for k, vector in enumerate(square):
                self.address(i + k, lane).store(vector)

    def scatter(self, target: Address) -> None:
        """Write each lane's items side by side, one lane after another."""
        side = min(self.program.target.float_lanes, self.length)
        with self.program.loop(self.lanes, side) as lane, self.program.loop(self.length, side) as i:
            square = [self.address(i + k, lane).load(self.kind, side) for k in range(side)]
            for k, vector in enumerate(transposed(square)):
                (target + ((lane + k) * self.length + i) * ITEM_BYTES).store(vector)
