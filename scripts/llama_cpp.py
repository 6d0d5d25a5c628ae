"""The llama.cpp that install_peers.sh installs, for the fixtures, tests and benchmarks."""

import ctypes
import functools
import itertools
import json
import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

PEERS = Path(os.environ.get("Q8_PEERS", Path.home() / ".cache/q8-peers"))
NEWER_TYPES = ("Q2_0", "F8_E4M3")  # which b9222 does not have


def installed(relative):
    path = PEERS / relative
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing: run scripts/install_peers.sh")
    return path


def build():
    record = json.loads(next(installed("llama/conda-meta").glob("llama.cpp-*.json")).read_text())
    return f"b{record['version']}"


def program(name, build="llama"):
    return installed(f"{build}/bin/{name}")


def run(name, *arguments, build="llama"):
    """The build "unfused" is the native one's program, with the unfused ggml-base."""
    env = None
    if build == "unfused":
        build, env = "native", os.environ | {"LD_PRELOAD": str(program("libggml-base.so", build))}
    command = [program(name, build), *map(str, arguments)]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=env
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


@functools.cache
def newer_library():
    """The newer llama.cpp's, compiled for this CPU."""
    return ctypes.CDLL(str(installed("native/bin/libggml-base.so")))


@functools.cache
def unfused_library():
    """The newer llama.cpp's, compiled so that its bytes are the same on every CPU."""
    return ctypes.CDLL(str(installed("unfused/bin/libggml-base.so")))


class BlockType(NamedTuple):
    id: int
    values: int
    bytes: int
    library: ctypes.CDLL
    dequantize_row: Any


@functools.cache
def block_type(name, newer=False):
    """What ggml says of a type: the oracle for its bytes, or with `newer` the peer for speed."""
    ggml = newer_library() if newer else unfused_library() if name in NEWER_TYPES else library()
    ggml.ggml_type_name.restype = ctypes.c_char_p
    id = next(i for i in itertools.count() if ggml.ggml_type_name(i).decode().upper() == name)
    row_function = getattr(ggml, f"dequantize_row_{ggml.ggml_type_name(id).decode()}")
    return BlockType(id, ggml.ggml_blck_size(id), ggml.ggml_type_size(id), ggml, row_function)


def dequantize(data, name="Q8_0", newer=False):
    packed, kind = np.ascontiguousarray(data), block_type(name, newer)
    x = np.empty((*packed.shape[:-1], packed.shape[-1] // kind.bytes * kind.values), np.float32)
    row_call(kind.dequantize_row, packed, x, x.size)()
    return x


def encode(values, name, importance=None, newer=False, out=None):
    """Rows of values in any type, as ggml_quantize_chunk makes them."""
    x, kind = np.ascontiguousarray(values, np.float32), block_type(name, newer)
    rows, width = x.shape
    packed = np.zeros((rows, width // kind.values * kind.bytes), np.uint8) if out is None else out
    if name == "Q8_K":  # a type for activations, which ggml_quantize_chunk does not take
        row_call(kind.library.quantize_row_q8_K_ref, x, packed, x.size)()
        return packed
    weights = None if importance is None else np.ascontiguousarray(importance, np.float32).ctypes
    sizes = map(ctypes.c_int64, (0, rows, width))
    kind.library.ggml_quantize_chunk(kind.id, x.ctypes, packed.ctypes, *sizes, weights)
    return packed


def without_lost_groups(values, name):
    """Values from which ggml makes the bytes that it should make of these.

    Its IQ3_S loses what follows 32 zeros in a block. With the least float32 among them, it writes
    the same for that group, and keeps the rest.
    """
    x = np.array(values, np.float32)
    if name == "IQ3_S":
        groups = x.reshape(-1, 32)
        groups[~groups.any(axis=1), 0] = 2.0**-149
    return x


def quantize_as(values, name):
    """The same, as llama-quantize makes them when all columns matter alike."""
    return encode(values, name, np.ones(np.shape(values)[1]))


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
