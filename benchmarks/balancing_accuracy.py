"""What --balance does to a model's predictions, by llama-perplexity's KL divergence.

    python benchmarks/balancing_accuracy.py FOLDER MODEL TEXT TYPES [BUILD...]

For example: `work SmolLM2-135M-Instruct code Q8_0,Q4_K_M`. FOLDER keeps the original, its matrix
and its predictions for further runs. The texts are those of accuracy.py, and Python's argparse.py.
On two cores a row takes up to six minutes for SmolLM3-3B, and under one for the smallest models.
"""

import argparse
import inspect
import math
import sys
from pathlib import Path

import llama_cpp
from accuracy import BUILDS, dictionary, figure, manual, perplexity, write_text
from harness import heading, row
from q8codec import convert_model, quantize_model
from q8codec.codec.threads import available_cores

# Each model's owner, its own float type, and the chunks of 256 tokens to calibrate on and to run.
MODELS = {
    "SmolLM2-135M-Instruct": ("HuggingFaceTB", "bf16", 16, 16),
    "SmolLM2-360M-Instruct": ("HuggingFaceTB", "bf16", 16, 16),
    "SmolLM2-1.7B-Instruct": ("HuggingFaceTB", "bf16", 8, 8),
    "SmolLM3-3B": ("HuggingFaceTB", "bf16", 8, 16),
    "gpt2": ("openai-community", "f32", 16, 16),
}
TEXTS = {"manual": manual, "code": lambda: inspect.getsource(argparse)}
SETTINGS = "-c", 256, "-b", 256, "-t", available_cores()


def prepared(folder, model, text):
    """The original and its matrix and predictions, by b9222, which multiplies in float32."""
    owner, dtype, calibrated, run = MODELS[model]
    original, matrix, logits = (folder / f"{model}.{end}" for end in ("gguf", "imatrix", text))
    calibration, scoring = folder / "calibration.txt", folder / f"{text}.txt"
    if not calibration.exists():
        write_text(calibration, dictionary(folder))
    if not original.exists():
        convert_model(f"hf://{owner}/{model}", original, dtype=dtype)
    if not matrix.exists():
        options = "-f", calibration, "-o", matrix, "--no-ppl", "--chunks", calibrated
        llama_cpp.run("llama-imatrix", "-m", original, *options, *SETTINGS)
    if not logits.exists():
        scoring.write_text(TEXTS[text](), "utf-8")
        options = "-f", scoring, "--chunks", run, "--kl-divergence-base", logits
        perplexity("llama", "-m", original, *options, *SETTINGS)
    return original, matrix, logits


def divergence(path, build, logits):
    options = "--kl-divergence-base", logits, "--kl-divergence"
    return figure(r"Mean\s+KLD", perplexity(build, "-m", path, *options, *SETTINGS))


def measure(folder, model, text, types, *builds):
    original, matrix, logits = prepared(folder, model, text)
    plain, balanced = folder / "plain.gguf", folder / "balanced.gguf"
    heading("Model", "Text", "Type", "Build", "llama-quantize's", "Balanced", "Share")
    for kind in types.split(","):
        # These are llama-quantize's bytes. It ignores the matrix for Q8_0.
        theirs = None if kind == "Q8_0" else matrix
        quantize_model(original, plain, type=kind, imatrix=theirs, force=True)
        quantize_model(original, balanced, type=kind, imatrix=matrix, balance=True, force=True)
        for build in builds or BUILDS.values():
            old, new = figures = [divergence(path, build, logits) for path in (plain, balanced)]
            share = new[0] / old[0]
            spread = share * math.hypot(*(error / mean for mean, error in figures))
            cells = (f"{mean:.6f} ± {error:.6f}" for mean, error in figures)
            row(model, text, kind, build, *cells, f"{share:.2f} ± {spread:.2f}")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(exist_ok=True)
    measure(folder, *sys.argv[2:])
