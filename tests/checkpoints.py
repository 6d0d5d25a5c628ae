"""Edits to a Hugging Face folder that need no PyTorch."""

import json
from contextlib import contextmanager

import ml_dtypes  # noqa: F401 (lets safetensors read BF16)
from safetensors.numpy import load_file, save_file

from support import ROOT

TINY_LLAMA = ROOT / "fixtures/convert/tiny-llama"
TINY_LLAMA_Q8 = ROOT / "fixtures/convert/tiny-llama-q8.gguf"  # by llama.cpp's converter
REMOVE = object()


def configure(folder, changes, name="config.json"):
    config = json.loads((folder / name).read_bytes()) | changes
    (folder / name).write_text(json.dumps({k: v for k, v in config.items() if v is not REMOVE}))


@contextmanager
def editing_weights(folder, metadata=None):
    weights = load_file(folder / "model.safetensors")
    yield weights
    save_file(weights, folder / "model.safetensors", metadata)
