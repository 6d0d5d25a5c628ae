"""One array between an npy file and a file of bare blocks, in constant memory."""

from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from q8codec.codec.arrays import (
    Shape,
    decoded_shape,
    output_form,
    packed_shape,
    require_encodable,
    storage_dtype,
)
from q8codec.codec.runs import padded_shape
from q8codec.errors import DataError, FileError, naming
from q8codec.files import limits
from q8codec.files.layout import Layout
from q8codec.files.numpy_files import npy_header
from q8codec.files.sources import locate, open_model
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import BY_FORM, Q8_0, block_type
from q8codec.formats.encoder import Method
from q8codec.formats.registry import format_named
from q8codec.models.padding import Rows, Trimming, padded
from q8codec.models.plan import PlannedFile, PlannedTensor
from q8codec.models.streamer import Progress, write_files
from q8codec.storage.atomic import output_path
from q8codec.storage.identify import Format, describe
from q8codec.storage.stores import InputFile, PathLike


def _file_of(path: Path, header: bytes, tensor: PlannedTensor) -> PlannedFile:
    layout = Layout(header, [len(header)], len(header) + tensor.nbytes)
    return PlannedFile(path, [tensor], layout)


def encode_file(
    source: PathLike,
    dest: PathLike,
    *,
    pad: bool,
    method: Method | None,
    force: bool,
    threads: int | None,
    progress: Progress | None,
) -> Shape:
    """Gives the array's shape, which the blocks do not record."""
    path = output_path(dest)
    with open_model(source, Format.NPY) as model:
        (tensor,) = model.tensors.values()
        shape = tensor.shape
        with naming(source):
            if tensor.type.dtype is None:
                raise DataError(f"cannot encode {tensor.type} values from a file")
            require_encodable(tensor.type.dtype)
            packed_shape(shape, pad=pad)
        planned = PlannedTensor(tensor.name, Q8_0, padded(tensor), method=method or "reference")
        write_files(
            [_file_of(path, b"", planned)],
            model.files,
            force=force,
            threads=threads,
            progress=progress,
        )
    return shape


def is_a_container(file: InputFile) -> bool:
    kind = describe(file)
    if kind == Format.SAFETENSORS:  # it has no magic, and sparse blocks can start as it does
        with suppress(FileError), open_model(file.path):
            return True
    return kind in (Format.GGUF, Format.NPY, Format.NPZ)


def decode_file(
    source: PathLike,
    dest: PathLike,
    *,
    shape: Sequence[int] | None,
    offset: int,
    type: str,
    dtype: Any,
    force: bool,
    threads: int | None,
    progress: Progress | None,
) -> Shape:
    form, format = output_form(dtype), format_named(type)
    stored_type, path = block_type(type), output_path(dest)
    with closing(InputFile(locate(source))) as file:
        size = file.size - offset
        if size < 0:
            raise FileError(
                f"the offset {offset:,} is past the end of {source} ({file.size:,} bytes)"
            )
        if not offset and is_a_container(file):
            raise FileError(
                f"{source} is {describe(file)}, not bare blocks: give --offset, or dequantize it"
            )
        # An offset points into a larger file, so other data may follow the shape's.
        if offset and shape and min(shape) >= 0:
            size = min(size, stored_type.bytes_for(padded_shape(tuple(shape), format)))
        with naming(source):
            shape = decoded_shape((size,), shape, format)
        limits.require_usable_shape(shape, file.path.stem)  # or we could not read the result
        stored = StoredTensor(
            file.path.stem, padded_shape(shape, format), stored_type, size, file, offset
        )
        kind, header = BY_FORM[form], npy_header(shape, storage_dtype(form))
        planned = PlannedTensor(stored.name, kind, stored)
        if stored.shape != shape:
            planned = Trimming(
                stored.name, kind, stored, rows=Rows(shape[-1], stored.shape[-1], form.size)
            )
        output = _file_of(path, header, planned)
        write_files([output], [file], force=force, threads=threads, progress=progress)
    return shape
