"""Every public call and command, small and large, on awkward input.

Each stands beside gguf-py doing the same, and beside its limit: a plain copy of the same bytes.
"""

import os
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

import q8codec
import smollm
from harness import (
    Q8,
    Q8_0,
    copy_command,
    duration,
    heading,
    race,
    race_processes,
    row,
    scratch,
    weights,
)
from q8codec import lab
from q8codec.files.gguf.metadata import stored
from q8codec.files.gguf.schema import BIG

Q4_0 = gguf.GGMLQuantizationType.Q4_0
TINY_LLAMA = Path(__file__).parent.parent / "fixtures/convert/tiny-llama"
SHAPES = {"small": (37, 160), "large": (7013, 4448)}


def report(work, size, ours, peer=None, limit=None):
    row(
        work,
        size,
        duration(ours),
        f"{peer / ours:.1f}x" if peer else "",
        f"{ours / limit:.1f}x" if limit else "",
    )


def compare(work, size, ours, peer, moved=None):
    """`moved` is the larger of the input and the output."""
    ours_gives, peer_gives = ours(), peer()
    if isinstance(peer_gives, np.ndarray):
        assert np.array_equal(ours_gives, peer_gives), work
    calls = [ours, peer] + ([np.ones(moved, "u1").copy] if moved and size == "large" else [])
    report(work, size, *race(*calls, rounds=3))


def their_encode(x):
    x = np.asarray(x, "f4")
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 32)]) if x.shape[-1] % 32 else x
    return gguf.quants.quantize(x, Q8_0)


def their_decode(packed):
    return gguf.quants.dequantize(packed, Q8_0)


