"""The lowest SNR that ggml's quantizers give real weights, beside verify's floors.

    python benchmarks/floors.py [ROWS]

Each type is made by `ggml_quantize_chunk`, as in llama-quantize, with and without importances. Of
every matrix of three models it takes ROWS rows (16): half spread evenly, and half those with the
largest outliers. It fails if verify's rules would fail any of them.
"""

import ctypes
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import llama_cpp
import smollm
from harness import heading, row
from q8codec.codec.comparing import FloatRun, compare_runs
from q8codec.formats.floats import FLOAT32
from q8codec.verify.tensors.floors import FLOORS, RegionRule

MODELS = [smollm.NAME, "openai-community/gpt2", "google-bert/bert-base-cased"]
TEXT = (Path(__file__).parent.parent / "LICENSE").read_text()
ROWS = int(sys.argv[1]) if sys.argv[1:] else 16


def sample(matrix, importance):
    width = matrix.shape[1] // 256 * 256
    matrix = matrix[:, :width]
    spiky = np.argsort(np.abs(matrix).max(1) / matrix.std(1))[-ROWS // 2 :]
    even = np.linspace(0, len(matrix) - 1, ROWS // 2).astype(int)
    return np.ascontiguousarray(matrix[np.union1d(spiky, even)]), importance[:width].copy()


def real_matrices(name):
    """With importances as llama-imatrix records them: the mean square of each input."""
    model, found = transformers.AutoModel.from_pretrained(name, dtype=torch.float32), []

    def record(layer, inputs):
        weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
        importance = inputs[0].reshape(-1, weight.shape[1]).square().mean(0)
        found.append(sample(weight.detach().numpy(), importance.numpy()))

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D):
            layer.register_forward_pre_hook(record)
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt"))
    embedding = model.get_input_embeddings().weight.detach().numpy()
    return [*found, sample(embedding, np.ones(embedding.shape[1], np.float32))]


def round_trip(name, x, importance):
    kind = llama_cpp.block_type(name)
    packed = np.zeros(x.size // kind.values * kind.bytes, np.uint8)
    weights = None if importance is None else importance.ctypes
    sizes = map(ctypes.c_int64, (0, *x.shape))
    kind.library.ggml_quantize_chunk(kind.id, x.ctypes, packed.ctypes, *sizes, weights)
    return llama_cpp.dequantize(packed, name)


def lowest(name, matrices, weighted):
    """The lowest SNR of a tensor and of a region, and how many of either would fail."""
    floor, kind = FLOORS[name], llama_cpp.block_type(name)
    if not weighted and kind.library.ggml_quantize_requires_imatrix(kind.id) & 0xFF:
        return "", 0
    rule, tensors, regions, failing = RegionRule(floor, kind.values, weighted=weighted), [], [], 0
    for x, importance in matrices:
        y = round_trip(name, x, importance if weighted else None)
        source, stored = FloatRun(x.ravel(), FLOAT32), FloatRun(y, FLOAT32)
        signal, noise, total = errors = compare_runs(source, stored, rule.size)
        failing += rule.failing(errors, source, stored).size
        failing += not floor.allows(floor.tensor_db, total.signal, total.noise, total.count)
        tensors.append(total.figures().snr_db)
        counts = noise > rule.size * floor.resolution**2
        regions.append(10 * np.log10((signal[counts] / noise[counts]).min(initial=np.inf)))
    return f"{min(tensors):.1f}, {min(regions):.2f}", failing


matrices = [matrix for model in MODELS for matrix in real_matrices(model)]
print(f"{len(matrices)} matrices, {sum(x.size for x, _ in matrices):,} values")
heading("Type", "Floors: tensor, region", "Lowest, no imatrix", "Lowest, imatrix", "Failing")
failures = 0
for name, floor in FLOORS.items():
    if name != "Q8_K":  # a type for activations, which llama-quantize never writes
        cells, failing = zip(*(lowest(name, matrices, w) for w in (False, True)), strict=True)
        row(name, f"{floor.tensor_db}, {floor.region_db}", *cells, sum(failing))
        failures += sum(failing)
sys.exit(bool(failures))
