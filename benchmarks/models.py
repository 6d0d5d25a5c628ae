"""Whole models: each command as a process, with its start-up, its fsync and its peak memory."""

import filecmp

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
from q8codec.codec.threads import available_cores

LLAMA_QUANTIZE, CORES = llama_cpp.program("llama-quantize", "native"), available_cores()


def beside(work, command, peer, rival, out, start_up=0):
    """With `start_up`, the rival is a limit and not a program that does the same work."""
    (time, memory), (other, its) = race_processes([Q8, *command], rival, outputs=[out], rounds=3)
    memories = f"{memory:,.0f}" if start_up else f"{memory:,.0f} against {its:,.0f}"
    versus(work, time, peer, other + start_up, memories)


def quantizing(work, source, out, *options):
    """Leaves the output beside the source, and gives its path."""
    ours, theirs = source.with_stem("ours"), [LLAMA_QUANTIZE, *options, source, out, "Q8_0", CORES]
    process(Q8, "quantize", *options, source, ours, "--force")
    process(*theirs)
    assert filecmp.cmp(ours, out, shallow=False)
    beside(work, ["quantize", *options, source, out], "llama-quantize", theirs, out)
    return ours


def copying(label, model, out, start_up):
    result, limit = model.with_stem("result"), "copying the result + start-up"
    for work, options in [
        ("dequantize to bf16", ["dequantize", "--dtype", "bf16"]),
        ("edit", ["edit", "--set", "general.name=edited"]),
    ]:
        process(Q8, *options, model, result)
        assert verify_model(result, model).exact
        rival = copy_command(result, out)
        beside(f"{work}, {label}", [*options, model, out], limit, rival, out, start_up)
        result.unlink()


def q4_k_m(folder, layers):
    """Two layers of random weights, as llama-quantize mixes them, repeated."""
    shapes = {f"attn_{part}": (2048, 2048) for part in ("q", "k", "v", "output")}
    shapes |= {"ffn_gate": (5632, 2048), "ffn_up": (5632, 2048), "ffn_down": (2048, 5632)}
    keys = {"context_length": 2048, "embedding_length": 2048, "block_count": 2}
    keys |= {"feed_forward_length": 5632}
    keys |= {"attention.head_count": 16, "attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {"general.architecture": "llama"} | {f"llama.{k}": v for k, v in keys.items()}
    plain, small, large = (folder / f"{name}.gguf" for name in ("plain", "small", "model"))
    tensors = {name: weights(*shape, dtype="f2") for name, shape in shapes.items()}
    write_gguf(
        plain, {f"blk.{n}.{k}.weight": x for n in (0, 1) for k, x in tensors.items()}, metadata
    )
    process(LLAMA_QUANTIZE, plain, small, "Q4_K_M")
    with open_gguf(small) as model:
        repeated = {
            f"blk.{n}.{name}.weight": model.tensors[f"blk.{n % 2}.{name}.weight"]
            for n in range(layers)
            for name in shapes
        }
        norms = [f"blk.{n}.{part}_norm" for n in range(layers) for part in ("attn", "ffn")]
        repeated |= {f"{name}.weight": np.ones(2048, "f4") for name in [*norms, "output_norm"]}
        repeated["token_embd.weight"] = weights(256, 2048, dtype="f2")
        write_gguf(large, repeated, {**model.metadata, "llama.block_count": layers})
    return large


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
    out, model = folder / "out.gguf", q4_k_m(folder, layers=66)
    quantizing("requantize Q4_K_M, 2 GB", model, out, "--allow-requantize")
    copying("Q4_K_M of 2 GB", model, out, start_up)
    for label, repeat in [("2.2 GB", 10), ("270 MB", 1)]:
        smollm.write_gguf(model, "bf16", repeat)
        packed = quantizing(f"quantize, {label}", model, out)
        refined, rival = ["--method", "refined"], [LLAMA_QUANTIZE, model, out, "Q8_0", CORES]
        command = ["quantize", model, out, *refined]
        beside(f"quantize refined, {label}", command, "llama-quantize", rival, out)
        copying(f"Q8_0 from {label}", packed, out, start_up)
    opening("270 MB", model)
    write_gguf(model, {"a": weights(2, 32)}, {"tokens": [f"token{n}" for n in range(250_000)]})
    opening("250,000 tokens", model)
    write_gguf(
        model, {f"blk.{n}.ffn.weight": np.zeros((1 + n % 7, 32), "f2") for n in range(50_000)}
    )
    opening("50,000 tensors", model)
