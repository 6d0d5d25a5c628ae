"""The tables of the IQ types. They are ggml's data: README.md in this folder has the credit."""

import functools
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


@functools.cache
def codebook(name: str) -> NDArray[np.int8]:
    """A row of integer levels for each index."""
    rows: NDArray[np.int8] = np.load(Path(__file__).with_name(f"{name}.npy"))
    return rows
