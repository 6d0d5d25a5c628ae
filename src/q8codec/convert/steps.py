"""What is done to a tensor on its way from a checkpoint to llama.cpp."""

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.convert.config import Config
from q8codec.convert.family import Step
from q8codec.files.tensor import StoredTensor
from q8codec.transforms import derived


def pair_rotary(tensor: StoredTensor, config: Config) -> StoredTensor:
    """transformers rotates a head's first half with its second; llama.cpp rotates neighbours."""
    size = config.count("head_dim")

    def origin(rows: Array) -> Array:
        head, within = np.divmod(rows, size)
        pair, half = np.divmod(within, 2)
        return np.asarray(head * size + half * (size // 2) + pair)

    return derived.picked_rows(tensor, origin)


def plus_one(tensor: StoredTensor, _: Config) -> StoredTensor:
    """For norms that multiply by 1 + weight; llama.cpp multiplies by the weight alone."""
    return derived.computed(tensor, lambda values: values + 1)


def transpose(tensor: StoredTensor, _: Config) -> StoredTensor:
    return derived.transposed(tensor)


def half_of_each_expert(which: int) -> Step:
    """The first (0) or second (1) half of the rows of each matrix in a stack."""

    def step(tensor: StoredTensor, _: Config) -> StoredTensor:
        experts, both, columns = tensor.shape
        half = both // 2
        return derived.picked_rows(
            tensor, lambda rows: rows + (rows // half + which) * half, (experts, half, columns)
        )

    return step
