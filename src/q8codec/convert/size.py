"""The label that tells a model's size, as in the names of GGUF files."""

import math
import re
from collections.abc import Mapping

from q8codec.files.tensor import StoredTensor

# 8B, 8x7B with experts, A3B for the weights that are active, and E4B for those in effect.
_SIZE_IN_NAME = re.compile(r"(A|E|\d+x)?(\d+(?:\.\d+)?)([KMBT])", re.I)
_UNITS = {"K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}


def _rounded(count: float) -> str:
    """With at least two digits, as in 1.7B and 135M."""
    unit = next((unit for unit in "TBM" if count > _UNITS[unit]), "K")
    size = count / _UNITS[unit]
    decimals = 0 if round(size) >= 10 else 1
    return f"{size:.{decimals}f}{unit}"


def size_label(name: str, tensors: Mapping[str, StoredTensor]) -> str:
    """The size that the model's name gives it, such as 30B-A3B, or else its number of weights."""
    total = sum(tensor.size for tensor in tensors.values())
    in_name = []
    for word in filter(None, map(_SIZE_IN_NAME.fullmatch, name.split("-")[1:])):
        prefix, number, unit = word[1] or "", word[2], word[3].upper()
        # A bare number that is far from the count is something else, as the context in "128k" is.
        if prefix or math.isclose(float(number) * _UNITS[unit], total, rel_tol=0.5):
            in_name.append(prefix.upper().replace("X", "x") + number + unit)
    if in_name:
        return "-".join(in_name)
    stacks = [t for name, t in tensors.items() if "_exps." in name and len(t.shape) == 3]
    if not stacks:
        return _rounded(total)
    experts, stacked = stacks[0].shape[0], sum(tensor.size for tensor in stacks)
    return f"{experts}x{_rounded(total - stacked + stacked // experts)}"
