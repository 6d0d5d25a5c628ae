"""Fuzzes the file parsers: nothing but a Q8Error may come out.

    python scripts/fuzz.py gguf|safetensors|numpy|folder [libFuzzer options: -max_total_time=900]

Needs atheris. tests/files/test_damage.py runs `exercise` on seeded mutations without it.
"""

import io
import os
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
        index = b'{"metadata": {}, "weight_map": {"a": "absent-1-of-2.safetensors"}}'
        gptq = {"a.qweight": np.arange(2, dtype="i4"), "a.scales": x[0, :1]}
        return [save(arrays, {"format": "pt"}), save({"mask": x > 0}), save(gptq), index]
    if kind == "folder":
        shards = b"model-1-of-2.safetensors\nmodel-2-of-2.safetensors\n"
        index = b'{"weight_map": {"t": "model-1-of-2.safetensors"}}'
        config = b"""{"text_config": {"quantization_config": {"quant_method": "compressed-tensors",
            "config_groups": {"g": {"weights": {"type": "float", "num_bits": 8}}}}}}"""
        return [
            shards + b"model.safetensors.index.fp16.json\0" + index,
            b"model.safetensors\nadapter_model.safetensors\nconfig.json\0" + config,
            b"mmproj.gguf\nm-00001-of-00002.gguf\nm.gguf.part1of2\nm.bin\nx.npy\0",
        ]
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
    from q8codec.files.opening import open_model
    from q8codec.models import describe

    path, refusal = folder / "input", suppress(q8codec.Q8Error)
    path.unlink(missing_ok=True)  # overwriting it would wait for the disk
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
                    use(q8codec.Tensor(tensor))
    with refusal:
        q8codec.quantize_model(path, folder / "output", force=True)
        q8codec.open_gguf(folder / "output").close()
    with refusal:
        q8codec.dequantize_model(path, folder / "output", format="safetensors", force=True)
    return True


def exercise_folder(data, folder):
    """`data` is file names, one to a line, then a NUL and the text of every JSON file."""
    import q8codec
    from q8codec.transforms.weights import open_weights

    listing, _, text = data.partition(b"\0")
    with tempfile.TemporaryDirectory(dir=folder) as name:
        model = Path(name)
        for number, line in enumerate(listing.replace(b"/", b"").splitlines()[:8]):
            content = text if line.endswith(b".json") else save({"t" + "x" * number: np.ones(1)})
            with suppress(OSError):
                (model / os.fsdecode(line)).write_bytes(content)
        for source in (model, *model.iterdir()):
            with suppress(q8codec.Q8Error):
                open_weights(source).close()


def main(kind, *options):
    import atheris

    with atheris.instrument_imports(include=["q8codec.storage", "q8codec.files", "q8codec.models"]):
        import q8codec

        for call in ("quantize_model", "dequantize_model", "verify_model"):
            getattr(q8codec, call)  # which imports its modules

    with tempfile.TemporaryDirectory() as name:
        folder, corpus = Path(name), Path(name, "corpus")
        corpus.mkdir()
        for number, seed in enumerate(seeds(kind, folder)):
            (corpus / str(number)).write_bytes(seed)
        limits = ["-timeout=5", "-rss_limit_mb=600", "-max_len=2048"]
        target = exercise_folder if kind == "folder" else exercise
        atheris.Setup(
            [sys.argv[0], str(corpus), *limits, *options], lambda data: target(data, folder)
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
