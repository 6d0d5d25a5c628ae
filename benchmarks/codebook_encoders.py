"""The encoders of IQ1 to IQ3 on one thread, beside ggml compiled for this CPU, on real weights.

PYTHONPATH=scripts python benchmarks/codebook_encoders.py [TYPE ...]

The bytes are checked against b9222's first. A first use is the first call in a new process.
"""

import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np

import llama_cpp
import smollm
from harness import duration, heading, race, row, weights
from q8codec import encode
from q8codec.formats.registry import needs_importances

TYPES = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
_FIRST_USE = """
import sys, time, numpy as np, q8codec
x = np.linspace(1, 2, 256, dtype="f4")
start = time.perf_counter()
q8codec.encode(x, type=sys.argv[1], importance=x)
print(time.perf_counter() - start)
"""


def first_use(name):
    command = [sys.executable, "-c", _FIRST_USE, name]
    return min(float(subprocess.check_output(command)) for _ in range(3))


def ggml_set_up(name):
    """Its tables are made once in a process, and IQ1_M has IQ1_S's."""
    start = time.perf_counter()
    llama_cpp.encode(np.ones((1, 256)), name, np.ones(256), newer=True)
    return time.perf_counter() - start


def main(names):
    # Of this model's matrices, only these have rows of whole blocks.
    rows = [values[:4] for name, values in sorted(smollm.weights().items()) if "down_proj" in name]
    x = np.vstack(rows).astype(np.float32)
    uneven, ratios = np.exp(weights(x.shape[1])), {}
    heading("Type", "Importances", "M values/s", "ggml's", "Beside ggml", "First use", "ggml's")
    for name in names:
        starts = duration(first_use(name)), duration(ggml_set_up(name))
        for importance in [uneven] if needs_importances(name) else [uneven, None]:
            out = llama_cpp.encode(x, name, importance)
            assert encode(x, type=name, importance=importance).tobytes() == out.tobytes()
            ours, ggml = race(
                partial(encode, x, type=name, importance=importance, out=out, threads=1),
                partial(llama_cpp.encode, x, name, importance, newer=True, out=out),
                rounds=10,
            )
            ratios.setdefault(name, []).append(ggml / ours)
            speeds = (f"{x.size / seconds / 1e6:.1f}" for seconds in (ours, ggml))
            row(
                name,
                "without" if importance is None else "with",
                *speeds,
                f"{ggml / ours:.1f}x",
                *starts,
            )
    least = [min(found) for found in ratios.values()]
    mean = statistics.geometric_mean(least)
    print(f"\nBeside ggml: the geometric mean is {mean:.1f}x, and the least {min(least):.1f}x.")


if __name__ == "__main__":
    main(sys.argv[1:] or TYPES)
