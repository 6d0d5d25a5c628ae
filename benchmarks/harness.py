"""Timing on a noisy machine: rivals take turns in one run, and each keeps its best time."""

import ctypes
import functools
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import gguf
import numpy as np

import llama_cpp

Q8 = Path(sys.executable).with_name("q8")
Q8_0 = gguf.GGMLQuantizationType.Q8_0

# A child's peak memory starts from its parent's, so a tiny process does the spawning.
_LAUNCHER = """
import os, sys, time
quiet = [(os.POSIX_SPAWN_OPEN, n, os.devnull, os.O_WRONLY, 0) for n in (1, 2)]
start = time.perf_counter()
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
print([time.perf_counter() - start, usage.ru_maxrss / 1024, status])
"""


def weights(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype, copy=False)


def race(*calls, rounds=5, seconds=0.03):
    """The best time of each call. In each round, each repeats for `seconds`."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for number, call in enumerate(calls):
            end = time.perf_counter() + seconds
            while (start := time.perf_counter()) < end:
                call()
                best[number] = min(best[number], time.perf_counter() - start)
        gc.collect(0)
    return best


def process(*command, status=0):
    """Wall seconds and peak resident MiB of a command."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    launcher = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    seconds, memory, ended = json.loads(subprocess.check_output(launcher, env=environment))
    assert os.waitstatus_to_exitcode(ended) == status, command
    return seconds, memory


def race_processes(*commands, outputs=(), rounds=5):
    """The best time and the worst memory of each. `outputs` are deleted before every run."""
    runs = [[] for _ in commands]
    for _ in range(rounds):
        for results, command in zip(runs, commands, strict=True):
            for path in outputs:
                path.unlink(missing_ok=True)
            os.sync()
            results.append(process(*command))
    return [(min(t for t, _ in results), max(m for _, m in results)) for results in runs]


def copy_command(source, dest):
    """Synced, as q8's outputs are."""
    return "dd", f"if={source}", f"of={dest}", "bs=4M", "conv=fsync"


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@functools.cache
def native_ggml():
    base, cpu = (
        ctypes.CDLL(str(llama_cpp.installed(f"native/bin/libggml-{part}.so")))
        for part in ("base", "cpu")
    )
    cpu.ggml_cpu_init()
    return base, cpu


def duration(seconds):
    scale, unit = next(
        (s, u) for s, u in [(1, "s"), (1e3, "ms"), (1e6, "µs")] if seconds * s >= 1 or s == 1e6
    )
    return f"{seconds * scale:.3g} {unit}"


def heading(*columns):
    print()
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def versus(work, ours, peer, theirs, *more):
    row(work, duration(ours), peer, duration(theirs), f"{theirs / ours:.2f}x", *more)
