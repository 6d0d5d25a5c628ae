"""Room for LLVM, whose code generator overflows the stack of a small thread."""

import threading
from collections.abc import Callable

_STACK_BYTES = 8 << 20  # a main thread's on Linux. Only the part that is used takes memory.


def with_large_stack(work: Callable[[], None]) -> None:
    """Run `work`, which must not raise, on a thread of its own, and wait for it."""
    thread = threading.Thread(target=work)
    usual = threading.stack_size(_STACK_BYTES)
    try:
        thread.start()
    except RuntimeError:  # no thread starts while Python shuts down
        work()
    finally:
        threading.stack_size(usual)
    if thread.ident:
        thread.join()
