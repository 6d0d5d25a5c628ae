"""Fuzzes `quantize --imatrix` with .dat files: it gives a Q8Error, or a model that verifies.

    python scripts/fuzz_imatrix.py [libFuzzer options, such as -max_total_time=900]

Needs atheris. tests/recipes/test_imatrix.py runs `exercise` on seeded mutations without it.
"""

import struct
import sys
import tempfile
from pathlib import Path

import numpy as np

SHAPES = {
    "token_embd.weight": (2, 32),
    "blk.0.ffn_up.weight": (2, 32),
    "blk.0.e.weight": (2, 2, 32),
}


def dat_bytes(sums, trailer=(10, "text.txt")):
    """llama-imatrix's older format. `trailer` is the number of chunks and the dataset, or less."""

    def field(value):
        if isinstance(value, str):
            return field(len(value.encode())) + value.encode()
        return struct.pack("<i", value)

    entries = (
        field(name) + field(10) + field(values.size) + values.astype("<f4").tobytes()
        for name, values in sums.items()
    )
    return field(len(sums)) + b"".join(entries) + b"".join(map(field, trailer))


def prepare(folder):
    """Writes the model, and returns a matrix that suits it."""
    import q8codec

    tensors = {
        name: np.sin(np.arange(np.prod(s), dtype="f4")).reshape(s) for name, s in SHAPES.items()
    }
    norms = dict.fromkeys(
        ["output_norm.weight", "blk.0.ffn_norm.weight"], np.arange(32, dtype="f4")
    )
    q8codec.write_gguf(folder / "model.gguf", tensors | norms, {"general.architecture": "test"})
    return dat_bytes({"blk.0.ffn_up.weight": np.arange(32), "blk.0.e.weight": np.arange(64)})


def exercise(data, folder):
    """True if the matrix was accepted."""
    import q8codec

    model, matrix, output = (folder / name for name in ("model.gguf", "matrix", "output"))
    matrix.write_bytes(data)
    try:
        q8codec.quantize_model(model, output, imatrix=matrix, force=True)
    except q8codec.Q8Error:
        return False
    assert q8codec.verify_model(output, model).ok
    return True


if __name__ == "__main__":
    import atheris

    modules = ["q8codec.files.imatrix", "q8codec.recipes.importance", "q8codec.codec.importance"]
    with atheris.instrument_imports(include=modules):
        import q8codec.recipes.importance  # noqa: F401

    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as corpus:
        Path(corpus, "seed").write_bytes(prepare(Path(work)))
        options = [sys.argv[0], corpus, "-timeout=30", "-rss_limit_mb=600", *sys.argv[1:]]
        atheris.Setup(options, lambda data: exercise(data, Path(work)))
        atheris.Fuzz()
