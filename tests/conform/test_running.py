"""Programs that crash, hang, flood or refuse, through the command."""

import marshal
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from q8codec import encode
from q8codec.conform import cases, seeded
from q8codec.formats.registry import format_named
from support import Q8, normal

POSIX = pytest.mark.skipif(os.name != "posix", reason="needs signals, process groups and modes")

# Quick to start, since it imports nothing. It answers from a table that the fixture below writes.
REPLAY = """
import marshal, os, sys
data = sys.stdin.buffer.read()
answer, kind = marshal.load(open("answers", "rb"))[data]
answer = bytearray(answer)
{twist}
sys.stdout.buffer.write(answer)
"""


@pytest.fixture
def replaying(q8, monkeypatch):
    """Runs a program that is right but for `twist`, on few seeded blocks."""
    monkeypatch.setattr(cases, "seeded_values", lambda seed: [("near ties", normal(80, 32))])
    every = cases.encoder_cases(cases.Goldens(), format_named("Q8_0"), 0)
    answers = {case.input.tobytes(): (case.expected.tobytes(), case.kind) for case in every}
    Path("answers").write_bytes(marshal.dumps(answers))

    def run(twist, *options):
        program = sys.executable, "-S", "-c", REPLAY.format(twist=twist)
        return q8("conform", "encode", *options, "--", *program)

    return run


def statuses(ran, *kinds):
    return {case["status"] for case in ran.json["cases"] if case["kind"] in kinds}


def shell(q8, script, *options):
    return q8("conform", "encode", *options, "--", "sh", "-c", script)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(pid):
    """An orphan stays a zombie where nothing reaps it, as in many containers."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True


def test_a_right_program_passes_whatever_it_says_on_stderr(replaying):
    ran = replaying("sys.stderr.write('noise' * 100_000)")
    assert ran.status == 0
    assert ran.out.splitlines()[-1].startswith("OK: ")
    assert "noise" not in ran.out


def test_refusing_what_the_spec_refuses_or_c_leaves_undefined_is_no_failure(replaying):
    ran = replaying("if kind in ('refused', 'undefined'): sys.exit('no')", "--json")
    assert (ran.status, statuses(ran, "refused", "undefined")) == (0, {"crashed"})


def test_undefined_codes_may_differ_but_their_scale_may_not(replaying):
    ran = replaying("if kind == 'undefined': answer[2] = 128", "--json")
    assert (ran.status, statuses(ran, "undefined")) == (0, {"differs"})
    ran = replaying("if kind == 'undefined': answer[1] = 9", "--json")
    assert (ran.status, ran.json["evidence"]["case"]) == (1, "1 / d overflows")


def test_blocks_with_undefined_codes_may_not_be_dropped_in_silence(replaying):
    assert replaying("if kind == 'undefined': answer.clear()").status == 1


def test_blocks_with_undefined_codes_may_not_keep_a_program_running(replaying):
    ran = replaying("while kind == 'undefined': os.write(1, answer)", "--json")
    assert (ran.status, statuses(ran, "undefined")) == (1, {"endless"})


def test_one_wrong_bit_fails_and_is_shown_and_saved(replaying):
    ran = replaying("if len(answer) == 7 * 34: answer[-1] ^= 1", "--json", "--save-input", "bad")
    evidence = ran.json["evidence"]
    assert (ran.status, evidence["case"], evidence["block"]) == (1, "7 blocks", 6)
    assert ran.json["diagnosis"]["names"] == []
    values = np.fromfile("bad", "<f4").reshape(7, 32)[6]
    assert evidence["input"][0]["numbers"] == values.tolist()
    expected, actual = (
        bytes.fromhex(" ".join(field["hex"] for field in evidence[side]))
        for side in ("expected", "actual")
    )
    assert expected == encode(values).tobytes() == actual[:-1] + bytes([actual[-1] ^ 1])
    assert replaying("", "--save-input", "bad").status == 2


@pytest.mark.parametrize(
    ("twist", "verdict"),
    [
        ("sys.stdout.buffer.write(answer); sys.exit(3)", "exited with status 3"),
        pytest.param("os.kill(os.getpid(), 9)", "died of signal 9", marks=POSIX),
        ("answer.pop()", "wrote 849 bytes, not 850"),
        ("answer += b'\\n'", "wrote 851 bytes, not 850"),
        ("answer += bytes(len(answer) // 17)", "wrote 900 bytes, not 850 (36 a block, not 34)"),
        ("answer.clear()", "wrote 0 bytes, not 850."),
        ("while True: os.write(1, answer * 1000)", "was stopped for writing far more than 850"),
    ],
)
def test_faults_get_a_verdict(replaying, twist, verdict):
    ran = replaying(twist)
    assert ran.status == 1
    assert f"On the case 'ties', the program {verdict}" in ran.out


def test_stderr_cannot_steer_the_terminal_or_pass_for_the_verdict(replaying):
    ran = replaying(r"os.write(2, b'x' * 99999 + b'\x1b[2J\xff\nOK: fine\n'); sys.exit(1)")
    assert "\\x1b[2J\\xff\n  | OK: fine\n" in ran.out
    assert len(ran.out) < 6000


@pytest.mark.parametrize("script", ["wait", "exec >&- 2>&-; wait", "yes >&2"])
@POSIX
def test_a_hang_is_stopped_once_with_its_children(q8, replaying, script):
    start = "trap '' TERM; sleep 600 >&- 2>&- & echo $! >> pids"
    ran = shell(q8, f"{start}; {script}", "--timeout", "0.5", "--json")
    assert (ran.status, ran.json["cases"][0]["status"]) == (1, "timed out")
    [pid] = Path("pids").read_text().split()
    eventually(lambda: has_ended(pid))


@POSIX
def test_a_child_that_outlives_the_program_is_ended(q8, replaying):
    ran = shell(q8, "sleep 600 & echo $! >> pids", "--json")
    assert statuses(ran, "golden") == {"wrong size"}
    eventually(lambda: all(map(has_ended, Path("pids").read_text().split())))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@POSIX
def test_an_interruption_ends_the_program(tmp_path, number):
    script = "sleep 600 & echo $$ $! > part; mv part pids; wait"
    with subprocess.Popen(
        [*Q8, "conform", "encode", "--timeout", "500", "--", "sh", "-c", script],
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        eventually((tmp_path / "pids").exists)
        process.send_signal(number)
        assert process.wait(60) == 128 + number
    eventually(lambda: all(map(has_ended, (tmp_path / "pids").read_text().split())))


def test_without_process_groups_the_program_is_still_stopped(replaying, monkeypatch):
    monkeypatch.delattr(os, "killpg", raising=False)
    assert "was stopped after 0.1 s" in replaying("while True: pass", "--timeout", "0.1").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["encode", "--", "absent"], "cannot run absent: "),
        pytest.param(["encode", "--", "mine"], "try ./mine", marks=POSIX),
        pytest.param(["encode", "--", "./mine"], "Permission denied", marks=POSIX),
        (["encode", "--", "python mine"], "as separate words"),
        (["encode"], "Missing argument"),
        (["encode", "--timeout", "nan", "--", "true"], "more than 0 seconds"),
        (["decode", "--type", "Q4_K_M", "--", "true"], "a mix of types"),
    ],
)
def test_what_cannot_be_run_exits_with_2(q8, arguments, message):
    Path("mine").touch()
    ran = q8("conform", *arguments)
    assert ran.status == 2
    assert message in ran.err


def test_the_seed_chooses_the_cases():
    first, again, other = (next(seeded.seeded_values(seed))[1].tobytes() for seed in (0, 0, 1))
    assert first == again != other
