"""The time and memory that a tokenizer adds to `q8 convert`.

    PYTHONPATH=scripts python benchmarks/tokenizer.py

The peer does only one step of what llama.cpp's converter does: it parses tokenizer.json.
"""

import json
import sys
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))

import harness
import smollm
from tokenizer_folders import FAMILIES, metadata_of, plain, rebuild

IN_A_PROCESS = """
import sys
from q8codec.convert.tokenizer import tokenizer_metadata
from q8codec.storage.locating import locate
folder = locate(sys.argv[1]).folder
tokenizer_metadata(folder, vocabulary_size=int(sys.argv[2]), config={}, architecture=sys.argv[3])
"""


def measure(name, folder, architecture="llama"):
    text = (folder / "tokenizer.json").read_bytes()
    model, keys = json.loads(text)["model"], plain(metadata_of(folder, architecture))
    assert all(keys["tokens"][id] == token for token, id in model["vocab"].items())
    assert "scores" in keys or len(keys["merges"]) == len(model["merges"])
    size = len(keys["tokens"])
    del model, keys
    ours, theirs = harness.race(
        partial(metadata_of, folder, architecture), partial(json.loads, text), rounds=3
    )
    _, memory = harness.process(sys.executable, "-c", IN_A_PROCESS, folder, size, architecture)
    harness.versus(f"{name}, {size:,} tokens", ours, "json.loads", theirs, f"{memory:.0f} MiB")


if __name__ == "__main__":
    harness.heading("Tokenizer", "q8codec", "Peer", "Time", "Ratio", "Peak of the process")
    measure("SmolLM2", smollm.folder())
    with harness.scratch() as scratch:
        for family in ("llama-3", "gemma-3-json", "gemma-4"):
            measure(family, rebuild(family, scratch / family), FAMILIES[family].architecture)
