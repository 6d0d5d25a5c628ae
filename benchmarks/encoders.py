"""Each type's encoders on one thread, beside ggml compiled for this CPU and beside the CPU's peak.

PYTHONPATH=scripts python benchmarks/encoders.py [TYPE ...]

The bytes are checked against the unfused reference's first. IQ1 to IQ3 are in codebook_encoders.py.
"""

import statistics
import sys
import time
from functools import partial

import numpy as np

import llama_cpp
from harness import heading, race, row, weights
from q8codec import encode
from q8codec.formats.floats import FLOAT32
from q8codec.formats.registry import ENCODED_FORMATS, encoders_of, takes_importances
from q8codec.jit import kernel as jit
from q8codec.jit.program import Address, Program
from q8codec.jit.vector import F32, Int64

SHAPE = 256, 2048
# The operations for each value in the trials of spec/encoders.md, without importances and with
# them: 9 in a trial of `centred`, and 17 in one of `line`. `uneven` has 6, once it has the two
# levels that a value can get. Whatever comes before and after the trials counts as lost time.
CENTRED, LINE, UNEVEN = 19 * 9, 17, 15 * 6
OPERATIONS = {
    **dict.fromkeys(["Q4_0", "Q5_0", "Q3_K"], (None, CENTRED)),
    **dict.fromkeys(["Q4_1", "Q5_1"], (None, 37 * LINE)),
    **dict.fromkeys(["Q2_K", "Q5_K"], (16 * LINE, 37 * LINE)),
    **dict.fromkeys(["IQ4_NL", "IQ4_XS"], (UNEVEN, UNEVEN)),
    "Q4_K": (21 * LINE, 37 * LINE),
    "Q6_K": (CENTRED, CENTRED),
}
CHAINS, ROUNDS = 14, 100_000


@jit.kernel
def multiply_and_add(program: Program, numbers: Address, rounds: Int64) -> None:
    """Independent products and sums, all in registers."""
    lanes = program.target.float_lanes
    homes = [numbers + 4 * lanes * i for i in range(CHAINS + 1)]
    one, *chains = (program.variable(home.load(F32, lanes)) for home in homes)
    with program.loop(rounds):
        for i, chain in enumerate(chains):
            chain.value = chain.value + one.value if i % 2 else chain.value * one.value
    for home, chain in zip(homes[1:], chains, strict=True):
        home.store(chain.value)


def peak():
    """Operations on one float32 in a second."""
    (seconds,) = race(partial(multiply_and_add.variant(), np.ones(256, np.float32), ROUNDS))
    return CHAINS * ROUNDS * jit.host().float_lanes / seconds


def seconds_to_compile(name, weighted):
    start = time.perf_counter()
    encoders_of(name)[weighted].compile(FLOAT32, False)
    return time.perf_counter() - start


def main(names):
    x, most, ratios = weights(*SHAPE) * np.float32(0.02), peak(), []
    uneven = np.exp(weights(SHAPE[1]))
    heading("Type", "Importances", "M values/s", "ggml's", "Beside ggml", "Of peak", "Compiling")
    for name in names:
        for weighted, importance in enumerate([None, uneven][: len(encoders_of(name))]):
            compiling = seconds_to_compile(name, weighted)
            out = llama_cpp.encode(x, name, importance)
            assert encode(x, type=name, importance=importance).tobytes() == out.tobytes()
            ours, *builds = race(
                partial(encode, x, type=name, importance=importance, out=out, threads=1),
                partial(llama_cpp.encode, x, name, importance, newer=True, out=out),
                partial(llama_cpp.encode, x, name, importance, out=out),  # faster for NVFP4
            )
            ggml = min(builds)
            ratios.append(ggml / ours)
            operations = OPERATIONS.get(name, [None])[weighted]
            row(
                name,
                "with" if weighted else "without",
                *(f"{x.size / seconds / 1e6:,.0f}" for seconds in (ours, ggml)),
                f"{ggml / ours:.1f}x",
                f"{operations * x.size / ours / most:.0%}" if operations else "-",
                f"{compiling * 1e3:.0f} ms",
            )
    mean = statistics.geometric_mean(ratios)
    print(f"\nBeside ggml: the geometric mean is {mean:.1f}x, and the least {min(ratios):.1f}x.")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1:])
    else:
        main([name for name in ENCODED_FORMATS if name in OPERATIONS])
        main([name for name in ENCODED_FORMATS if not takes_importances(name)])
