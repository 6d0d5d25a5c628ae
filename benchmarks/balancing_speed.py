"""`q8 quantize --imatrix --balance` beside the same job without it, on SmolLM2-1.7B by default.

The importances are random: the work takes the same steps whatever they are.
"""

import sys

import numpy as np

from fuzz_imatrix import dat_bytes
from harness import Q8, duration, heading, process, race_processes, row, scratch, weights
from q8codec import convert_model, open_gguf, verify_model

(source,) = sys.argv[1:] or ["hf://HuggingFaceTB/SmolLM2-1.7B-Instruct"]

with scratch() as folder:
    model, matrix, output = (folder / name for name in ("model.gguf", "imatrix.dat", "out.gguf"))
    convert_model(source, model, dtype="bf16")
    with open_gguf(model) as file:
        layers = [t for t in file.tensors.values() if t.name.startswith("blk.") and t.ndim > 1]
        matrix.write_bytes(dat_bytes({t.name: np.exp(weights(t.shape[-1])) for t in layers}))

    heading("Type", "Plain", "Balanced", "Ratio", "Peak MiB, plain", "Balanced")
    for kind in ("Q8_0", "Q6_K", "Q4_K_M"):
        plain = [Q8, "quantize", "--force", "--imatrix", matrix, model, output, kind]
        process(*plain, "--balance")
        assert verify_model(output, model, imatrix=matrix).exact
        runs = race_processes(plain, [*plain, "--balance"], outputs=[output], rounds=2)
        (before, memory), (after, more) = runs
        times = duration(before), duration(after), f"{after / before:.2f}"
        row(kind, *times, f"{memory:.0f}", f"{more:.0f}")
