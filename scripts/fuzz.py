"""Fuzzes the file parsers: nothing but a Q8Error may come out.

    python scripts/fuzz.py gguf|safetensors|numpy [libFuzzer options, such as -max_total_time=900]

Needs atheris. tests/files/test_damage.py runs `exercise` on seeded mutations without it.
"""

import io
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import save


def seeds(kind, folder):
    """Small valid files that use most of a format."""
    import q8codec

    x = np.linspace(-1, 1, 64, dtype="f4").reshape(2, 32)
    arrays = {"a.weight": x, "half": x[0, :3].astype("f2"), "count": np.arange(2)}
    if kind == "safetensors":
        index = b'{"metadata": {}, "weight_map": {"a": "absent.safetensors"}}'
        return [save(arrays, {"format": "pt"}), save({"mask": x > 0}), index]
    if kind == "numpy":
        files = [io.BytesIO() for _ in range(3)]
        np.save(files[0], np.asfortranarray(x))
        np.savez(files[1], **arrays)
        np.savez_compressed(files[2], **arrays)
        return [file.getvalue() for file in files]
    metadata = {
        "general.architecture": "llama", "general.alignment": 8, "split.count": np.uint16(1),
        "words": ["a", "bc"], "nested": [[1, 2], [0.5]], "flags": [True], "ratio": 0.5,
    }  # fmt: skip
    q8codec.write_gguf(folder / "seed", arrays | {"packed": q8codec.encode(x)}, metadata)
    return [(folder / "seed").read_bytes()]


def exercise(data, folder):
    """Everything that a user can do with a file. True if it opened."""
    import q8codec
    from q8codec.files.sources import open_model
    from q8codec.models import describe

    path, refusal = folder / "input", suppress(q8codec.Q8Error)
    path.write_bytes(data)
    with refusal:
        q8codec.verify_model(path, path)
    try:
        model = open_model(path)
    except q8codec.Q8Error:
        return False
    with model:
        dict(model.metadata)
        describe.describe_model(model)
        for tensor in model.tensors.values():
            for use in (lambda t: t.raw, lambda t: t.decode(), lambda t: t[0]):
                with refusal:
                    use(tensor)
    with refusal:
        q8codec.quantize_model(path, folder / "output", force=True)
        q8codec.open_gguf(folder / "output").close()
    with refusal:
        q8codec.dequantize_model(path, folder / "output", format="safetensors", force=True)
    return True


def main(kind, *options):
    import atheris

    with atheris.instrument_imports(include=["q8codec.files", "q8codec.models"]):
        pass

    with tempfile.TemporaryDirectory() as name:
        folder, corpus = Path(name), Path(name, "corpus")
        corpus.mkdir()
        for number, seed in enumerate(seeds(kind, folder)):
            (corpus / str(number)).write_bytes(seed)
        limits = ["-timeout=5", "-rss_limit_mb=600", "-max_len=2048"]
        atheris.Setup(
            [sys.argv[0], str(corpus), *limits, *options], lambda data: exercise(data, folder)
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
