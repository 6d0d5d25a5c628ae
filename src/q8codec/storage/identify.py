"""Tells what a file is by its content, and says so when it is not a model."""

import re
from enum import StrEnum

from q8codec.errors import DamagedFileError, FileError
from q8codec.storage.stores import InputFile


class Format(StrEnum):
    GGUF = "GGUF"
    SAFETENSORS = "safetensors"
    INDEX = "safetensors index"
    NPY = "npy"
    NPZ = "npz"


PICKLE = (
    "a pickle checkpoint, which is never loaded because it can run code;"
    " convert it to safetensors first"
)
# The first match wins. safetensors starts with a length, which can look like any short magic.
_SIGNATURES: list[tuple[bytes, Format | str]] = [
    (rb"GGUF", Format.GGUF),
    (rb"\x93NUMPY", Format.NPY),
    (rb".{4}\0{4}\s*(\{|\Z)", Format.SAFETENSORS),
    (rb"PK\x03\x04.{26}[^\0]{0,200}data\.pkl", PICKLE),
    (rb"PK(\x03\x04|\x05\x06)", Format.NPZ),
    (rb"\x80[\x02-\x05]", PICKLE),
    (rb"version https://git-lfs", "a Git LFS pointer, not the model; run `git lfs pull`"),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)",
        "an HTML or XML page, probably from a failed download",
    ),
    (rb"(\xef\xbb\xbf|\xff\xfe)?[\s\0]*\{", Format.INDEX),
    (rb"lmgg|fmgg|tjgg|algg", "in a GGML format older than GGUF"),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh", "compressed; unpack it first"),
    (rb"\x89HDF", "an HDF5 file"),
    (rb".{8}\{\"", Format.SAFETENSORS),
]
_SHORTEST_MAGIC = 8


def describe(file: InputFile) -> Format | str | None:
    start = file.read(0, min(file.size, 512)).tobytes()
    return next(
        (kind for pattern, kind in _SIGNATURES if re.match(pattern, start, re.DOTALL)), None
    )


def identify(file: InputFile, *accepted: Format) -> Format:
    kind, wanted = describe(file), " or ".join(name for name in accepted if name != Format.INDEX)
    if isinstance(kind, Format):
        if kind in accepted:
            return kind
        name = "JSON" if kind == Format.INDEX else kind
        raise FileError(f"{file.path} is {name}, not {wanted}")
    if kind:
        raise FileError(f"{file.path} is {kind}")
    if file.size < _SHORTEST_MAGIC:
        what = f"has only {file.size} bytes" if file.size else "is empty"
        raise DamagedFileError(f"{file.path}: truncated: the file {what}")
    start = file.read(0, _SHORTEST_MAGIC).tobytes()
    raise FileError(f"{file.path} is not {wanted}: it starts with {start!r}")
