"""Test data, and file writers that share no code with q8codec's."""

import ctypes
import doctest
import json
import os
import re
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
MODELS = ROOT / "fixtures/models"
TINY, TINY_Q8 = MODELS / "tiny-f16.gguf", MODELS / "tiny-q8.gguf"
TINY_LLAMA = ROOT / "fixtures/convert/tiny-llama"
Q8 = [sys.executable, "-m", "q8codec"]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("spec/*.md"))]
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
DASK_CLUSTER = pytest.mark.skipif(
    os.name == "nt" and hasattr(ctypes.windll.ntdll, "wine_get_version"),
    reason="a Dask cluster waits for ever for Wine's clock to be as coarse as Windows'",
)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def block_bytes(scale_bits, codes):
    """Blocks from fp16 bit patterns and rows of 32 codes."""
    scales = np.array(scale_bits, "<u2").reshape(-1, 1).view(np.uint8)
    codes = np.broadcast_to(np.array(codes, np.int8), (len(scales), 32))
    return np.hstack([scales, codes.view(np.uint8)])


def python(code, *arguments, **options):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        **options,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def rewrite(path, data):
    """For loops: ext4 waits for the disk whenever a file is overwritten, but not for a new one."""
    path.unlink(missing_ok=True)
    path.write_bytes(data)


def symlink(target, link):
    with suppress(OSError):
        os.symlink(target, link)
    if os.name == "nt" and not os.path.islink(link):
        pytest.skip("needs symbolic links, which Windows allows only some users, and Wine lacks")
    assert os.path.islink(link)


def string(text, order="<"):
    data = text if isinstance(text, bytes) else text.encode()
    return struct.pack(f"{order}Q", len(data)) + data


def u32(value, order="<"):
    """A metadata value, type included."""
    return struct.pack(f"{order}II", 4, value)


def raw_gguf(path, tensors=(), pairs=(), *, order="<", version=3, alignment=32, offsets=None):
    """Tensors are (name, NumPy shape, type id, bytes); pairs are (key, type and value as bytes)."""
    if alignment != 32:
        pairs = [("general.alignment", u32(alignment, order)), *pairs]
    head = b"GGUF" + struct.pack(f"{order}IQQ", version, len(tensors), len(pairs))
    head += b"".join(string(key, order) + value for key, value in pairs)
    data = b""
    for number, (name, shape, kind, content) in enumerate(tensors):
        offset = offsets[number] if offsets else len(data)
        fields = len(shape), *shape[::-1], kind, offset
        head += string(name, order) + struct.pack(f"{order}I{len(shape)}QIQ", *fields)
        data = data.ljust(offset, b"\0") + bytes(content)
        data += bytes(-len(data) % alignment)
    path.write_bytes(head + bytes(-len(head) % alignment) + data)
    return path


def f32(name, values):
    return name, values.shape, 0, values.tobytes()


def raw_safetensors(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
