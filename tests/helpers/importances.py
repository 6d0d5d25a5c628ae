"""Made-up importance matrices for any model, with channels as uneven as real ones."""

import numpy as np

import q8codec

_NEVER_MEASURED = ("ssm_conv1d.weight", "_norm.weight")


def uneven_sums(model, spread=3.0):
    """An entry for each matrix of each layer that llama-imatrix would run."""
    random = np.random.default_rng(0)
    with q8codec.open_gguf(model) as file:
        idle = tuple(name.partition("nextn.")[0] for name in file.tensors if ".nextn." in name)
        return {
            name: np.exp(random.normal(0, spread, t.shape[:-2] + t.shape[-1:])).astype(np.float32)
            for name, t in file.tensors.items()
            if name.startswith("blk.") and t.ndim > 1
            if not (name.endswith(_NEVER_MEASURED) or name.startswith(idle))
        }


def write_imatrix(path, sums):
    tensors = {}
    for name, values in sums.items():
        tensors[f"{name}.in_sum2"] = values
        tensors[f"{name}.counts"] = np.ones((*values.shape[:-1], 1), "f4")
        tensors[f"{name}.stats"] = np.full(12, np.nan, "f4")  # newer builds add these
    keys = {
        "datasets": ["/texts/text.txt"],
        "chunk_count": np.uint32(10),
        "chunk_size": np.uint32(512),
    }
    q8codec.write_gguf(path, tensors, {f"imatrix.{key}": value for key, value in keys.items()})
    return path
