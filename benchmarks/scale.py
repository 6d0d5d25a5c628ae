"""A 20 GB model with a tensor of more than 2^32 values, beside one a quarter of its size.

Needs 35 GB of disk, and frees it.
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided

import llama_cpp
from harness import Q8, heading, process, row, scratch, weights
from q8codec import open_gguf, write_gguf

WIDTH = 4096


def without_memory(rows, shift):
    """Each row starts one value after the last, so no two rows are alike."""
    pool = weights(rows + WIDTH + shift, dtype="f2")[shift:]
    return as_strided(pool, (rows, WIDTH), pool.strides * 2)


def last_rows(path):
    with open_gguf(path) as f:
        return [np.array(tensor.raw[-3:]) for tensor in f.tensors.values()]


heading("Model", "Command", "Seconds", "Seconds per GB of the model", "Peak MiB")
for rows in (300_000, 1_200_000):
    with scratch() as folder:
        source, q8, back = (folder / f"{name}.gguf" for name in ("source", "q8", "back"))
        tensors = {"a.weight": without_memory(rows, 0)}
        tensors |= {f"b{n}.weight": without_memory(rows * 26 // 100, n + 1) for n in range(4)}
        write_gguf(source, tensors)
        size, golden = (
            source.stat().st_size / 1e9,
            [llama_cpp.quantize(x[-3:]) for x in tensors.values()],
        )

        for command in (
            ["quantize", source, q8],
            ["verify", q8, "--source", source, "--require-exact"],
            ["dequantize", q8, back, "--dtype", "f16"],
        ):
            if command[0] == "dequantize":
                source.unlink()
            seconds, memory = process(Q8, *command)
            row(
                f"{size:.0f} GB",
                command[0],
                f"{seconds:.1f}",
                f"{seconds / size:.2f}",
                f"{memory:.0f}",
            )
        for packed, values, expected in zip(last_rows(q8), last_rows(back), golden, strict=True):
            assert np.array_equal(packed, expected)
            assert np.array_equal(values.view("f2"), llama_cpp.dequantize(expected).astype("f2"))
