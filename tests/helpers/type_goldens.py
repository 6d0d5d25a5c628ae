"""The golden files of the decoders of the types beside Q8_0."""

import numpy as np

from q8codec.formats.registry import format_named
from support import ROOT


def golden_blocks(name):
    """A type's golden blocks and llama.cpp's values for them, each with a row for each block."""
    packed = np.fromfile(ROOT / f"fixtures/codec/{name}.blocks", np.uint8)
    values = np.fromfile(ROOT / f"fixtures/codec/{name}.decoded", "<f4")
    count = packed.size // format_named(name).block_bytes
    return packed.reshape(count, -1), values.reshape(count, -1)
