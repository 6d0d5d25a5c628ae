import ctypes
import os
import platform
import threading
import time

import numpy as np
import pytest

from q8codec import check, decode, encode
from q8codec.codec.threads import run_tasks, thread_count
from support import normal, python

SCRIPT = """
import os, threading, warnings
import numpy as np, q8codec
warnings.simplefilter("ignore")  # Python's own warning about forking with threads
x = np.random.default_rng(0).standard_normal(3 << 20, np.float32).round(1).astype("f2")
results = []
def work(dtype):
    results.append(q8codec.encode(x.astype(dtype), threads=2).tobytes())
q8codec.encode
threads = [threading.Thread(target=work, args=[d]) for d in ["f2", "f4", "f8", ">f4"] * 2]
for thread in threads:
    thread.start()
children = []
for _ in range(3):  # while the threads compile and run
    if not (child := os.fork()):
        os._exit(not q8codec.check(x, q8codec.encode(x.astype(">f8"), threads=2)).exact)
    children.append(child)
for thread in threads:
    thread.join()
print(len(results), len(set(results)), [os.waitpid(child, 0)[1] for child in children])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_first_use_from_many_threads_and_forks():
    assert python(SCRIPT, timeout=600).strip() == "8 1 [0, 0, 0]"


def test_results_are_collected_in_order_and_threads_end():
    before, collected = threading.active_count(), []
    run_tasks(lambda n: time.sleep(n % 3 / 1000) or n, range(30), 4, collected.append)
    assert (collected, threading.active_count()) == (list(range(30)), before)


def test_the_earliest_failure_is_raised():
    def fail(number):
        time.sleep(0.05 * (number == 0))
        raise ValueError(number)

    with pytest.raises(ValueError, match=r"^0$"):
        run_tasks(fail, range(8), 4)


def test_small_work_stays_on_the_callers_thread():
    assert thread_count(None, 1 << 20) == 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="uses glibc's fenv_t")
def test_flush_to_zero_changes_nothing_and_is_left_on():
    x = np.ldexp(normal(64, 32, dtype="f8"), np.arange(64)[:, None] - 135)
    single, tiny = x.astype("f4"), np.array([1e-40], "f4")

    def results():
        packed = [encode(x), encode(single), encode(single, method="refined")]
        return [p.tobytes() for p in (*packed, decode(packed[0]))], check(single, packed[0])

    expected, libm = results(), ctypes.CDLL("libm.so.6")
    saved = (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    flushing = (ctypes.c_uint32 * 8)(*saved)
    word, bits = (7, 0x8040) if platform.machine() == "x86_64" else (0, 1 << 24)
    flushing[word] |= bits
    libm.fesetenv(flushing)
    try:
        flushed, still_flushing = results(), not (tiny * 2).view("u4")[0]
    finally:
        libm.fesetenv(saved)
    assert still_flushing
    assert flushed == expected


class Unusual(BaseException):
    pass


STOPS = [KeyboardInterrupt, SystemExit, StopIteration, GeneratorExit, Unusual, RuntimeError]


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("on_helper", [False, True])
@pytest.mark.parametrize("role", ["work", "collect"])
def test_whatever_is_raised_on_any_thread_reaches_the_caller(stop, on_helper, role):
    caller, raised, before = threading.current_thread(), stop(), threading.active_count()

    def fail(_):
        if (threading.current_thread() is not caller) == on_helper:
            raise raised

    def work(number):
        time.sleep(0.001 * (number % 3))
        return fail(number) if role == "work" else None

    with pytest.raises(stop) as caught:
        run_tasks(work, range(100_000), 2, fail if role == "collect" else bool)
    assert (caught.value, threading.active_count()) == (raised, before)


def test_an_interruption_outranks_an_earlier_error():
    both_started = threading.Barrier(2)

    def fail(number):
        both_started.wait(60)
        raise KeyboardInterrupt if number else ValueError

    with pytest.raises(KeyboardInterrupt):
        run_tasks(fail, range(2), 2)


def test_threads_may_be_asked_for_while_python_shuts_down():
    code = """
import atexit, numpy as np, q8codec
x = np.ones(4 << 20, "f4")
expected = q8codec.encode(x, threads=1)
atexit.register(lambda: print((q8codec.encode(x, threads=2) == expected).all()))
"""
    assert python(code) == "True\n"
    first_use = 'lambda: print(q8codec.encode(np.ones(4 << 20, "f4"), threads=2).size)'
    assert (
        python(f"import atexit, numpy as np, q8codec; atexit.register({first_use})") == "4456448\n"
    )


def test_as_many_threads_work_as_were_asked_for():
    together, seen = threading.Barrier(3), set()

    def work(number):
        seen.add(threading.get_ident())
        together.wait(60) if number < 3 else time.sleep(0.002)

    run_tasks(work, range(40), 3)
    assert len(seen) == 3


def test_a_call_with_threads_imports_nothing_that_a_fork_could_deadlock_with():
    """Before a fork, logging takes its lock, and importing the executor needs that lock."""
    code = """
import sys, numpy as np, q8codec
x = np.ones(1 << 20, "f4")
q8codec.encode(x, threads=1)
before = set(sys.modules)
q8codec.encode(x, threads=2)
print(set(sys.modules) - before)
"""
    assert python(code) == "set()\n"
