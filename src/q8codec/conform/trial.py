"""Runs a program on every case, and judges what it writes."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from q8codec.conform.cases import Case, Kind, Rows, decoder_cases, encoder_cases, reference_packer
from q8codec.conform.decoder_diagnosis import diagnose_decoder
from q8codec.conform.fusing import diagnose_fusing
from q8codec.conform.running import Outcome, run_program
from q8codec.conform.wrong_block import WrongBlock, wrong_block
from q8codec.formats.format import BlockFormat
from q8codec.formats.registry import format_named
from q8codec.judging.diagnosis import Diagnosis, diagnose
from q8codec.judging.selftest import Goldens

Status: TypeAlias = Literal[
    "agrees", "differs", "crashed", "timed out", "wrong size", "endless", "accepted", "not run"
]

# A program may write this many times too much, and a little more, before it is stopped. Short of
# that, the size that it wrote is worth knowing: text, say, or float64.
_SIZE_FACTOR, _SIZE_SLACK = 4, 1 << 16


@dataclass(frozen=True)
class CaseReport:
    name: str
    kind: Kind
    blocks: int
    failed: bool
    status: Status
    detail: str
    stderr: str = ""  # its end


@dataclass(frozen=True)
class ConformReport:
    ok: bool
    type: str
    reference: str
    cases: list[CaseReport]
    evidence: WrongBlock | None
    diagnosis: Diagnosis | None
    failing_input: bytes | None  # of the evidence's case, or else of the first that failed

    def __repr__(self) -> str:
        failed = sum(case.failed for case in self.cases)
        return f"<ConformReport: {self.type}, {failed} of {len(self.cases)} cases failed>"


class _Answer(NamedTuple):
    """Output of the right size."""

    case: Case
    actual: Rows
    wrong_bytes: NDArray[np.intp]  # for each block, among those that C defines


def _fault(case: Case, outcome: Outcome, seconds: float) -> tuple[Status, str] | None:
    """Why there is no output to compare."""
    (blocks, width), written = case.expected.shape, len(outcome.stdout)
    if outcome.overflowed:
        return "endless", f"was stopped for writing far more than {case.expected.size:,} bytes"
    if outcome.timed_out:
        return "timed out", f"was stopped after {seconds:g} s (--timeout)"
    if outcome.status < 0:
        return "crashed", f"died of signal {-outcome.status} ({signal.strsignal(-outcome.status)})"
    if outcome.status:
        return "crashed", f"exited with status {outcome.status}"
    if written != case.expected.size:
        each = f" ({written // blocks} a block, not {width})" if written % blocks == 0 else ""
        hint = each if written and blocks > 1 else ""
        return "wrong size", f"wrote {written:,} bytes, not {case.expected.size:,}{hint}"
    return None


def _judge(case: Case, outcome: Outcome, seconds: float) -> tuple[CaseReport, _Answer | None]:
    def report(failed: bool, status: Status, detail: str) -> CaseReport:
        blocks = len(case.input)
        return CaseReport(case.name, case.kind, blocks, failed, status, detail, outcome.stderr)

    if fault := _fault(case, outcome, seconds):
        # A program may stop where C is undefined, but not run on, or drop blocks and claim success.
        excused = case.kind == "refused" or (case.kind == "undefined" and fault[0] == "crashed")
        return report(not excused, *fault), None
    if case.kind == "refused":
        return report(False, "accepted", "accepted it"), None

    actual = np.frombuffer(outcome.stdout, np.uint8).reshape(case.expected.shape)
    unlike = actual != case.expected
    answer = _Answer(case, actual, np.count_nonzero(unlike[:, : case.defined_bytes], axis=1))
    if wrong := np.count_nonzero(answer.wrong_bytes):
        return report(True, "differs", f"differs in {wrong:,}"), answer
    if other := np.count_nonzero(unlike.any(axis=1)):
        return report(False, "differs", f"has codes unlike x86's in {other:,}"), answer
    return report(False, "agrees", "agrees"), answer


def _diagnosis(answers: list[_Answer], format: BlockFormat, encoding: bool) -> Diagnosis:
    given = np.vstack([answer.case.input for answer in answers])
    actual = np.vstack([answer.actual for answer in answers])
    if encoding:
        return diagnose(given.view("<f4"), actual)
    expected = np.vstack([answer.case.expected for answer in answers])
    return diagnose_decoder(format, given, expected, actual)


def _fusing_diagnosis(
    answers: list[_Answer], format: BlockFormat
) -> tuple[Diagnosis, list[_Answer]]:
    """The diagnosis, and the answers with only those wrong blocks marked that bear it out."""
    chosen = [np.flatnonzero(answer.wrong_bytes) for answer in answers]
    samples = (
        (answer.case.input[blocks], answer.case.expected[blocks], answer.actual[blocks])
        for answer, blocks in zip(answers, chosen, strict=True)
    )
    given, expected, actual = map(np.vstack, zip(*samples, strict=True))
    diagnosis, telling = diagnose_fusing(format, given.view("<f4"), expected, actual)
    narrowed = []
    for answer, blocks in zip(answers, chosen, strict=True):
        kept, telling = blocks[telling[: len(blocks)]], telling[len(blocks) :]
        wrong_bytes = np.zeros_like(answer.wrong_bytes)
        wrong_bytes[kept] = answer.wrong_bytes[kept]
        narrowed.append(answer._replace(wrong_bytes=wrong_bytes))
    return diagnosis, narrowed


def _reference(goldens: Goldens, format: BlockFormat) -> str:
    newer = goldens.manifest["newer llama.cpp"]
    if format.name in newer["types"]:
        return f"the llama.cpp in {newer['in']}"
    return f"llama.cpp {goldens.manifest['llama.cpp']}"


def try_program(
    command: Sequence[str], *, type: str, encoding: bool, seconds: float, seed: int
) -> ConformReport:
    """Hold a program against llama.cpp.

    Args:
        command: The program and its arguments.
        type: The type of its blocks.
        encoding: Whether it encodes. If not, it decodes.
        seconds: The time limit for each case. Once one reaches it, the rest are not run.
        seed: Chooses the seeded cases.

    Raises:
        DataError: If the type is not known, or has no encoder to compare with.
        FileError: If the program cannot be started.
    """
    goldens, format = Goldens(), reference_packer(type).format if encoding else format_named(type)
    cases = (encoder_cases if encoding else decoder_cases)(goldens, format, seed)
    reports: list[CaseReport] = []
    answers: list[_Answer] = []
    failing = None
    for case in cases:
        if any(report.status == "timed out" for report in reports):
            skipped = CaseReport(case.name, case.kind, len(case.input), False, "not run", "not run")
            reports.append(skipped)
            continue
        limit = _SIZE_FACTOR * case.expected.size + _SIZE_SLACK
        outcome = run_program(command, case.input.tobytes(), seconds=seconds, most_bytes=limit)
        report, answer = _judge(case, outcome, seconds)
        reports.append(report)
        answers += [answer] if answer else []
        failing = failing or (case if report.failed else None)

    evidence = diagnosis = None
    if any(answer.wrong_bytes.any() for answer in answers):
        if encoding and format.name != "Q8_0":
            diagnosis, answers = _fusing_diagnosis(answers, format)
        else:
            diagnosis = _diagnosis(answers, format, encoding)
        failing, actual, wrong_bytes = next(a for a in answers if a.wrong_bytes.any())
        wrong = np.flatnonzero(wrong_bytes)
        least_wrong = int(wrong[wrong_bytes[wrong].argmin()])
        evidence = wrong_block(failing, actual, least_wrong, format, encoding=encoding)
    failing_input = failing.input.tobytes() if failing else None
    reference = _reference(goldens, format)
    return ConformReport(
        not failing, format.name, reference, reports, evidence, diagnosis, failing_input
    )
