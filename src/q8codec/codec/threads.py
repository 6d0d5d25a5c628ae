"""Shares tasks between threads. None outlives a call, so there is nothing for a fork to break."""

import concurrent.futures
import operator
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import TypeVar

import numpy as np

from q8codec.errors import DataError
from q8codec.interruption import heed_interruption

# Loaded now, because an import in the middle of a call can deadlock with another thread's fork.
with suppress(RuntimeError):  # it cannot be loaded while Python shuts down
    import concurrent.futures.thread

Task = TypeVar("Task")
Result = TypeVar("Result")

# One core encodes about as fast as memory delivers, so a second pays only on very large arrays.
# Work that takes longer for each value says how many times longer, and gets threads sooner.
VALUES_PER_THREAD = 16 << 20
MEMORY_BOUND = 8  # the greatest cost at which memory or a disk, and not the cores, is the limit
_MOST_FOR_MEMORY = 8  # enough to fill a memory bus or a disk, and it bounds the buffers
_MOST = 256  # more would only queue for the GIL
_MOST_ASKED = 1 << 16  # no machine has more cores, so a larger count is a mistake
_INTEGERS = (int, np.integer)


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def thread_count(threads: int | None, values: int, cost: int = 1) -> int:
    """`threads` if given; otherwise as many as pay for encoding `values`, `cost` times over."""
    if threads is None:
        wanted = values * cost // VALUES_PER_THREAD
        if wanted < 2:
            return 1
        return min(wanted, available_cores(), _MOST if cost > MEMORY_BOUND else _MOST_FOR_MEMORY)
    if not isinstance(threads, _INTEGERS) or not 1 <= threads <= _MOST_ASKED:
        raise DataError(f"threads must be None or from 1 to {_MOST_ASKED:,}, not {threads!r}")
    return min(int(threads), _MOST)


def run_tasks(
    work: Callable[[Task], Result],
    tasks: Iterable[Task],
    threads: int,
    collect: Callable[[Result], object] = lambda result: None,
    stop: threading.Event | None = None,
) -> None:
    """Do every task, or raise. `collect` gets the results one at a time, in task order.

    Whatever a task or `collect` raises, on any thread, stops new tasks and reaches the caller.
    Of several failures that is an interruption if there is one, and otherwise the earliest task's.
    `stop` is set after a failure, so that a long task can watch it and give up.
    """
    if threads == 1:
        for task in tasks:
            heed_interruption()
            collect(work(task))
        return
    queue, turn = enumerate(tasks), threading.Lock()
    results: dict[int, Result] = {}
    failures: dict[int, Exception] = {}
    stop, collected = stop or threading.Event(), 0

    # Each thread takes task after task. A future for each would cost more than a small task does.
    def drain() -> None:
        nonlocal collected
        number = -1
        try:
            while not stop.is_set():
                heed_interruption()
                with turn:
                    taken = next(queue, None)
                if taken is None:
                    return
                number, task = taken
                results[number] = work(task)
                with turn:
                    while collected in results:
                        collect(results.pop(collected))
                        collected += 1
        except Exception as error:
            failures[number] = error
            stop.set()
        except BaseException:
            stop.set()
            raise

    helpers = min(threads, operator.length_hint(tasks, threads)) - 1
    futures = []
    # Leaving waits for the helpers, also after Ctrl-C: none may use a buffer once we return.
    with ExitStack() as stack:
        # The executor takes no work while Python shuts down. This thread then does it all.
        with suppress(RuntimeError):
            executor = stack.enter_context(concurrent.futures.ThreadPoolExecutor(threads))
            stack.callback(stop.set)
            for _ in range(helpers):
                futures.append(executor.submit(drain))
        drain()
        for future in futures:
            future.result()
    if failures:
        raise failures[min(failures)]
