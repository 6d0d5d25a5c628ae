"""`q8 quantize --imatrix` beside llama-quantize compiled for this CPU, on the 2.2 GB model.

llama-quantize reads the matrix and ignores it for Q8_0. The importances here are random: the
search takes the same steps whatever they are.
"""

import numpy as np

import llama_cpp
import smollm
from fuzz_imatrix import dat_bytes
from harness import Q8, heading, process, race_processes, scratch, versus, weights
from q8codec import open_gguf, verify_model
from q8codec.codec.threads import available_cores

with scratch() as folder:
    model = smollm.write_gguf(folder / "model.gguf", "bf16", repeat=10)
    matrix, output = folder / "imatrix.dat", folder / "q8.gguf"
    with open_gguf(model) as file:
        layers = [t for t in file.tensors.values() if t.name.startswith("blk.") and t.ndim > 1]
        matrix.write_bytes(dat_bytes({t.name: np.exp(weights(t.shape[-1])) for t in layers}))

    arguments = "--imatrix", matrix, model, output, "Q8_0", available_cores()
    ours, theirs = (
        [Q8, "quantize", *arguments],
        [llama_cpp.program("llama-quantize", "native"), *arguments],
    )
    process(*ours)
    assert verify_model(output, model).ok

    heading("Work", "q8codec", "Peer", "Peer's time", "Speed-up", "Peak MiB", "Peer's")
    (time, memory), (other, other_memory) = race_processes(ours, theirs, outputs=[output], rounds=3)
    versus(
        "quantize --imatrix, 2.2 GB",
        time,
        "llama-quantize",
        other,
        f"{memory:.0f}",
        f"{other_memory:.0f}",
    )
