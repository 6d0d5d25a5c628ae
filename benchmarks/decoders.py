"""Each type's decoder on one thread, beside ggml compiled for this CPU, gguf-py and memset.

PYTHONPATH=scripts python benchmarks/decoders.py [TYPE ...]
"""

import ctypes
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import gguf
import numpy as np

import llama_cpp
from harness import heading, race, row
from q8codec import decode
from q8codec.formats.registry import FORMAT_IDS, format_named

GOLDENS = Path(__file__).parent.parent / "fixtures/codec"
IN_CACHE, IN_MEMORY = 1 << 17, 1 << 26

# In a new process, after another type, so that starting LLVM is not counted.
FIRST_USE = """
import sys, time, q8codec
q8codec.decode(bytes(34), dtype="f16")
start = time.process_time()
q8codec.decode(bytes(int(sys.argv[2])), type=sys.argv[1])
print(time.process_time() - start)
"""


def packed_weights(name, count):
    """Real blocks, repeated. Their codes are drawn afresh, so that no branch can learn them."""
    format = format_named(name)
    golden = GOLDENS / ("smollm2.q8" if name == "Q8_0" else f"{name}.blocks")
    real = np.fromfile(golden, format.dtype, 512 // format.block_values)
    columns = real.view(np.uint8).reshape(len(real), -1)
    random = np.random.default_rng(0)
    if format.block_values == 1:
        return random.choice(columns.ravel(), count)
    blocks = np.resize(real, count // format.block_values)
    for field in format.dtype.names:
        if "scale" not in field and field not in ("minimum", "exponent"):
            shape, dtype = blocks[field].shape, blocks[field].dtype
            blocks[field] = np.frombuffer(random.bytes(blocks[field].nbytes), dtype).reshape(shape)
    return blocks.view(np.uint8)


def gguf_py(name, packed):
    """Its call, or None for a type that it cannot decode."""
    try:
        call = partial(gguf.quants.dequantize, packed, gguf.GGMLQuantizationType[name])
        call()
    except (KeyError, NotImplementedError):
        return None
    return call


def in_cache(name, packed):
    """Seconds for q8codec, ggml, our Q8_0 decoder and, if it can, gguf-py."""
    out, q8_0 = np.empty(IN_CACHE, np.float32), packed_weights("Q8_0", IN_CACHE)
    calls = [
        partial(decode, packed, type=name, out=out, threads=1),
        llama_cpp.row_call(llama_cpp.block_type(name, True).dequantize_row, packed, out, out.size),
        partial(decode, q8_0, out=out, threads=1),
        gguf_py(name, packed),
    ]
    assert calls[0]().tobytes() == llama_cpp.dequantize(packed, name).tobytes()
    return race(*filter(None, calls), rounds=9, seconds=0.01)


def share_of_memset(name, small, out):
    packed = np.tile(small, IN_MEMORY // IN_CACHE)
    ours = partial(decode, packed, type=name, out=out, threads=1)
    assert (ours().reshape(-1, IN_CACHE) == llama_cpp.dequantize(small, name)).all()
    times = race(ours, partial(ctypes.memset, out.ctypes.data, 1, out.nbytes))
    return times[1] / times[0]


def first_use(name):
    command = [sys.executable, "-c", FIRST_USE, name, str(format_named(name).block_bytes)]
    return float(subprocess.check_output(command))


def main(names):
    out, ratios = np.ones(IN_MEMORY, np.float32), []
    heading(
        "Type",
        "G values/s in cache",
        "Beside ggml",
        "Beside our Q8_0",
        "Beside gguf-py",
        "64M values, beside memset",
        "First use",
    )
    for name in names:
        packed = packed_weights(name, IN_CACHE)
        ours, ggml, q8_0, *python = in_cache(name, packed)
        if name != "Q8_0":
            ratios.append(ggml / ours)
        row(
            name,
            f"{IN_CACHE / ours / 1e9:.1f}",
            f"{ggml / ours:.1f}x",
            f"{q8_0 / ours:.0%}",
            f"{python[0] / ours:.0f}x" if python else "-",
            f"{share_of_memset(name, packed, out):.0%}",
            f"{first_use(name) * 1e3:.0f} ms",
        )
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nBeside ggml, the geometric mean without Q8_0: {mean:.1f}x")


if __name__ == "__main__":
    main(sys.argv[1:] or FORMAT_IDS)
