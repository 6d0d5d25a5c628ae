"""What each method does to a model's predictions: their KL divergence from the original's.

The importance matrix comes from Ambrose Bierce's The Devil's Dictionary (public domain), which is
fetched as Debian's dict-devil. The models are scored on the Python reference that ships with the
interpreter (PSF licence). Arguments name the models to measure; without any, it does both, which
takes about ten minutes on one core.
"""

import gzip
import math
import re
import subprocess
import sys
from pydoc_data.topics import topics

import llama_cpp
import smollm
from harness import heading, row, scratch
from q8codec import convert_model, verify_model

CHUNKS = {smollm.NAME: 16, "openai-community/gpt2": 8}  # of 512 tokens, of each text
BUILDS = {"b9222": "llama", "built for this CPU": "native"}


def write_text(path, text):
    path.write_text(" ".join(text.split()), "utf-8")
    return path


def dictionary(folder):
    subprocess.run(["apt-get", "-qq", "download", "dict-devil"], cwd=folder, check=True)
    subprocess.run(["dpkg-deb", "--extract", *folder.glob("*.deb"), folder / "deb"], check=True)
    text = gzip.decompress((folder / "deb/usr/share/dictd/devil.dict.dz").read_bytes()).decode()
    return text[text.index("ABASEMENT") :]  # the first entry


def manual():
    return " ".join(topics[name] for name in sorted(topics))


def perplexity(build, *options):
    done = llama_cpp.run("llama-perplexity", *options, build=build)
    return done.stdout + done.stderr


def figure(name, output):
    return tuple(map(float, re.search(rf"{name}:\s*(\S+) ±\s*(\S+)", output).groups()))


def measure(name, folder, calibration, scoring):
    # In F32, which holds BF16 exactly: given BF16 weights, llama.cpp rounds activations to BF16.
    original, matrix, logits = folder / "f32.gguf", folder / "imatrix.gguf", folder / "logits"
    sizes = "-c", 512, "--chunks", CHUNKS[name]
    convert_model(f"hf://{name}", original, dtype="f32", force=True)
    llama_cpp.run(
        "llama-imatrix", "-m", original, "-f", calibration, "-o", matrix, "--no-ppl", *sizes
    )
    methods = {"reference": {}, "refined": {"method": "refined"}, "weighted": {"imatrix": matrix}}
    for method, options in methods.items():
        convert_model(f"hf://{name}", folder / f"{method}.gguf", force=True, **options)
        assert verify_model(folder / f"{method}.gguf", original).ok

    heading(name, "Method", "Mean KL divergence", "Of the reference's", "Same top token, %")
    for label, build in BUILDS.items():
        base = *sizes, "--kl-divergence-base", logits
        perplexity(build, "-m", original, "-f", scoring, *base)
        divergences = {}
        for method in methods:
            output = perplexity(build, "-m", folder / f"{method}.gguf", *base, "--kl-divergence")
            mean, error = divergences[method] = figure(r"Mean\s+KLD", output)
            reference, reference_error = divergences["reference"]
            ratio = mean / reference
            spread = ratio * math.hypot(error / mean, reference_error / reference)
            share = "" if method == "reference" else f"{ratio:.3f} ± {spread:.3f}"
            same = "{:.1f} ± {:.1f}".format(*figure("Same top p", output))
            row(label, method, f"{mean:.6f} ± {error:.6f}", share, same)


if __name__ == "__main__":
    with scratch() as folder:
        calibration = write_text(folder / "calibration.txt", dictionary(folder))
        scoring = write_text(folder / "scoring.txt", manual())
        for name in sys.argv[1:] or CHUNKS:
            measure(name, folder, calibration, scoring)
