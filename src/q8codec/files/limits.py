"""What a header may claim. Each limit is well above real models and bounds a parser's work."""

import math

from q8codec.codec.arrays import MOST_VALUES
from q8codec.errors import DamagedFileError

GGUF_HEADER_BYTES = 128 << 20
JSON_BYTES = 100_000_000  # of a safetensors header: the format's own limit
JSON_ITEMS = 3_000_000
TENSORS = 100_000  # in one file
KEYS = 100_000
STRINGS = 4_000_000  # in all of a file's arrays
NESTED_ARRAYS = 100_000
NESTING = 8
NAME_BYTES = 1 << 20
RANK = 16
ALIGNMENT = 1 << 24


def exceeded(amount: int, limit: int, what: str) -> DamagedFileError:
    """For hot loops, which compare first and so make `what` only when it is needed."""
    return DamagedFileError(f"{what} is {amount:,}, above the limit of {limit:,}")


def require_within(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise exceeded(amount, limit, what)


def require_usable_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) > RANK:
        raise exceeded(len(shape), RANK, f"the rank of tensor {name!r}")
    if (shape and min(shape) < 0) or math.prod(filter(None, shape)) > MOST_VALUES:
        raise DamagedFileError(f"tensor {name!r} has the impossible shape {shape}")
