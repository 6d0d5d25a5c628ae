"""`matmul` beside ggml's mul_mat compiled for this CPU, NumPy on float32, and reading the blocks.

With the argument `recipes`, it measures the two recipes of docs/matmul.md instead.
"""

import ctypes
import functools
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import q8codec
from harness import Q8_0, duration, heading, native_ggml, race, row, scratch, weights

OUT_OF_CACHE = 1 << 28  # values
F32 = 0  # ggml's number for the type


SEARCH = """
from neighbours import *
stored = q8codec.open_gguf("embeddings.gguf").tensors["embeddings"]
query, count = stored[0], 1
"""
GENERATE = """
from packed_model import *
model, count = {}, 64
options = dict(min_new_tokens=count, max_new_tokens=count, do_sample=False)
work = lambda: model.generate(torch.arange(100, 108)[None], **options)
"""
RECIPES = {
    ("Queries", "packed"): SEARCH + "work = lambda: nearest(query, stored)",
    ("Queries", "float32"): SEARCH
    + "x = stored.decode(); work = lambda: np.argpartition(x @ query, -10)",
    ("Tokens", "packed"): GENERATE.format('load_packed("smollm2.gguf")'),
    ("Tokens", "float32"): GENERATE.format(
        "AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)"
    ),
}
MEASURE = """
import re, timeit
rate = count / min(timeit.repeat(work, number=1, repeat=3))
print(f"{rate:.1f}", int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10)
"""


class _InitParams(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("memory", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class _Plan(ctypes.Structure):
    _fields_ = (
        ("work_size", ctypes.c_size_t),
        ("work", ctypes.c_void_p),
        ("rest", ctypes.c_char * 64),
    )


def ggml_product(x, packed):
    """A call of mul_mat on one thread, its result, and the copy of the rows that it reads."""
    base, cpu = native_ggml()

    def call(name, *arguments):
        function = getattr(base, name)
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    # The memory is NumPy's, so that both sides get the same kind of pages.
    memory = np.empty(packed.nbytes + x.nbytes + 4 * len(x) * len(packed) + (4 << 20), np.uint8)
    context = call("ggml_init", _InitParams(memory.size, memory.ctypes.data, False))

    def view(tensor, shape, dtype):
        start = call("ggml_get_data", tensor).value - memory.ctypes.data
        return np.ndarray(shape, dtype, memory, start)

    width = ctypes.c_int64(x.shape[1])
    rows = call("ggml_new_tensor_2d", context, int(Q8_0), width, ctypes.c_int64(len(packed)))
    vectors = call("ggml_new_tensor_2d", context, F32, width, ctypes.c_int64(len(x)))
    shared = view(rows, packed.shape, np.uint8)
    shared[...], view(vectors, x.shape, np.float32)[...] = packed, x
    product, graph = call("ggml_mul_mat", context, rows, vectors), call("ggml_new_graph", context)
    base.ggml_build_forward_expand(graph, product)
    cpu.ggml_graph_plan.restype = _Plan
    plan = cpu.ggml_graph_plan(graph, 1, None)
    work = np.empty(plan.work_size, np.uint8)
    plan.work = work.ctypes.data
    compute = functools.partial(cpu.ggml_graph_compute, graph, ctypes.byref(plan))
    compute.keeps = work
    return compute, view(product, (len(x), len(packed)), np.float32), shared


def packed_rows(rows, width):
    return np.resize(q8codec.encode(weights(1024, width)), (rows, width // 32 * 34))


def prepare(vectors, rows, width):
    """Our call and ggml's on the same memory, after checking both, and their relative errors."""
    x = weights(vectors + 1024, width)[1024:]
    theirs, result, packed = ggml_product(x, packed_rows(rows, width))
    out = np.empty_like(result)
    ours = functools.partial(q8codec.matmul, x, packed, out=out, threads=1)
    ours(), theirs()
    exact = x.astype(float) @ q8codec.decode(packed[-256:]).T
    errors = [np.linalg.norm(y[:, -256:] - exact) / np.linalg.norm(exact) for y in (out, result)]
    assert errors[0] < 1e-6
    assert errors[1] < 1e-2
    return x, packed, ours, theirs, "{:.0e} and {:.0e}".format(*errors)


def one_vector():
    heading(
        "One vector: width", "G weights/s", "x ggml", "x reading", "x NumPy", "Error, and ggml's"
    )
    for width in (384, 576, 1024, 4096):
        x, packed, ours, theirs, errors = prepare(1, OUT_OF_CACHE // width, width)
        words, floats = (
            packed.reshape(-1)[: packed.size // 8 * 8].view("i8"),
            q8codec.decode(packed),
        )
        time, *others = race(
            ours, theirs, words.max, functools.partial(np.dot, floats, x[0]), rounds=9
        )
        row(width, f"{floats.size / time / 1e9:.1f}", *(f"{t / time:.2f}" for t in others), errors)


def in_tiles(x, packed):
    """The other way to do a batch: decode some rows, and give them to BLAS."""
    return [x @ q8codec.decode(packed[top : top + 128]).T for top in range(0, len(packed), 128)]


def batches(rows=4096, width=4096):
    heading("Vectors", "G multiply-adds/s", "x ggml", "x BLAS in tiles", "x NumPy", "Extra KiB")
    for vectors in (2, 3, 4, 8, 16, 64, 256):
        x, packed, ours, theirs, _ = prepare(vectors, rows, width)
        plain = functools.partial(np.dot, x, q8codec.decode(packed).T)
        time, *others = race(ours, theirs, functools.partial(in_tiles, x, packed), plain)
        tracemalloc.start()
        ours()
        extra = tracemalloc.get_traced_memory()[1] >> 10
        tracemalloc.stop()
        speed = vectors * rows * width / time / 1e9
        row(vectors, f"{speed:.1f}", *(f"{t / time:.2f}" for t in others), extra)


def threads():
    heading("Vectors, rows, width", "One thread", "Default threads", "Gain")
    for vectors, rows, width in [
        (1, 1536, 576), (1, 16384, 4096), (1, 1 << 20, 384), (8, 4096, 4096), (256, 1536, 576),
    ]:  # fmt: skip
        call = functools.partial(q8codec.matmul, weights(vectors, width), packed_rows(rows, width))
        one, default = race(functools.partial(call, threads=1), call)
        row((vectors, rows, width), duration(one), duration(default), f"{one / default:.2f}x")


def recipes(folder):
    """Each runs in a process of its own, which prints its rate and its memory."""
    page = (Path(__file__).parent.parent / "docs/matmul.md").read_text("utf-8")
    codes = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    for name, code in zip(["neighbours", "packed_model"], codes, strict=True):
        (folder / f"{name}.py").write_text(code, "utf-8")
        subprocess.run([sys.executable, f"{name}.py"], cwd=folder, check=True)  # makes its file
    heading("Recipe", "Weights", "Per second", "Resident MiB")
    for (recipe, kind), setup in RECIPES.items():
        command = [sys.executable, "-c", setup + MEASURE]
        row(recipe, kind, *subprocess.check_output(command, cwd=folder, text=True).split())


if __name__ == "__main__" and sys.argv[1:] == ["recipes"]:
    with scratch() as folder:
        recipes(folder)
elif __name__ == "__main__":
    with threadpool_limits(1):
        one_vector()
        batches()
    threads()
