"""What the sweeps of verify do to weights: changes that must fail, and sources that must pass."""

import ml_dtypes
import numpy as np

import q8codec


def _normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def _clipped(x, sigmas):
    return x.clip(-sigmas * x.std(), sigmas * x.std())


def _pruned(x, share):
    return x * (np.abs(x) > np.quantile(np.abs(x), share))


def _adapted(x, strength):
    """As if the source held an adapter of rank 8 that is 3% of its size, at strength 1."""
    change = _normal(len(x), 8, seed=1) @ _normal(8, x.shape[1], seed=2)
    return x + change * (0.03 * x.std() / change.std() * (strength - 1))


def _one_row_times(x, factor):
    return x * np.where(np.arange(len(x)) == len(x) // 2, factor, 1)[:, None]


def _largest_times(x, factor):
    return np.where(np.abs(x) == np.abs(x).max(), x * factor, x)


# Each kind, with its amounts from large to barely visible.
CHANGES = {
    "clipped at sigmas": (_clipped, [2, 3, 4, 6]),
    "times": (np.multiply, [1e-4, 0.5, 1.1, 1.01, 1.001]),
    "one row times": (_one_row_times, [0, 2, 1.2, 1.02]),
    "the largest weight times": (_largest_times, [0, 0.5, 0.9]),
    "share pruned": (_pruned, [0.5, 0.2, 0.05]),
    "noise": (lambda x, share: x + _normal(*x.shape) * share * x.std(), [0.3, 0.03, 3e-3, 3e-4]),
    "an adapter at strength": (_adapted, [0, 2, 0.5, 1.1]),
}


def changed(x, kind, amount):
    return CHANGES[kind][0](x, amount).astype(np.float32)


def _on_grid_of(kind):
    return lambda x: q8codec.decode(q8codec.encode(x, type=kind))


def _from_fp8(x):
    scales = np.abs(x).max(axis=1, keepdims=True) / 448
    return (x / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales


SOURCES = {
    "as trained": lambda x: x,
    "in bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "tiny": lambda x: x / 1000,
    "half pruned": lambda x: _pruned(x, 0.5),
    "nine tenths pruned": lambda x: _pruned(x, 0.9),
    "ternary": lambda x: np.rint(x / np.abs(x).mean()).clip(-1, 1) * np.abs(x).mean(),
    "plus and minus one scale": lambda x: np.sign(x) * np.abs(x).mean(),
    "from FP8": _from_fp8,
    **{f"on {kind}'s grid": _on_grid_of(kind) for kind in ("Q8_0", "Q4_0", "Q4_K", "Q2_K")},
}


def write_imatrix(path, importances):
    """A file as llama-imatrix writes it, from each tensor's name and its row of importances."""
    entries = {f"{name}.in_sum2": np.float32(row)[None] for name, row in importances.items()}
    entries |= {f"{name}.counts": np.ones((1, 1), np.float32) for name in importances}
    keys = {"general.type": "imatrix", "imatrix.datasets": ["text"]}
    keys |= {"imatrix.chunk_count": np.uint32(1), "imatrix.chunk_size": np.uint32(1)}
    q8codec.write_gguf(path, entries, keys)
