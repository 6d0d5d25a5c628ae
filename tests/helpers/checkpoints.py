"""Edits to a Hugging Face folder, or to the GGUF made of it, that need no PyTorch."""

import json
from contextlib import contextmanager

import ml_dtypes  # noqa: F401 (lets safetensors read BF16)
from safetensors.numpy import load_file, save_file

import q8codec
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


def rewritten(path, keys=None, *, without=(), tensors=None):
    """A copy of a GGUF file beside it. `without` names tensors, and a key set to None goes too."""
    other = path.with_name("other.gguf")
    with q8codec.open_gguf(path) as model:
        metadata = {k: v for k, v in {**model.metadata, **(keys or {})}.items() if v is not None}
        kept = {name: t for name, t in model.tensors.items() if name not in without}
        q8codec.write_gguf(other, kept | (tensors or {}), metadata)
    return other
