"""The llama.cpp that install_peers.sh installs, for the fixtures, tests and benchmarks."""

import ctypes
import functools
import json
import os
import subprocess
from pathlib import Path

import numpy as np

PEERS = Path(os.environ.get("Q8_PEERS", Path.home() / ".cache/q8-peers"))


def installed(relative):
    path = PEERS / relative
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing: run scripts/install_peers.sh")
    return path


def build():
    record = json.loads(next(installed("llama/conda-meta").glob("llama.cpp-*.json")).read_text())
    return f"b{record['version']}"


def program(name):
    return installed(f"llama/bin/{name}")


def run(name, *arguments):
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr[-2000:]}")
    return done


@functools.cache
def library():
    return ctypes.CDLL(str(installed("llama/lib/libggml-base.so")))


def row_call(function, source, target, values):
    """A call of one of ggml's row functions, with its arguments prepared."""
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (source, target)]
    return functools.partial(function, *pointers, ctypes.c_int64(values))


def quantize(values):
    x = np.ascontiguousarray(values, np.float32)
    packed = np.empty((*x.shape[:-1], x.shape[-1] // 32 * 34), np.uint8)
    row_call(library().quantize_row_q8_0_ref, x, packed, x.size)()
    return packed


def dequantize(data):
    packed = np.ascontiguousarray(data)
    x = np.empty((*packed.shape[:-1], packed.shape[-1] // 34 * 32), np.float32)
    row_call(library().dequantize_row_q8_0, packed, x, x.size)()
    return x


class _InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.POINTER(ctypes.c_void_p)))


def loads(path):
    """Whether ggml reads this GGUF file, data included."""
    ggml, context = library(), ctypes.c_void_p()
    ggml.gguf_init_from_file.restype = ctypes.c_void_p
    file = ggml.gguf_init_from_file(os.fsencode(path), _InitParams(False, ctypes.pointer(context)))
    if file:
        ggml.gguf_free(ctypes.c_void_p(file))
        ggml.ggml_free(context)
    return bool(file)
