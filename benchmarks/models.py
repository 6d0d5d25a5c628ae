"""Whole models: each command as a process, with its start-up, its fsync and its peak memory."""

import filecmp
import os

import gguf
import numpy as np

import llama_cpp
import smollm
from harness import (
    Q8,
    copy_command,
    duration,
    heading,
    process,
    race,
    race_processes,
    row,
    scratch,
    versus,
    weights,
)
from q8codec import open_gguf, verify_model, write_gguf


def commands(folder, label, source, start_up):
    ours, theirs, back, out = (
        folder / f"{name}.gguf" for name in ("ours", "theirs", "back", "out")
    )
    llama_quantize = llama_cpp.program("llama-quantize")
    process(Q8, "quantize", source, ours, "--force")
    process(llama_quantize, source, theirs, "Q8_0")
    assert filecmp.cmp(ours, theirs, shallow=False)
    process(Q8, "dequantize", ours, back, "--dtype", "bf16", "--force")
    assert verify_model(back, theirs).ok
    cores = len(os.sched_getaffinity(0))
    for work, command, peer, rival, allowance in [
        (
            "quantize",
            ["quantize", source, out],
            "llama-quantize",
            [llama_quantize, source, out, "Q8_0", cores],
            0,
        ),
        (
            "quantize refined",
            ["quantize", source, out, "--method", "refined"],
            "llama-quantize",
            [llama_quantize, source, out, "Q8_0", cores],
            0,
        ),
        (
            "dequantize to bf16",
            ["dequantize", ours, out, "--dtype", "bf16"],
            "copying the result + start-up",
            copy_command(back, out),
            start_up,
        ),
        (
            "verify --source",
            ["verify", ours, "--source", source],
            "reading both + start-up",
            ["cat", ours, source],
            start_up,
        ),
    ]:
        (time, memory), (other, its_memory) = race_processes([Q8, *command], rival, outputs=[out])
        memories = f"{memory:,.0f}" + f" against {its_memory:,.0f}" * (not allowance)
        versus(f"{work}, {label}", time, peer, other + allowance, memories)


def opening(label, path):
    def ours():
        with open_gguf(path) as f:
            return [(t.name, t.shape, t.type) for t in f.tensors.values()]

    def theirs():
        return [(t.name, t.shape, t.tensor_type) for t in gguf.GGUFReader(path).tensors]

    assert [name for name, *_ in ours()] == [name for name, *_ in theirs()]
    time, other = race(ours, theirs, rounds=3, seconds=0.3)
    versus(f"open and list, {label}", time, "GGUFReader", other, "")


with scratch() as folder:
    write_gguf(tiny := folder / "tiny.gguf", {"a.weight": weights(2, 32)})
    ((start_up, memory),) = race_processes([Q8, "quantize", tiny, folder / "out.gguf", "--force"])
    heading("Work", "q8codec", "Peer", "Peer's time", "Speed-up", "Peak MiB")
    row("start-up: quantize two blocks", duration(start_up), "", "", "", f"{memory:.0f}")
    for label, repeat in [("2.2 GB", 10), ("270 MB", 1)]:
        model = smollm.write_gguf(folder / "model.gguf", "bf16", repeat)
        commands(folder, label, model, start_up)
    opening("270 MB", model)
    write_gguf(model, {"a": weights(2, 32)}, {"tokens": [f"token{n}" for n in range(250_000)]})
    opening("250,000 tokens", model)
    write_gguf(
        model, {f"blk.{n}.ffn.weight": np.zeros((1 + n % 7, 32), "f2") for n in range(50_000)}
    )
    opening("50,000 tensors", model)
