"""Runs the user's program once, within a time and a size limit, and ends all that it started."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, NamedTuple

from q8codec.errors import FileError

_STDERR_BYTES = 2000  # the last ones, where a traceback says what happened
_READ_BYTES = 1 << 20
_DRAIN_SECONDS = 2  # only a process that has left the group can keep a pipe open this long


class Outcome(NamedTuple):
    stdout: bytes
    stderr: str
    status: int  # negative for a signal
    timed_out: bool
    overflowed: bool  # it was stopped for writing past the limit


def _start(command: Sequence[str], stdin: IO[bytes]) -> "subprocess.Popen[bytes]":
    pipe = subprocess.PIPE
    try:
        # In a session of its own, one signal reaches the program and all its children.
        return subprocess.Popen(
            command, bufsize=0, stdin=stdin, stdout=pipe, stderr=pipe, start_new_session=True
        )
    except OSError as error:
        name = command[0]
        hint = ""
        if isinstance(error, FileNotFoundError) and os.path.isfile(name):
            in_path = os.path.dirname(name)
            hint = "; its interpreter is missing" if in_path else f"; try ./{name}"
        elif isinstance(error, FileNotFoundError) and " " in name:
            hint = "; give the program and its arguments as separate words"
        raise FileError(f"cannot run {name}: {error.strerror}{hint}") from None


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for an empty group
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
    process.wait()


def _in_background(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def _supervise(
    command: Sequence[str], stdin: IO[bytes], seconds: float, most_bytes: int, over: threading.Event
) -> Outcome:
    process = _start(command, stdin)
    stdout, stderr = bytearray(), bytearray()

    def read_stdout() -> None:
        assert process.stdout
        with process.stdout as pipe:
            while len(stdout) <= most_bytes and (data := pipe.read(_READ_BYTES)):
                stdout.extend(data)
        if len(stdout) > most_bytes:
            over.set()

    def read_stderr() -> None:
        assert process.stderr
        with process.stderr as pipe:
            while data := pipe.read(_READ_BYTES):
                stderr[:] = (stderr + data)[-_STDERR_BYTES:]

    def await_exit() -> None:
        process.wait()
        over.set()

    try:
        threads = [_in_background(work) for work in (read_stdout, read_stderr, await_exit)]
        timed_out = not over.wait(seconds)
    finally:
        _end(process)
    for thread in threads:
        thread.join(_DRAIN_SECONDS)
    text = stderr.decode(errors="backslashreplace")
    return Outcome(bytes(stdout), text, process.returncode, timed_out, len(stdout) > most_bytes)


def run_program(command: Sequence[str], data: bytes, *, seconds: float, most_bytes: int) -> Outcome:
    """Give `data` to a program as its stdin, and collect what it writes until it exits.

    Raises:
        FileError: If the program cannot be started.
    """
    # A file, not a pipe: the program may read as much or as little as it likes, at any time.
    # Ctrl-C lands in the main thread, so it cannot come between the worker's start of the program
    # and its clean-up.
    with tempfile.TemporaryFile() as stdin, ThreadPoolExecutor(1) as worker:
        stdin.write(data)
        stdin.seek(0)
        over = threading.Event()
        try:
            return worker.submit(_supervise, command, stdin, seconds, most_bytes, over).result()
        finally:
            over.set()
