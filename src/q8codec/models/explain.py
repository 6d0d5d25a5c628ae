"""Says how a block differs from the one that llama.cpp's reference makes of the same values."""

import numpy as np

from q8codec.codec.encoding import encode
from q8codec.codec.runs import index_text, widened
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.formats.q8_0 import readable
from q8codec.formats.q8_0.layout import BLOCK_VALUES, MAX_CODE, Block


def explain_block(tensor: StoredTensor, source: StoredTensor, number: int) -> str:
    piece = Piece(number * BLOCK_VALUES, BLOCK_VALUES)
    values = widened(*source.encodable(source.read(piece))).astype(np.float32)
    data = tensor.items(tensor.read(piece)).tobytes()
    stored, reference = Block.parse(data), Block.parse(readable.encode(values))
    unlike = [i for i in range(BLOCK_VALUES) if stored.codes[i] != reference.codes[i]]

    findings = []
    if data[:2] != reference.build()[:2]:
        findings.append(f"the scale is {stored.scale:.6g}, the reference's {reference.scale:.6g}")
    if unlike:
        i = max(unlike, key=lambda i: abs(stored.values[i] - float(values[i])))
        largest = float(np.abs(values).max())
        steps = float(values[i]) * MAX_CODE / largest if largest else 0
        findings.append(
            f"{len(unlike)} of {BLOCK_VALUES} codes differ:"
            f" at {index_text(piece.first + i, tensor.shape)},"
            f" {values[i]:.9g} is {steps:.6f} steps and has the code {stored.codes[i]},"
            f" the reference's {reference.codes[i]}"
        )
        if len(findings) == 1 and abs(steps - (stored.codes[i] + reference.codes[i]) / 2) < 1e-4:
            findings.append("a half rounded the other way, as ggml's SIMD encoder may")
    if encode(values, method="refined").tobytes() == data:
        findings.append("these are the bytes of the refined method")
    return f"block {number}: {'; '.join(findings)}"
