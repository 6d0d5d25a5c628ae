"""Faults, on real processes: never a traceback, a partial file or a harmed input."""

import ctypes
import filecmp
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from q8codec import encode, verify_model, write_gguf
from support import MODELS, Q8, TINY, normal

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="watches processes through /proc")

COMMANDS = {
    "quantize": "quantize f16.gguf out.gguf --method refined --threads 2",
    "dequantize": "dequantize q8.gguf out.gguf",
    "encode": "encode x.npy out.gguf --method refined",
    "decode": "decode x.q8 out.gguf",
}
# All share one write, so the plain tests try only the first.
WRITERS = pytest.mark.parametrize(
    "command",
    [
        pytest.param(command, id=name, marks=[pytest.mark.slow] * (name != "quantize"))
        for name, command in COMMANDS.items()
    ],
)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder, x = (
        tmp_path_factory.mktemp("originals"),
        np.tile(normal(64, 4096, dtype="f2"), (128, 1)),
    )
    write_gguf(folder / "f16.gguf", {"a.weight": x})
    write_gguf(folder / "q8.gguf", {"a.weight": encode(x)})
    np.save(folder / "x.npy", x)
    encode(x).tofile(folder / "x.q8")
    yield folder
    for path in folder.iterdir():
        path.unlink()


@pytest.fixture
def start(originals, tmp_path, monkeypatch):
    """Starts a command beside a copy of its input."""
    monkeypatch.chdir(tmp_path)

    def run(command, **options):
        source = Path(command.split()[1])
        if not source.exists():
            source.write_bytes((originals / source).read_bytes())
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.Popen([*Q8, *command.split()], text=True, **options)

    yield run
    tmp_path.chmod(0o700)
    for path in tmp_path.iterdir():
        path.unlink()


def finish(process):
    error = process.communicate(timeout=120)[1]
    assert "Traceback" not in error
    assert "Exception ignored" not in error
    return process.returncode, error


def pause_while_writing(process):
    """Stop it as soon as it has its output open."""
    while process.poll() is None:
        with suppress(OSError):
            links = [os.readlink(link) for link in Path(f"/proc/{process.pid}/fd").iterdir()]
            if any(link.endswith(("(deleted)", ".part")) and os.getcwd() in link for link in links):
                process.send_signal(signal.SIGSTOP)
                return
    pytest.fail("the command ended before it could be paused")


def assert_only_the_input(command, originals, *others):
    source = command.split()[1]
    assert {name for name in os.listdir() if not name.endswith(".part")} == {source, *others}
    assert filecmp.cmp(source, originals / source, shallow=False)


