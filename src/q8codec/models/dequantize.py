"""`dequantize_model`: a quantized GGUF model back to floats, as safetensors, GGUF or npy."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Literal

from q8codec.codec.array_types import FloatType
from q8codec.codec.arrays import output_form
from q8codec.errors import DamagedFileError, DataError
from q8codec.files import limits
from q8codec.files.layout import Layout
from q8codec.files.numpy_files import npy_header
from q8codec.files.opening import open_model
from q8codec.files.safetensors import safetensors_layout
from q8codec.files.source import Source
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import BF16, BY_FORM, F16, F32, TensorType
from q8codec.files.walk import Progress
from q8codec.llama_cpp.mixes import MIXES
from q8codec.phrases import some_of
from q8codec.recipes.choice import UNDECODABLE, TypeChoice
from q8codec.recipes.stamp import ORIGINAL_SHAPE_PREFIX, SAFETENSORS_PREFIX, stamped, true_file_type
from q8codec.storage.identify import Format
from q8codec.storage.stores import PathLike
from q8codec.writing.destination import Destination
from q8codec.writing.names import require_named_as
from q8codec.writing.plan import PlannedFile, PlannedTensor
from q8codec.writing.summary import Summary
from q8codec.writing.write import write_as_gguf, write_model

_FORMATS = ("safetensors", "gguf", "npy")


def _safetensors_metadata(model: Source) -> dict[str, str]:
    carried = {
        key.removeprefix(SAFETENSORS_PREFIX): str(model.metadata[key])
        for key in model.metadata
        if key.startswith(SAFETENSORS_PREFIX)
    }
    return {"format": "pt"} | carried  # huggingface_hub loads no file without this key


def _in_original_shape(tensor: StoredTensor, model: Source) -> StoredTensor:
    key = ORIGINAL_SHAPE_PREFIX + tensor.name
    if key not in model.metadata:
        return tensor
    shape = model.metadata[key]
    is_shape = isinstance(shape, list) and all(type(n) is int and n >= 0 for n in shape)
    if not is_shape or len(shape) > limits.RANK or math.prod(shape) != tensor.size:
        raise DamagedFileError(
            f"key {key!r} gives the shape {shape!r:.80}, which does not fit {tensor.shape}"
        )
    reshaped = copy.copy(tensor)
    reshaped.shape = tuple(shape)
    return reshaped


def _choice(tensor: StoredTensor, kind: TensorType, *, recast_floats: bool) -> TypeChoice:
    if tensor.type == kind:
        return TypeChoice(kind, f"already {kind}", kind)
    if tensor.type.format or (recast_floats and tensor.type in (F32, F16, BF16)):
        return TypeChoice(kind, None, kind)
    return TypeChoice(tensor.type, UNDECODABLE if tensor.type.dtype is None else "not quantized")


def _npy_layout(planned: Sequence[PlannedTensor]) -> Layout:
    if len(planned) != 1:
        names = f" ({some_of([tensor.name for tensor in planned], 2)})" if planned else ""
        raise DataError(
            f"an npy file holds one tensor, not {len(planned):,}{names}:"
            " choose one with --tensor (in Python, tensors=), or write .safetensors"
        )
    (tensor,) = planned
    if tensor.type.dtype is None:
        raise DataError(f"{tensor.source.place} is {tensor.type}, which cannot be decoded")
    header = npy_header(tensor.shape, tensor.type.dtype)
    return Layout(header, [len(header)], len(header) + tensor.nbytes)


def dequantize_model(
    source: PathLike,
    dest: PathLike,
    *,
    dtype: FloatType | None = None,
    tensors: str | Iterable[str] | None = None,
    format: Literal["safetensors", "gguf", "npy"] | None = None,
    split_size: int | str | None = None,
    remote: bool = False,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Decode a GGUF model of any quantized types to floats, in constant memory.

    Args:
        source: A GGUF file, any shard of a split model, a folder, or an `hf://` address.
        dest: The file to write.
        dtype: float32, the default, float16 or bfloat16. F32, F16 and BF16 tensors get it too,
            except in GGUF, because llama.cpp needs its norms in F32.
        tensors: Shell patterns of the tensors to write. By default, all are written.
        format: "safetensors", "gguf", or "npy" for one tensor. By default, the ending of `dest`.
        split_size: Write a GGUF as shards of at most this size, in bytes or as "45G".
        remote: Read weights on Hugging Face by ranges, and leave none in the cache.
        dry_run: Make the plan and its summary, and write nothing.
        force: Replace a file that exists.
        threads: The number of threads. By default, up to 8.
        progress: Called with the bytes read so far and in all. What it raises stops the work.

    Returns:
        A `Summary`, which gives the reason for each tensor that was not decoded.

    Raises:
        DataError: A block is not finite, a value is too large for `dtype`, a pattern matches
            nothing, or the format cannot hold the tensors.
        FileError: The source cannot be read, or `dest` cannot be written.

    Example:
        >>> q8codec.dequantize_model("fixtures/models/tiny-q8.gguf", "x.safetensors", dtype="bf16")
        <Summary of x.safetensors: ... bytes; tensors: 19 BF16>
    """
    destination = Destination(dest, split_size, dry_run, force, threads, progress, source=source)
    if dtype is None:
        require_named_as(F32, dest, "as --dtype (in Python, dtype=)", among=(F32, F16, BF16))
    kind = F32 if dtype is None else BY_FORM[output_form(dtype)]
    container = format or destination.path.suffix.lower().removeprefix(".")
    if container not in _FORMATS:
        asked = f"the format {format!r}" if format else dest
        raise DataError(f"cannot write {asked}: the output must be .safetensors, .gguf or .npy")
    is_gguf, is_whole = container == "gguf", tensors is None
    if split_size is not None and not is_gguf:
        raise DataError("only a GGUF output can be split")
    with open_model(source, Format.GGUF, remote=remote or dry_run) as model:
        names = model.tensors.keys() if tensors is None else model.tensors.matching(tensors)
        chosen = [tensor for name, tensor in model.tensors.items() if name in names]
        if not is_gguf:
            chosen = [_in_original_shape(tensor, model) for tensor in chosen]
        choices = {t.name: _choice(t, kind, recast_floats=not is_gguf) for t in chosen}
        planned = [
            PlannedTensor(t.name, choices[t.name].type, t, choices[t.name].kept) for t in chosen
        ]
        if is_gguf:
            output = stamped(model, true_file_type(model, choices, MIXES[kind].file_type))
            return write_as_gguf(output, planned, destination, is_whole=is_whole)
        if container == "npy":
            layout = _npy_layout(planned)
        else:
            layout = safetensors_layout(planned, _safetensors_metadata(model))
        file = PlannedFile(destination.path, planned, layout)
        return write_model(model, [file], destination, is_whole=is_whole)
