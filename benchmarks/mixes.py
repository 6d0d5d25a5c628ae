"""The smaller types of a release, as whole processes, beside llama.cpp built for this CPU.

That build fuses, so the bytes are checked against b9222's, which does not.

PYTHONPATH=scripts python benchmarks/mixes.py [MIX ...]

A mix whose name ends in + is made with importances. llama-quantize takes minutes for each IQ mix.
"""

import filecmp
import sys

import numpy as np
from huggingface_hub import snapshot_download

import llama_cpp
import smollm
from harness import Q8, duration, heading, process, race_processes, row, scratch, versus
from q8codec import open_gguf, write_gguf
from q8codec.codec.threads import available_cores

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FUSED, UNFUSED = (llama_cpp.program("llama-quantize", build) for build in ("native", "llama"))
CONVERTER = [sys.executable, llama_cpp.installed("newer/convert_hf_to_gguf.py")]
CORES = available_cores()


def write_imatrix(source, path):
    """Made up: a search takes as long whatever the importances are."""
    random, tensors = np.random.default_rng(0), {}
    with open_gguf(source) as model:
        for name, tensor in model.tensors.items():
            if name.startswith("blk.") and tensor.ndim == 2:
                tensors[f"{name}.in_sum2"] = random.lognormal(size=(1, tensor.shape[1])).astype(
                    "f4"
                )
                tensors[f"{name}.counts"] = np.full((1, 1), 512, "f4")
    keys = {"datasets": ["none"], "chunk_count": np.uint32(1), "chunk_size": np.uint32(512)}
    write_gguf(path, tensors, {f"imatrix.{key}": value for key, value in keys.items()})


def same_tensors(a, b):
    with open_gguf(a) as first, open_gguf(b) as second:
        pairs = zip(first.tensors.values(), second.tensors.values(), strict=True)
        return all(x.type == y.type and x.raw.tobytes() == y.raw.tobytes() for x, y in pairs)


def require_b9222s_bytes(source, mix, options):
    ours, theirs = source.with_stem("ours"), source.with_stem("theirs")
    process(Q8, "quantize", *options, source, ours, mix, "--force")
    process(UNFUSED, *options, source, theirs, mix, CORES)
    assert same_tensors(ours, theirs)


def timed(out, *command, rounds):
    return race_processes(command, outputs=[out], rounds=rounds)[0]


def compare(label, checkpoint, folder, runs, *, is_small):
    source, imatrix, out = (folder / f"{name}.gguf" for name in ("bf16", "imatrix", "out"))
    converting, _ = process(*CONVERTER, checkpoint, "--outtype", "bf16", "--outfile", source)
    process(Q8, "convert", checkpoint, source, "--dtype", "bf16", "--force")
    write_imatrix(source, imatrix)
    for mix, weighted in runs:
        options = ["--imatrix", imatrix] * weighted
        if is_small:  # the same kernels then serve the large model
            require_b9222s_bytes(source, mix, options)
        ours = [Q8, "quantize", *options, source, out, mix]
        peer, its = timed(out, FUSED, *options, source, out, mix, CORES, rounds=1)
        time, memory = timed(out, *ours, rounds=3)
        work = f"{label} to {mix}{' with --imatrix' * weighted}"
        versus(f"quantize {work}", time, "llama-quantize", peer, f"{memory:.0f} against {its:.0f}")
        if (mix, weighted) == ("Q4_K_M", False):
            quantized = out.rename(folder / "quantized.gguf")
            direct, memory = timed(out, Q8, "convert", checkpoint, out, "--dtype", mix, rounds=3)
            assert filecmp.cmp(out, quantized, shallow=False)
            both = "the converter and llama-quantize"
            versus(f"convert {work}", direct, both, converting + peer, f"{memory:.0f}")
            alone, _ = timed(out, *ours, "--threads", 1, rounds=2)
            row(f"quantize {work}, one thread", duration(alone), "", "", f"{alone / time:.2f}x", "")


WORDS = sys.argv[1:] or ["Q4_K_M", "Q6_K", "IQ4_XS", "Q4_K_M+", "IQ2_M+", "IQ3_M+"]
RUNS = [(word.removesuffix("+"), word.endswith("+")) for word in WORDS]
heading("Work", "q8codec", "Peer", "Peer's time", "Speed-up", "Peak MiB")
files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
with scratch() as folder:
    compare("135M", smollm.folder(), folder, RUNS, is_small=True)
    compare("1.7B", snapshot_download(LARGE, allow_patterns=files), folder, RUNS, is_small=False)