def arrays(size, shape):
    x = weights(*shape)
    inputs = {
        "float32": x,
        "float64": x.astype("f8"),
        "big-endian": x.astype(">f4"),
        "int32": (x * 99).astype("i4"),
        "transposed": np.asfortranarray(x),
        "transposed bfloat16": np.asfortranarray(x.astype(bfloat16)),
        "transposed, very wide": np.asfortranarray(x.reshape(-1, shape[0] * 32)),
        "Fortran order, 3-D, short first axis": np.asfortranarray(
            x[: len(x) // 2 * 2].reshape(2, -1, shape[1])
        ),
        "Fortran order, 3-D": np.asfortranarray(x.reshape(shape[0], -1, 32).swapaxes(0, 2)),
        "every other column": x.repeat(2, axis=1)[:, ::2],
        "padded": x[:, :-7].copy(),
        "padded rows of 45": x.ravel()[: x.size // 45 * 45].reshape(-1, 45),
    }
    for name, values in inputs.items():
        span = values.nbytes * (2 if "other" in name else 1)
        compare(
            f"encode {name}",
            size,
            partial(q8codec.encode, values, pad=True),
            partial(their_encode, values),
            span,
        )
    packed, trimmed = q8codec.encode(x), (shape[0], shape[1] - 7)
    columns = np.asfortranarray(packed)
    for work, ours, peer, moved in [
        (
            "decode to bfloat16",
            partial(q8codec.decode, packed, dtype=bfloat16),
            lambda: their_decode(packed).astype(bfloat16),
            x.nbytes // 2,
        ),
        (
            "decode and trim",
            partial(q8codec.decode, packed, trimmed),
            lambda: their_decode(packed)[:, :-7],
            x.nbytes,
        ),
        (
            "decode transposed bytes",
            partial(q8codec.decode, columns),
            lambda: their_decode(columns.copy()),
            x.nbytes,
        ),
        (
            "check",
            partial(q8codec.check, x, packed),
            lambda: (their_encode(x), abs(their_decode(packed) - x).max()),
            x.nbytes,
        ),
    ]:
        compare(work, size, ours, peer, moved)
    q4_0, vector = gguf.quants.quantize(x, Q4_0), x[0]
    compare(
        "decode Q4_0",
        size,
        partial(q8codec.decode, q4_0, type="Q4_0"),
        partial(gguf.quants.dequantize, q4_0, Q4_0),
        x.nbytes,
    )
    for work, call, moved in [
        ("encode with importances", partial(q8codec.encode, x, importance=vector**2), x),
        ("matmul, one vector", partial(q8codec.matmul, vector, packed), packed),
        ("matmul, 3 float64 vectors", partial(q8codec.matmul, x[:3].astype("f8"), packed), packed),
    ]:
        time, copy = race(call, moved.copy, rounds=3)
        report(work, size, time, None, size == "large" and copy)
    calls = partial(q8codec.error_bound, packed), partial(q8codec.blocks, packed), packed.copy
    bound, view, copy = race(*calls, rounds=3)
    report("error_bound", size, bound, None, size == "large" and copy)
    report("blocks", size, view)
    scheme = lab.Scheme(bits=4, granularity="block", mapping="offset")
    for work, call in [
        ("lab.apply", partial(lab.apply, x, scheme)),
        ("lab.compare, 13 schemes", partial(lab.compare, x)),
    ]:
        time, copy = race(call, x.copy, rounds=2)
        report(work, size, time, None, size == "large" and copy)


def their_write(path, tensors):
    writer = gguf.GGUFWriter(path, "llama")
    for name, values in tensors.items():
        writer.add_tensor(name, values, raw_dtype=Q8_0 if values.dtype == "u1" else None)
    smollm.finish(writer)


def their_quantize(source, dest):
    their_write(dest, {t.name: their_encode(t.data) for t in gguf.GGUFReader(source).tensors})


def their_dequantize(source, dest):
    save_file({t.name: their_decode(t.data) for t in gguf.GGUFReader(source).tensors}, dest)


def their_verify(model, source):
    for pair in zip(*(gguf.GGUFReader(path).tensors for path in (model, source)), strict=True):
        np.array_equal(pair[0].data, their_encode(pair[1].data))


def their_diff(source, model):
    for old, new in zip(*(gguf.GGUFReader(path).tensors for path in (source, model)), strict=True):
        np.square(old.data - their_decode(new.data)).sum()


def their_edit(source, dest):
    their_write(dest, {t.name: t.data for t in gguf.GGUFReader(source).tensors})


def synced(write, path):
    """A peer's output, made as durable as ours."""

    def call():
        write(path)
        with open(path, "rb") as file:
            os.fsync(file.fileno())

    return call


def files(size, tensors, folder):
    source, q8, out = folder / "source.gguf", folder / "q8.gguf", folder / "out"
    q8codec.write_gguf(source, tensors)
    q8codec.quantize_model(source, q8, force=True)
    assert q8codec.verify_model(q8, source).exact
    for work, ours, peer in [
        (
            "write_gguf",
            partial(q8codec.write_gguf, out, tensors),
            synced(lambda path: their_write(path, tensors), out),
        ),
        (
            "quantize_model",
            partial(q8codec.quantize_model, source, out, force=True),
            synced(partial(their_quantize, source), out),
        ),
        (
            "dequantize_model",
            partial(q8codec.dequantize_model, q8, out, format="safetensors", force=True),
            synced(partial(their_dequantize, q8), out),
        ),
        (
            "verify_model",
            partial(q8codec.verify_model, q8, source),
            partial(their_verify, q8, source),
        ),
        ("diff_models", partial(q8codec.diff_models, source, q8), partial(their_diff, source, q8)),
        (
            "edit_model",
            partial(q8codec.edit_model, q8, out, set={"general.name": "x"}, force=True),
            synced(partial(their_edit, q8), out),
        ),
    ]:
        compare(work, size, ours, peer)
    if len(tensors) > 1:
        return
    with q8codec.open_gguf(q8) as f:
        (tensor,), data = f.tensors.values(), gguf.GGUFReader(q8).tensors[0].data
        compare("Tensor.decode", size, tensor.decode, partial(their_decode, data), tensor.size * 4)
        for work, rows in [("one row", 5), ("100 rows", np.arange(100) * 7919 % len(data))]:
            compare(
                f"Tensor[{work}]",
                size,
                partial(tensor.__getitem__, rows),
                lambda rows=rows: their_decode(data[rows]),
            )


def commands(size, x, folder):
    """Each limit is a start-up plus a synced copy of the larger file, or a read of the inputs."""
    names = "x.npy t.npy odd.npy x.npz x.safetensors big.gguf q8.gguf x.q8 out.gguf"
    npy, transposed, odd, npz, safetensors, big, q8, bare, out = map(folder.joinpath, names.split())
    for path, values in [(npy, x), (transposed, np.asfortranarray(x)), (odd, x[:, :-7])]:
        np.save(path, values)
    np.savez(npz, weight=x)
    save_file({"weight": x}, safetensors)
    q8codec.write_gguf(big, {"weight": x}, {"key": stored(1, BIG)})
    q8codec.encode(x).tofile(bare)
    for source in (big, safetensors, npz):
        q8codec.quantize_model(source, q8, force=True)
        assert q8codec.verify_model(q8, safetensors).exact
    q8codec.write_gguf(tiny := folder / "tiny.gguf", {"weight": x[:2, :32]})
    (start_up, _), (copy, _), (read, _) = race_processes(
        [Q8, "quantize", tiny, out], copy_command(npy, out), ["cat", npy, q8], outputs=[out]
    )
    for work, arguments, limit in [
        ("encode", [npy, out], copy),
        ("encode, Fortran order", [transposed, out], copy),
        ("encode --pad", [odd, out, "--pad"], copy),
        ("decode, trimmed", [bare, out, "--shape", f"-1,{x.shape[1] - 7}"], copy),
        ("quantize safetensors", [safetensors, out], copy),
        ("quantize npz", [npz, out], copy),
        ("quantize big-endian", [big, out], copy),
        ("dequantize", [q8, out], copy),
        ("verify", [q8], read),
        ("verify --source", [q8, "--source", safetensors], read),
        ("inspect --tensor", [q8, "--tensor", "weight"], read),
        ("edit", [q8, out, "--set", "general.name=x"], copy),
        ("diff", [safetensors, npz], read),
        ("verify, bare blocks", [bare, "--source", npy], read),
        ("lab", [npy], read),
        *([("selftest", [], 0), ("convert", [TINY_LLAMA, out], 0)] if size == "small" else []),
    ]:
        ((time, _),) = race_processes(
            [Q8, work.split()[0].rstrip(","), *arguments], outputs=[out], rounds=3
        )
        report(f"`q8` {work}", size, time, None, start_up + limit)


heading("Work", "Input", "q8codec", "Speed-up over gguf-py", "Time over the limit")
with scratch() as folder:
    for size, shape in SHAPES.items():
        arrays(size, shape)
        files(size, {"a.weight": weights(*shape, dtype="f2")}, folder)
        commands(size, weights(*shape), folder)
    files("5,000 tiny tensors", {f"blk.{n}.a.weight": weights(3, 96) for n in range(5000)}, folder)
