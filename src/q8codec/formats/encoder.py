"""One way to make a format's blocks, as a value. `registry.encoders_of` gives a format's."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from numpy.typing import NDArray

from q8codec.formats.floats import Float

Method: TypeAlias = Literal["reference", "refined"]
# From one row of importances, zero-filled to whole blocks, to a row of weights for each block.
MakeWeights: TypeAlias = Callable[[NDArray[Any]], NDArray[Any]]


class Encoder(NamedTuple):
    """A kernel that encodes, and what its caller must know.

    Without `weights`, the kernel takes (values, packed, blocks). With them it also takes (weights,
    row_blocks, first_block), and block i has the weights of row (first_block + i) % row_blocks.
    It returns DONE, or a position in the values at or before the block that it refuses.
    """

    compile: Callable[[Float, bool], Callable[..., int]]  # given the values' format, and `stream`
    cost: int  # its time, as a multiple of that of Q8_0's reference
    method: Method = "reference"
    weights: MakeWeights | None = None
    whole_rows: bool = False  # a block's bytes depend on the rest of its row
    magnitude_limit: float = math.inf  # if it refuses just the values that reach one
    # Like `compile`, for the bytes that a fusing compiler might give. Never for a file.
    compile_fused: Callable[[Float, bool], Callable[..., int]] | None = None
