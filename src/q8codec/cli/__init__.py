"""The `q8` command: the only code that prints or exits.

Exit status: 0 done, 1 a check failed, 2 could not run, 128 + a signal's number (130 for Ctrl-C).
"""

import gc
import io
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

_CLOSED_PIPE = 141  # what a shell reports for SIGPIPE


class _Stopped(KeyboardInterrupt):
    pass


def _stop(number: int, _frame: object) -> NoReturn:
    _ignore_signals()  # a second one must not cut the clean-up short
    raise _Stopped(number)


def _stopping_signals() -> list[int]:
    known = [
        getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
    ]
    return [number for number in known if signal.getsignal(number) != signal.SIG_IGN]


def _ignore_signals() -> None:
    for number in _stopping_signals():
        signal.signal(number, signal.SIG_IGN)


def _run() -> int:
    # Start-up is most of a small job: no BLAS threads, and no collections while importing.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    from q8codec.cli.app import run

    return run(sys.argv[1:])


def main() -> NoReturn:
    try:
        for number in _stopping_signals():
            signal.signal(number, _stop)
        status = _run()
        _ignore_signals()
    except _Stopped as stopped:
        status = 128 + stopped.args[0]
        with suppress(OSError):
            print("q8: interrupted", file=sys.stderr)
    except BrokenPipeError:
        status = _CLOSED_PIPE
    try:
        print(end="", flush=True)
    except OSError:  # already reported; Python would try again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # spares a last collection of everything
    sys.exit(status)
