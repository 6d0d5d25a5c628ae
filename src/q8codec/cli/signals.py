"""Turns Ctrl-C, SIGTERM and a hang-up into a KeyboardInterrupt, so that clean-up code runs."""

import signal
import sys
from typing import Any

from q8codec.interruption import interrupted, past_undoing

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")


class Interruption:
    def __init__(self) -> None:
        self.received: int | None = None
        known = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
        # What the parent ignores, as nohup does, stays ignored.
        self._numbers = [n for n in known if signal.getsignal(n) != signal.SIG_IGN]

    def _handle_with(self, handler: Any) -> None:
        for number in self._numbers:
            signal.signal(number, handler)

    def watch(self) -> None:
        sys.unraisablehook = self._report_unraisable
        self._handle_with(self._stop)

    def ignore(self) -> None:
        self._handle_with(signal.SIG_IGN)

    def _stop(self, number: int, _frame: object) -> None:
        if past_undoing.is_set():  # only the summary is left, and a second signal ends that
            self._handle_with(signal.SIG_DFL)
            return
        self.ignore()  # a second one must not cut the clean-up short
        self.received = number
        interrupted.set()
        raise KeyboardInterrupt

    def _report_unraisable(self, report: "sys.UnraisableHookArgs") -> None:
        if not self.received:  # objects left half made by the interruption are no news
            sys.__unraisablehook__(report)
