"""Turns Ctrl-C, SIGTERM and a hang-up into a KeyboardInterrupt, so that clean-up code runs.

Python drops an exception that is raised inside a finalizer, and a library may catch and drop one
too. So the exception notices when it is discarded, and the next call raises another.
"""

import signal
import sys
from typing import Any, NoReturn

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")


class _Stop(KeyboardInterrupt):
    def __init__(self, interruption: "Interruption") -> None:
        self._interruption = interruption

    def __del__(self) -> None:
        if not self._interruption.heeded:
            sys.setprofile(self._interruption.stop_at_a_call)


class Interruption:
    def __init__(self) -> None:
        self.received: int | None = None
        self.heeded = False  # set by whoever ends the program for it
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

    def _stop(self, number: int, _frame: object) -> NoReturn:
        self.ignore()  # a second one must not cut the clean-up short
        self.received = number
        raise _Stop(self)

    def stop_at_a_call(self, _frame: object, event: str, _argument: object) -> None:
        """A profile function. Python removes it once it has raised."""
        if event in ("call", "c_call") and not self.heeded:
            raise _Stop(self)

    def _report_unraisable(self, report: "sys.UnraisableHookArgs") -> None:
        if not self.received:  # objects left half made by the interruption are no news
            sys.__unraisablehook__(report)
