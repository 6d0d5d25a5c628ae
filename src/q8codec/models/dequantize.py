"""`dequantize_model`: a GGUF model's Q8_0 back to floats, as safetensors or GGUF."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from q8codec.codec.arrays import output_form
from q8codec.errors import DataError
from q8codec.files.gguf.writer import gguf_layout
from q8codec.files.model import StoredModel
from q8codec.files.safetensors import safetensors_layout
from q8codec.files.sources import open_model
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import BF16, BY_FORM, F16, F32, Q8_0
from q8codec.models.plan import PlannedFile, PlannedTensor
from q8codec.models.stamp import SAFETENSORS_PREFIX, stamped_metadata
from q8codec.models.streamer import Progress, write_files
from q8codec.models.summary import Summary, summarise
from q8codec.storage.atomic import output_path
from q8codec.storage.identify import Format
from q8codec.storage.stores import PathLike

FORMATS = ("safetensors", "gguf")


def _safetensors_metadata(model: StoredModel) -> dict[str, str]:
    carried = {
        key.removeprefix(SAFETENSORS_PREFIX): str(model.metadata[key])
        for key in model.metadata
        if key.startswith(SAFETENSORS_PREFIX)
    }
    return carried or {"format": "pt"}  # transformers asks for this key


def dequantize_model(
    source: PathLike,
    dest: PathLike,
    *,
    dtype: Any = np.float32,
    tensors: str | Iterable[str] | None = None,
    format: str | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Decode a GGUF model to `dtype`, in constant memory.

    `tensors` holds shell-style patterns of those to write; by default, all. `format` is
    "safetensors" or "gguf"; by default, the ending of `dest`.
    """
    path, kind = output_path(dest), BY_FORM[output_form(dtype)]
    format = format or path.suffix.lower().removeprefix(".")
    if format not in FORMATS:
        raise DataError(f"end {dest} in .safetensors or .gguf, or give one of them as the format")
    # llama.cpp computes with norms and biases only in F32, so GGUF keeps its floats as they are.
    converted = (Q8_0,) if format == "gguf" else (Q8_0, F32, F16, BF16)

    def reason_to_keep(tensor: StoredTensor) -> str | None:
        if tensor.type in converted:
            return f"already {kind}" if tensor.type == kind else None
        return "a type that cannot be decoded" if tensor.type.dtype is None else "not quantized"

    with open_model(source, Format.GGUF) as model:
        names = model.tensors.keys() if tensors is None else model.tensors.matching(tensors)
        chosen = [tensor for name, tensor in model.tensors.items() if name in names]
        planned = []
        for tensor in chosen:
            kept = reason_to_keep(tensor)
            planned.append(PlannedTensor(tensor.name, tensor.type if kept else kind, tensor, kept))
        if format == "gguf":
            layout = gguf_layout(planned, stamped_metadata(model, kind), model.big_endian)
        else:
            layout = safetensors_layout(planned, _safetensors_metadata(model))
        files = [PlannedFile(path, planned, layout)]
        write_files(files, model.files, force=force, threads=threads, progress=progress)
        return summarise(files, model.files)
