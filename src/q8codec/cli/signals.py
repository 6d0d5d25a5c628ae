"""Turns Ctrl-C, SIGTERM and a hang-up into one KeyboardInterrupt, so that clean-up code runs."""

import signal
import sys
from typing import Any, NoReturn

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")
_RETRY_SECONDS = 0.005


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
        sys.unraisablehook = self._swallowed
        self._handle_with(self._stop)

    def ignore(self) -> None:
        self._handle_with(signal.SIG_IGN)

    def _stop(self, number: int, _frame: object) -> NoReturn:
        self.ignore()  # a second one must not cut the clean-up short
        self.received = number
        raise KeyboardInterrupt

    def _swallowed(self, report: "sys.UnraisableHookArgs") -> None:
        """Python drops what a finalizer raises. If that was the interruption, repeat it."""
        if report.exc_type is KeyboardInterrupt and self.received:
            import threading

            self.watch()
            threading.Timer(_RETRY_SECONDS, signal.raise_signal, [self.received]).start()
        elif not self.received:  # objects left half made by the interruption are no news
            sys.__unraisablehook__(report)
