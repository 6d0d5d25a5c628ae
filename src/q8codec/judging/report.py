"""What `check` returns, for any type."""

from dataclasses import dataclass, field, replace

from q8codec.codec.comparing import ErrorFigures
from q8codec.judging.evidence import Evidence, describe_block, diagnose_blocks


@dataclass(frozen=True, kw_only=True)
class CheckReport(ErrorFigures):
    """What `check` found. It is true when `ok`. Blocks are numbered from 0, in C order.

    Attributes:
        max_error: The largest absolute error of a decoded value.
        rmse: The root of the mean squared error.
        snr_db: The ratio of signal to noise, in decibels.
        ok: In Q8_0, every value is within its block's error bound. In another type, the blocks are
            those that `encode` makes, or differ only as another build of llama.cpp's would.
        exact: The bytes are those of llama.cpp's reference encoder or, given importances, those
            that `encode` makes with them.
        worst_block: The block that holds the largest error or, outside Q8_0, the largest sum of
            squared errors. None if there are no blocks.
        violations: How many values are beyond Q8_0's bound, or how many blocks of another type
            break its rule.
        first_violation: The first block that holds or is one, or None.
        differing_blocks: How many blocks are not the reference's.
        first_difference: The first of them, or None.

    Example:
        >>> x = np.linspace(-1, 1, 64)
        >>> q8codec.check(x, q8codec.encode(x))
        <CheckReport: exact; max error 0.00..., RMSE 0.00..., SNR 4... dB>
    """

    ok: bool
    exact: bool
    worst_block: int | None
    violations: int
    first_violation: int | None
    differing_blocks: int
    first_difference: int | None
    _evidence: list[Evidence] = field(default_factory=list, compare=False)  # of Q8_0
    _finding: str = field(default="", compare=False)  # of another type, unless it is exact

    def __bool__(self) -> bool:
        return self.ok

    def explain(self) -> str:
        """Say how the bytes differ from the reference's, and name the mistake if it is known.

        Returns:
            The verdict and, unless the bytes are exact, a line on the first block that fails, or
            else on the first that differs. For Q8_0, a third line names the known variant of the
            encoder that reproduces a sample of the blocks, or says that none does.
        """
        number = self.first_difference if self.first_violation is None else self.first_violation
        if number is None:
            return "the bytes are those of llama.cpp's reference"
        if self._finding:
            return f"{self._verdict}\n{self._finding}"
        block = f"block {number}: {describe_block(self._evidence, number)}"
        return "\n".join([self._verdict, block, str(diagnose_blocks(self._evidence))])

    @property
    def _verdict(self) -> str:
        if self.exact:
            return "exact"
        sound, unsound = "within the bound", "values beyond the bound"
        if self._finding:
            sound, unsound = "rounded as another build would", "blocks that no build would write"
        if self.ok:
            return f"{sound}; blocks unlike the reference's: {self.differing_blocks:,}"
        return f"FAILED; {unsound}: {self.violations:,}"

    def __repr__(self) -> str:
        return f"<CheckReport: {self._verdict}; {super().__repr__()}>"


def as_exact(report: CheckReport) -> CheckReport:
    """For Q8_0 that is not the reference's, but proved to be ours with the given importances."""
    return replace(report, exact=True, differing_blocks=0, first_difference=None, _evidence=[])


def explain_together(reports: list[CheckReport]) -> str | None:
    """One diagnosis for Q8_0 arrays that one encoder wrote. None if they are all exact."""
    evidence = [part for report in reports for part in report._evidence]
    return str(diagnose_blocks(evidence)) if evidence else None
