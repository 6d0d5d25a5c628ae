"""The flag by which a signal stops work. It is checked before each task and each renaming."""

import threading

# Set by a program's signal handler. The handler raises too, but Python drops an exception that is
# raised inside a finalizer, and a library may catch and drop one.
interrupted = threading.Event()
# Set as the last output takes its name. A signal is then too late to undo the work.
past_undoing = threading.Event()


class Abandoned(BaseException):
    """Ends a thread's wait for bytes when another thread of the same work has failed."""


class _Watched(threading.local):
    stop: threading.Event | None = None


watched = _Watched()  # `stop` is that of the work which this thread is doing


def heed_interruption() -> None:
    if interrupted.is_set():
        raise KeyboardInterrupt


def heed_abandonment() -> None:
    """For a wait that can be long."""
    heed_interruption()
    if watched.stop and watched.stop.is_set():
        raise Abandoned
