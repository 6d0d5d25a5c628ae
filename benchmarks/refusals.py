"""How long the costliest damaged headers take to refuse, and the memory of very many tensors."""

import json
import struct

import numpy as np

from harness import Q8, duration, heading, process, row, scratch
from q8codec import write_gguf
from q8codec.files import limits


def gguf(tensors, keys, body):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + body


def array(kind, count):
    return struct.pack("<QcIIQ", 1, b"k", 9, kind, count)


def safetensors(text):
    return struct.pack("<Q", len(text)) + text


def records(count):
    return b"".join(struct.pack("<Q8sIQIQ", 8, b"%08d" % n, 1, n + 1, 0, 0) for n in range(count))


def entries(count):
    entry = {"dtype": "F32", "shape": [1]}
    return {f"t{n}": entry | {"data_offsets": [4 * n, 4 * n + 4]} for n in range(count)}


# Each stays just inside a limit, and is cut short.
HEADERS = {
    "2^60 tensors": lambda: gguf(2**60, 0, b""),
    "the most strings": lambda: gguf(
        0, 1, array(8, limits.STRINGS) + bytes(8 * limits.STRINGS - 1)
    ),
    "the most keys": lambda: gguf(1, limits.KEYS, struct.pack("<QIB", 0, 0, 0) * limits.KEYS),
    "the most nested arrays": lambda: gguf(
        1, 1, array(9, limits.NESTED_ARRAYS) + bytes(12 * limits.NESTED_ARRAYS)
    ),
    "the largest header": lambda: gguf(
        1, 1, array(0, limits.GGUF_HEADER_BYTES - 99) + bytes(limits.GGUF_HEADER_BYTES - 99)
    ),
    "the most tensors, no two shapes alike": lambda: gguf(
        limits.TENSORS, 0, records(limits.TENSORS)
    ),
    "the most JSON items": lambda: safetensors(b'{"a":[' + b"{}," * (limits.JSON_ITEMS // 2 - 9)),
    "the most safetensors entries": lambda: safetensors(
        json.dumps(entries(limits.TENSORS)).encode()
    ),
}

heading("Input", "Command", "Time", "Peak MiB")
with scratch() as folder:
    path = folder / "model"
    for label, make in HEADERS.items():
        path.write_bytes(make())
        seconds, memory = min(process(Q8, "inspect", path, status=2) for _ in range(3))
        row(label, "inspect", duration(seconds), f"{memory:.0f}")
    write_gguf(path, {f"blk.{n}.ffn.weight": np.ones((2, 32), "f2") for n in range(50_000)})
    out = folder / "out.gguf"
    for command in (
        ["quantize", path, out],
        ["verify", out, "--source", path],
        ["dequantize", out, folder / "out.safetensors"],
        ["inspect", out],
    ):
        seconds, memory = process(Q8, *command)
        row("a sound model of 50,000 tensors", command[0], duration(seconds), f"{memory:.0f}")
