"""`dequantize_model`: a quantized GGUF model back to floats, as safetensors or GGUF."""

import copy
import math
from collections.abc import Iterable
from typing import Literal

import numpy as np

from q8codec.codec.array_types import FloatType
from q8codec.codec.arrays import output_form
from q8codec.errors import DamagedFileError, DataError
from q8codec.files import limits
from q8codec.files.gguf.writer import gguf_layout
from q8codec.files.model import StoredModel
from q8codec.files.safetensors import safetensors_layout
from q8codec.files.sources import open_model
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import BF16, BY_FORM, F16, F32, TensorType
from q8codec.models.destination import require_whole_name
from q8codec.models.plan import PlannedFile, PlannedTensor
from q8codec.models.stamp import ORIGINAL_SHAPE_PREFIX, SAFETENSORS_PREFIX, stamped_metadata
from q8codec.models.streamer import Progress, write_files
from q8codec.models.summary import Summary, summarise
from q8codec.storage.atomic import output_path
from q8codec.storage.identify import Format
from q8codec.storage.stores import PathLike


def _safetensors_metadata(model: StoredModel) -> dict[str, str]:
    carried = {
        key.removeprefix(SAFETENSORS_PREFIX): str(model.metadata[key])
        for key in model.metadata
        if key.startswith(SAFETENSORS_PREFIX)
    }
    return {"format": "pt"} | carried  # huggingface_hub loads no file without this key


def _in_original_shape(tensor: StoredTensor, model: StoredModel) -> StoredTensor:
    key = ORIGINAL_SHAPE_PREFIX + tensor.name
    if key not in model.metadata:
        return tensor
    shape = model.metadata[key]
    is_shape = isinstance(shape, list) and all(type(n) is int and n >= 0 for n in shape)
    if not is_shape or len(shape) > limits.RANK or math.prod(shape) != tensor.size:
        raise DamagedFileError(f"key {key!r} is {shape!r:.80}, but the tensor is {tensor.shape}")
    reshaped = copy.copy(tensor)
    reshaped.shape = tuple(shape)
    return reshaped


def _plan(tensor: StoredTensor, kind: TensorType, *, recast_floats: bool) -> PlannedTensor:
    if tensor.type == kind:
        kept = f"already {kind}"
    elif tensor.type.format or (recast_floats and tensor.type in (F32, F16, BF16)):
        kept = None
    else:
        kept = "a type that cannot be decoded" if tensor.type.dtype is None else "not quantized"
    return PlannedTensor(tensor.name, tensor.type if kept else kind, tensor, kept)


def dequantize_model(
    source: PathLike,
    dest: PathLike,
    *,
    dtype: FloatType = np.float32,
    tensors: str | Iterable[str] | None = None,
    format: Literal["safetensors", "gguf"] | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Decode a GGUF model of any quantized types to floats, in constant memory.

    Args:
        source: A GGUF file, any shard of a split model, a folder, or an `hf://` address.
        dest: The file to write.
        dtype: float32, float16 or bfloat16. In safetensors, every F32, F16 and BF16 tensor gets
            it too. In GGUF those keep their types, because llama.cpp needs its norms in F32.
        tensors: Shell patterns of the tensors to write. By default, all are written.
        format: "safetensors" or "gguf". By default, the ending of `dest` decides.
        force: Replace a file that exists.
        threads: The number of threads. By default, up to 8.
        progress: Called with the bytes read so far and in all. What it raises stops the work.

    Returns:
        A `Summary`, which gives the reason for each tensor that was not decoded.

    Raises:
        DataError: A block is not finite, a value is too large for `dtype`, a pattern matches
            nothing, or safetensors cannot hold a tensor.
        FileError: The source cannot be read, or `dest` cannot be written.

    Example:
        >>> q8codec.dequantize_model("fixtures/models/tiny-q8.gguf", "x.safetensors", dtype="bf16")
        <Summary of x.safetensors: ... bytes; tensors: 19 BF16>
    """
    path, kind = output_path(dest), BY_FORM[output_form(dtype)]
    container = format or path.suffix.lower().removeprefix(".")
    if container not in ("safetensors", "gguf"):
        raise DataError(f"end {dest} in .safetensors or .gguf, or give one of them as the format")
    with open_model(source, Format.GGUF) as model:
        names = model.tensors.keys() if tensors is None else model.tensors.matching(tensors)
        chosen = [tensor for name, tensor in model.tensors.items() if name in names]
        if container == "gguf":
            planned = [_plan(tensor, kind, recast_floats=False) for tensor in chosen]
            layout = gguf_layout(planned, stamped_metadata(model, planned), model.big_endian)
        else:
            chosen = [_in_original_shape(tensor, model) for tensor in chosen]
            planned = [_plan(tensor, kind, recast_floats=True) for tensor in chosen]
            layout = safetensors_layout(planned, _safetensors_metadata(model))
        files = [PlannedFile(path, planned, layout)]
        if tensors is None:  # otherwise the caller may be making shards, one at a time
            require_whole_name(files, model.files)
        write_files(files, model.files, force=force, threads=threads, progress=progress)
        return summarise(files, model.files)
