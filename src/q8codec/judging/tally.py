"""What was found in each run of an array, joined into one report."""

from typing import NamedTuple

from q8codec.codec.comparing import ErrorSums
from q8codec.errors import Q8Error
from q8codec.judging.evidence import Evidence
from q8codec.judging.report import CheckReport

BLOCKS_TO_KEEP = 256  # of Q8_0, for a diagnosis


class Blocks(NamedTuple):
    """Some of an array's blocks, and what is true of them."""

    number: int  # of values, where they break Q8_0's bound
    first: int
    finding: str = ""


class Judgement(NamedTuple):
    """What was found in a run that starts at position `first` of its array."""

    first: int
    sums: ErrorSums
    worst: tuple[float, int]  # a block's error, and its number
    differing: Blocks | None = None
    failing: Blocks | None = None
    evidence: Evidence | None = None
    # For unknown importances: our noise, and the squares of their decoded values and of ours.
    totals: tuple[float, float, float] = (0, 0, 0)


def _joined(earlier: Blocks | None, later: Blocks | None) -> Blocks | None:
    if earlier and later:
        return earlier._replace(number=earlier.number + later.number)
    return earlier or later


class Tally:
    """Takes the judgements of an array's runs, which must come in order."""

    def __init__(self, blocks_to_keep: int = BLOCKS_TO_KEEP) -> None:
        self.sums, self.room, self.evidence = ErrorSums(), blocks_to_keep, list[Evidence]()
        self._worst: tuple[float, int] | None = None
        self.differing: Blocks | None = None
        self.failing: Blocks | None = None

    def add(self, part: Judgement) -> None:
        if part.first != self.sums.count:
            return  # a run out of turn is not counted, so `report` will refuse
        self.sums.add(part.sums)
        if self._worst is None or part.worst[0] > self._worst[0]:
            self._worst = part.worst
        # A block that the report names is kept even when there is no room.
        is_named = (part.failing and not self.failing) or (part.differing and not self.differing)
        if part.evidence and (rows := max(self.room, bool(is_named))):
            self.evidence.append(part.evidence.first(rows))
            self.room -= len(self.evidence[-1].rows)
        self.differing = _joined(self.differing, part.differing)
        self.failing = _joined(self.failing, part.failing)

    def verdict(self) -> tuple[Blocks | None, str]:
        """The blocks that fail, and what to say if there is no evidence to speak for itself."""
        return self.failing, ""

    def report(self, values: int, padding: int = 0) -> CheckReport:
        """There is a report only if all the array's values and its rows' padding were checked."""
        if (count := self.sums.count) != values + padding:
            raise Q8Error(
                f"there is no verdict: {count:,} of the {values + padding:,} values were examined"
            )
        (failing, finding), differing = self.verdict(), self.differing
        return CheckReport(
            **vars(self.sums.figures(padding)),
            ok=not failing,
            exact=not differing,
            worst_block=self._worst[1] if self._worst else None,
            violations=failing.number if failing else 0,
            first_violation=failing.first if failing else None,
            differing_blocks=differing.number if differing else 0,
            first_difference=differing.first if differing else None,
            _evidence=self.evidence,
            _finding=finding,
        )
