"""The codec's public calls beside ggml, libgguf and gguf-py. Optional argument: a chart's path."""

import ctypes
import os
import sys
import tracemalloc
from functools import partial

import gguf
import libgguf
import numpy as np
from ml_dtypes import bfloat16

import llama_cpp
from chart import draw
from harness import Q8_0, duration, heading, native_ggml, race, race_processes, row, versus, weights
from llama_cpp import row_call
from q8codec import check, decode, encode

SIZES = {"131,072": (128, 1024), "64M": (65536, 1024)}
POWERS = [10, 16, 20, 22, 24, 25, 26, 27]
BASE, CPU = native_ggml()
os.environ["LIBGGUF_NUM_THREADS"] = "1"


def float32_rows(label, shape):
    x = weights(*shape)
    golden = llama_cpp.quantize(x)
    out, back = np.empty_like(golden), np.empty_like(x)
    assert np.array_equal(encode(x, out=out), golden)
    assert np.array_equal(decode(golden, out=back), llama_cpp.dequantize(golden))
    assert np.array_equal(libgguf.quantize_rows(x, Q8_0), golden)
    assert check(x, encode(x, method="refined")).ok

    encoders = {
        "q8codec": partial(encode, x, out=out, threads=1),
        "ggml SIMD": row_call(CPU.quantize_row_q8_0, x, out, x.size),
        "ggml reference": row_call(BASE.quantize_row_q8_0_ref, x, out, x.size),
        "reading the array": x.view("i4").max,
        "libgguf": partial(libgguf.quantize_rows, x, Q8_0),
        "gguf-py": partial(gguf.quants.quantize, x, Q8_0),
        "new": partial(encode, x, threads=1),
        "refined": partial(encode, x, out=out, threads=1, method="refined"),
        "check": partial(check, x, golden, threads=1),
    }
    decoders = {
        "q8codec": partial(decode, golden, out=back, threads=1),
        "ggml": row_call(BASE.dequantize_row_q8_0, golden, back, x.size),
        "memset of the output": partial(ctypes.memset, back.ctypes.data, 1, back.nbytes),
        "libgguf": partial(libgguf.dequantize_rows, golden, Q8_0),
        "gguf-py": partial(gguf.quants.dequantize, golden, Q8_0),
        "new": partial(decode, golden, threads=1),
    }
    e, d = (
        dict(zip(calls, race(*calls.values(), rounds=9), strict=True))
        for calls in (encoders, decoders)
    )
    for peer in ["ggml SIMD", "ggml reference", "reading the array"][: 2 + (label == "64M")]:
        versus(f"encode float32, {label}", e["q8codec"], peer, e[peer])
    for peer in ["ggml", "memset of the output"][: 1 + (label == "64M")]:
        versus(f"decode, {label}", d["q8codec"], peer, d[peer])
    for work, times in [("encode", e), ("decode", d)]:
        for peer in ("libgguf", "gguf-py"):
            versus(f"{work} without `out=`, {label}", times["new"], peer, times[peer])
    versus(f"encode refined, {label}", e["refined"], "ggml reference", e["ggml reference"])
    versus(
        f"check, {label}", e["check"], "ggml reference + decode", e["ggml reference"] + d["ggml"]
    )
    return {
        name: x.size / e[name] / 1e9
        for name in ("q8codec", "ggml SIMD", "libgguf", "ggml reference", "gguf-py")
    }


def narrow_rows(label, shape, dtype, widen):
    x = weights(*shape, dtype=dtype)
    golden = llama_cpp.quantize(x)
    out = np.empty_like(golden)
    assert np.array_equal(encode(x, out=out), golden)
    # ggml widens a piece at a time, so that its float32 copy stays in the cache.
    rows = SIZES["131,072"][0]
    wide = np.empty((rows, shape[1]), "f4")
    steps = [
        step
        for top in range(0, shape[0], rows)
        for step in (
            row_call(widen, x[top:], wide, wide.size),
            row_call(CPU.quantize_row_q8_0, wide, out[top:], wide.size),
        )
    ]
    ours, theirs = race(
        partial(encode, x, out=out, threads=1), lambda: [step() for step in steps], rounds=9
    )
    versus(f"encode {x.dtype}, {label}", ours, "ggml widening + SIMD", theirs)


def one_row():
    x = weights(768)
    packed = gguf.quants.quantize(x, Q8_0)
    assert np.array_equal(encode(x), packed)
    for work, ours, theirs, data in [
        ("encode", encode, gguf.quants.quantize, x),
        ("decode", decode, gguf.quants.dequantize, packed),
    ]:
        times = race(partial(ours, data), partial(theirs, data, Q8_0))
        versus(f"{work} one row of 768", times[0], "gguf-py", times[1])


def threads():
    heading("Default threads over one thread", *(f"2^{power}" for power in POWERS))
    for name in ("encode", "decode", "check"):
        ratios = []
        for power in POWERS:
            x = weights(1 << power)
            packed = encode(x)
            call = {
                "encode": partial(encode, x),
                "decode": partial(decode, packed),
                "check": partial(check, x, packed),
            }[name]
            one, default = race(partial(call, threads=1), call, rounds=15)
            ratios.append(f"{one / default:.2f}x")
        row(name, *ratios)


def overheads():
    heading("Overhead", "Measured")
    first = "import numpy, q8codec; q8codec.encode(numpy.ones(32, 'f4'))"
    (ours, _), (bare, _) = race_processes(
        *([sys.executable, "-c", code] for code in (first, "import numpy")), rounds=9
    )
    row("import and first encode, beyond importing NumPy", duration(ours - bare))
    x = weights(8192, 8192)
    out, peaks = encode(x), []
    for view in (x, x.T, x[::-1, ::-1], x.reshape(-1, 2048).T):
        encode(view, out=out)
        tracemalloc.start()
        encode(view, out=out)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    row("extra memory for 64M values, worst memory order", f"{max(peaks) / 2**20:.1f} MiB")


heading("Work, one thread", "q8codec", "Peer", "Peer's time", "Speed-up")
speeds = {}
for label, shape in SIZES.items():
    speeds[label] = float32_rows(label, shape)
    narrow_rows(label, shape, bfloat16, CPU.ggml_cpu_bf16_to_fp32)
    narrow_rows(label, shape, np.float16, CPU.ggml_cpu_fp16_to_fp32)
one_row()
threads()
overheads()
if sys.argv[1:]:
    draw(speeds, sys.argv[1])
