"""A small model of each family that needs no PyTorch, and what llama.cpp's converter made of it.

A golden holds the model's JSON files and the shapes of its tensors, as transformers saved them.
The weights come from their names, so that only digests of the result need be stored.
"""

import hashlib
import json
import math
from collections import defaultdict

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from gguf_contents import model_keys, tensors_of
from seeded_models import CASES, write_tokenizer
from support import ROOT

FOLDER = ROOT / "fixtures/convert/families"
BY_FORMULA = ("rope_freqs.weight", "ssm_a")  # PyTorch rounds pow and exp in its own way

TWO_LAYERS = {"num_hidden_layers": 2}
FEW_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2}
FEW_MIXTRAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
ONE_OF_EACH = TWO_LAYERS | {"layer_types": ["sliding_attention", "full_attention"]}
# Cases of seeded_models, each with the settings that make it small.
GOLDENS = {
    "llama-3": TWO_LAYERS,
    "llama-biases": TWO_LAYERS,
    "smollm3": {"num_hidden_layers": 4},
    "mistral": TWO_LAYERS,
    "mixtral": TWO_LAYERS | FEW_MIXTRAL_EXPERTS,
    "qwen2-yarn": TWO_LAYERS,
    "qwen3": TWO_LAYERS,
    "qwen3-moe-stacks": TWO_LAYERS | FEW_EXPERTS,
    "qwen3.5": {"num_hidden_layers": 4},
    "qwen3.5-moe": {"num_hidden_layers": 4} | FEW_EXPERTS,
    "phi3-longrope": TWO_LAYERS,
    "gemma3-vision": {"num_hidden_layers": 6},
    "gemma4": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ONE_OF_EACH["layer_types"] * 2,
    },
    "gemma4-moe": ONE_OF_EACH,
    "gemma4-unified": ONE_OF_EACH,
    "gpt2": TWO_LAYERS,
    "bert": TWO_LAYERS,
    "roberta": TWO_LAYERS,
    "xlm-roberta-reranker": TWO_LAYERS,
    "gemma3-embedding": {"num_hidden_layers": 6},
    "qwen3-reranker": TWO_LAYERS,
}


def small_case(name, changes=None):
    case, changes = CASES[name], changes or GOLDENS[name]
    if "text_config" in case.settings:
        changes = {"text_config": case.settings["text_config"] | changes}
    return case._replace(settings=case.settings | changes)


def read(name):
    return json.loads((FOLDER / f"{name}.json").read_bytes())


def _weights(name, shape):
    """Multiples of 1/128, from a hash: NumPy's generators may change between versions."""
    codes = np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), np.int8)
    return (codes / np.float32(128)).astype(ml_dtypes.bfloat16).reshape(shape)


def write_model(name, golden, folder):
    write_tokenizer(CASES[name], folder)
    for path, content in golden["files"].items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(json.dumps(content))
    by_folder = defaultdict(dict)
    for path, shape in golden["shapes"].items():  # such as "2_Dense/linear.weight"
        parent, _, tensor = path.rpartition("/")
        by_folder[parent][tensor] = _weights(path, shape)
    for parent, weights in by_folder.items():
        save_file(weights, folder / parent / "model.safetensors", {"format": "pt"})
    return folder


def small_model(name, parent):
    return write_model(name, read(name), parent / name)


def contents(path):
    """A GGUF's part of a golden."""
    reader = gguf.GGUFReader(path)
    tensors = tensors_of(reader)
    by_formula = {n: tensors.pop(n)[1].tolist() for n in list(tensors) if n.endswith(BY_FORMULA)}
    digests = {
        name: f"{kind} {list(data.shape)} {hashlib.sha256(data.tobytes()).hexdigest()[:16]}"
        for name, (kind, data) in tensors.items()
    }
    return {"keys": model_keys(reader), "digests": digests, "by_formula": by_formula}