@WRITERS
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (9, -9)]
)
def test_signals(start, originals, command, number, status):
    Path("out.gguf").write_text("earlier")
    # A shell's background jobs inherit an ignored SIGINT, which q8 would respect.
    process = start(f"{command} --force", preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
    pause_while_writing(process)
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    assert finish(process)[0] == status
    assert Path("out.gguf").read_text() == "earlier"
    assert_only_the_input(command, originals, "out.gguf")
    assert number == signal.SIGKILL or len(os.listdir()) == 2


@pytest.mark.parametrize("delay", np.linspace(0, 0.16, 9))
def test_sigterm_during_start_up(start, originals, delay):
    process = start(COMMANDS["quantize"])
    caught = 1 << signal.SIGTERM - 1
    while (
        not int(Path(f"/proc/{process.pid}/status").read_text().split("SigCgt:")[1].split()[0], 16)
        & caught
    ):
        time.sleep(0.001)
    time.sleep(delay)
    process.terminate()
    status = finish(process)[0]
    assert status in (0, 143)
    assert verify_model("out.gguf", "f16.gguf") if Path("out.gguf").exists() else status == 143


SWALLOWED = """
import signal, q8codec.cli, q8codec.cli.app
class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)
class Innocent:
    def __del__(self):
        pass
def caught_and_dropped():
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        pass
def run(_):
    try:
        %s
        q8codec.write_gguf("out.gguf", {})
        print("ran on")
    finally:
        print("cleaned up")
q8codec.cli.app.run = run
q8codec.cli.main()
"""


@pytest.mark.parametrize(
    "swallower", ["Finalized()", "[Innocent(), Innocent(), Finalized()]", "caught_and_dropped()"]
)
def test_a_signal_that_is_swallowed_still_stops_the_work(swallower, tmp_path):
    code = SWALLOWED % swallower
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (143, "cleaned up\n", "q8: interrupted\n")
    assert not (tmp_path / "out.gguf").exists()


TOO_LATE = """
import os, signal, q8codec.cli
replace = os.replace
def replace_and_signal(old, new):
    replace(old, new)
    if str(new).endswith(("out.gguf", "out-00001-of-00003.gguf")):
        signal.raise_signal(signal.SIGTERM)
os.replace = replace_and_signal
q8codec.cli.main()
"""


@pytest.mark.parametrize(("flags", "files"), [([], 1), (["--keep-split"], 3)])
def test_a_signal_after_the_last_file_is_in_place_interrupts_nothing(tmp_path, flags, files):
    source = MODELS / "split-00001-of-00003.gguf"
    command = [sys.executable, "-c", TOO_LATE, "quantize", source, "out.gguf", "--force", *flags]
    (folder := tmp_path / "empty").mkdir()
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert (done.returncode, len(os.listdir(folder))) == (0, files)
    assert "interrupted" not in done.stderr


@WRITERS
def test_an_input_that_shrinks(start, command):
    process = start(command)
    pause_while_writing(process)
    os.truncate(command.split()[1], 5000)
    process.send_signal(signal.SIGCONT)
    status, error = finish(process)
    assert (status, len(os.listdir())) == (2, 1)
    assert "truncated while it was open" in error


@WRITERS
def test_no_room_for_the_output(start, originals, command):
    import resource

    process = start(
        command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))
    )
    status, error = finish(process)
    assert status == 2
    assert "out.gguf: File too large" in error
    assert_only_the_input(command, originals)


def without_roots_override():
    drop_from_bounding_set, override_permissions = 24, 1
    ctypes.CDLL(None).prctl(drop_from_bounding_set, override_permissions, 0, 0, 0)


@WRITERS
def test_a_read_only_folder(start, originals, tmp_path, command):
    finish(start(f"{command} --help"))
    tmp_path.chmod(0o500)
    status, error = finish(start(command, preexec_fn=without_roots_override))
    assert status == 2
    assert "out.gguf: Permission denied" in error
    assert_only_the_input(command, originals)


@pytest.mark.parametrize(("force", "status"), [("", 2), (" --force", 0)])
def test_two_runs_to_one_output(start, force, status):
    first = start(COMMANDS["quantize"] + force)
    pause_while_writing(first)
    assert finish(start("quantize f16.gguf out.gguf"))[0] == 0
    first.send_signal(signal.SIGCONT)
    assert finish(first)[0] == status
    report = verify_model("out.gguf", "f16.gguf")
    assert (report.exact, len(os.listdir())) == (True, 2)
    assert report.tensors[0].method == ("refined" if force else "reference")


@pytest.mark.parametrize(
    "command", ["inspect q8.gguf", "verify q8.gguf --json", "lab q8.gguf --help"]
)
def test_a_closed_pipe_or_a_full_device_as_stdout(start, command):
    reading, writing = os.pipe()
    os.close(reading)
    assert finish(start(command, stdout=writing)) == (141, "")
    os.close(writing)
    with open("/dev/full", "w") as full:
        status, error = finish(start(command, stdout=full))
    assert status == 2
    assert "No space left" in error


def test_a_pipe_is_neither_waited_on_nor_replaced(q8):
    os.mkfifo("pipe")
    assert "pipe or device" in q8("inspect", "pipe").err
    assert "pipe or device" in q8("quantize", TINY, "pipe", "--force").err
    assert Path("pipe").is_fifo()
