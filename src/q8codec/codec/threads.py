"""Shares tasks between threads. None outlives a call, so there is nothing for a fork to break."""

import operator
import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from q8codec.errors import DataError

Task = TypeVar("Task")
Result = TypeVar("Result")

# One core encodes about as fast as memory delivers, so a second pays only on very large arrays.
# Work that takes longer for each value says how many times longer, and gets threads sooner.
VALUES_PER_THREAD = 16 << 20
_MOST_BY_DEFAULT = 8  # enough to fill a memory bus or a disk, and it bounds the buffers
_MOST = 256
_INTEGERS = (int, np.integer)


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def thread_count(threads: int | None, values: int) -> int:
    """`threads` if given; otherwise as many as pay for work the size of encoding `values`."""
    if threads is None:
        wanted = values // VALUES_PER_THREAD
        return min(wanted, available_cores(), _MOST_BY_DEFAULT) if wanted > 1 else 1
    if not isinstance(threads, _INTEGERS) or not 1 <= threads <= _MOST:
        raise DataError(f"threads must be None or from 1 to {_MOST}, not {threads!r}")
    return int(threads)


def run_tasks(
    work: Callable[[Task], Result],
    tasks: Iterable[Task],
    threads: int,
    collect: Callable[[Result], object] = lambda result: None,
) -> None:
    """`collect` gets the results one at a time, in task order.

    A failure stops new tasks, and that of the earliest task is raised.
    """
    if threads == 1:
        for task in tasks:
            collect(work(task))
        return
    queue, taking = enumerate(tasks), threading.Lock()
    results: dict[int, Result] = {}
    failures: dict[int, Exception] = {}
    stop, collected = threading.Event(), 0

    def drain() -> None:
        nonlocal collected
        number = -1
        try:
            while not stop.is_set():
                with taking:
                    number, task = next(queue)
                results[number] = work(task)
                with taking:
                    while collected in results:
                        collect(results.pop(collected))
                        collected += 1
        except StopIteration:
            pass
        except Exception as error:
            failures[number] = error
        finally:
            stop.set()

    wanted = min(threads, operator.length_hint(tasks, threads))
    helpers = [threading.Thread(target=drain) for _ in range(wanted - 1)]
    try:
        for helper in helpers:
            helper.start()
        drain()
    finally:
        # Also after Ctrl-C: no helper may still use a buffer or a file once we return.
        stop.set()
        for helper in helpers:
            if helper.is_alive():
                helper.join()
    if failures:
        raise failures[min(failures)]
