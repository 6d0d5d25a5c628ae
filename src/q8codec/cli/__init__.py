"""The `q8` command: the only code that prints or exits.

Exit status: 0 done, 1 a check failed, 2 could not run, 128 + a signal's number (130 for Ctrl-C).
"""

import gc
import io
import os
import sys
from contextlib import suppress
from typing import NoReturn

from q8codec.cli.signals import Interruption

_CLOSED_PIPE = 141  # what a shell reports for SIGPIPE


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
    interruption, status = Interruption(), 0
    try:
        interruption.watch()
        status = _run()
        interruption.ignore()
    except BaseException as error:  # an import can turn the interruption into another exception
        if isinstance(error, BrokenPipeError):
            status = _CLOSED_PIPE
        elif not interruption.received:
            raise
    if interruption.received:
        status = 128 + interruption.received
        # If the interruption fell within an `exec`, as in making a dataclass, `python -m` would
        # end by SIGINT whatever the status. The next `exec` makes it forget that.
        exec("")
        with suppress(OSError):
            print("q8: interrupted", file=sys.stderr)
    try:
        print(end="", flush=True)
    except OSError:  # already reported; Python would try again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # spares a last collection of everything
    sys.exit(status)
