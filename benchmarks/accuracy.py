"""What each method does to a model: weight error, and KL divergence from the BF16 original.

The text is the Python reference that ships with the interpreter. Optional argument: chunks of 512.
"""

import re
import sys
from pydoc_data.topics import topics

import llama_cpp
import smollm
from harness import heading, row, scratch
from q8codec import quantize_model, verify_model


def divergence(model, logits):
    options = "--kl-divergence-base", logits, "--kl-divergence"
    done = llama_cpp.run("llama-perplexity", "-m", model, "-c", 512, *options)
    output = done.stdout + done.stderr
    figures = (
        re.search(rf"{name}:\s*(\S+) ±\s*(\S+)", output) for name in (r"Mean\s+KLD", "Same top p")
    )
    return [" ± ".join(figure.groups()) for figure in figures]


with scratch() as folder:
    source, logits, text = (
        smollm.write_gguf(folder / "bf16.gguf", "bf16"),
        folder / "logits",
        folder / "text",
    )
    text.write_text(" ".join(" ".join(topics[name] for name in sorted(topics)).split()), "utf-8")
    # In F32, which holds BF16 exactly: given BF16 weights, llama.cpp rounds activations to BF16.
    original = smollm.write_gguf(folder / "f32.gguf", "f32")
    options = "-c", 512, "--chunks", (sys.argv[1:] or [100])[0], "--kl-divergence-base", logits
    llama_cpp.run("llama-perplexity", "-m", original, "-f", text, *options)

    heading("Method", "Weight RMSE", "Mean KL divergence", "Same top token, %")
    for method in ("reference", "refined"):
        model = folder / f"{method}.gguf"
        quantize_model(source, model, method=method)
        report = verify_model(model, source)
        assert report.ok
        sizes = [(t.shape[0] * t.shape[1], t.check.rmse) for t in report.tensors if t.check]
        rmse = (sum(n * error**2 for n, error in sizes) / sum(n for n, _ in sizes)) ** 0.5
        row(method, f"{rmse:.6f}", *divergence(model, logits))
