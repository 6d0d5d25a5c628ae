"""One array between an npy file and a file of bare blocks, in constant memory."""

from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from q8codec.codec.arrays import (
    Shape,
    decoded_shape,
    output_form,
    packed_shape,
    require_encodable,
    storage_dtype,
)
from q8codec.codec.importance import importance_for
from q8codec.codec.packer import packer_for
from q8codec.codec.runs import padded_shape
from q8codec.errors import DataError, FileError, naming
from q8codec.files import limits
from q8codec.files.layout import Layout
from q8codec.files.numpy_files import npy_header
from q8codec.files.opening import open_file, open_model
from q8codec.files.source import Source
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import BY_FORM, block_type
from q8codec.files.values import values_of
from q8codec.formats.encoder import Method
from q8codec.formats.registry import format_named
from q8codec.storage.identify import Format, describe
from q8codec.storage.locating import Location, locate
from q8codec.storage.stores import InputFile, PathLike
from q8codec.transforms.padding import Rows, padded
from q8codec.writing.destination import Destination
from q8codec.writing.plan import PlannedFile, PlannedTensor, Trimming
from q8codec.writing.streamer import write_files


def _file_of(destination: Destination, header: bytes, tensor: PlannedTensor) -> PlannedFile:
    layout = Layout(header, [len(header)], len(header) + tensor.nbytes)
    return PlannedFile(destination.path, [tensor], layout)


def _array_in(location: PathLike | Location) -> tuple[Source, StoredTensor]:
    model = open_model(location, Format.NPY)
    (tensor,) = model.tensors.values()
    return model, tensor


def encode_file(
    source: PathLike,
    destination: Destination,
    *,
    type: str,
    pad: bool,
    method: Method | None,
    importance: PathLike | None,
    remote: bool = False,
) -> Shape:
    """Gives the array's shape, which the blocks do not record."""
    packer = packer_for(type, method, weighted=importance is not None)
    model, tensor = _array_in(locate(source, remote=remote or destination.dry_run))
    with model:
        with naming(source):
            if tensor.type.dtype is None:
                raise DataError(f"cannot encode {tensor.type} values from a file")
            require_encodable(tensor.type.dtype)
            packed_shape(tensor.shape, packer.format, pad=pad)
        if importance is not None:
            _, columns = _array_in(locate(importance, model.inputs))
            with naming(importance):
                found = importance_for(tensor.shape, values_of(columns), packer.format.block_values)
            packer = packer._replace(importance=found)
        whole_blocks = padded(tensor, packer.format)
        planned = PlannedTensor(tensor.name, block_type(type), whole_blocks, packer=packer)
        write_files([[_file_of(destination, b"", planned)]], model.inputs, destination)
    return tensor.shape


def is_a_container(file: InputFile) -> bool:
    kind = describe(file)
    if kind == Format.SAFETENSORS:  # it has no magic, and sparse blocks can start as it does
        with suppress(FileError), open_model(file.address, remote=True):
            return True
    return kind in (Format.GGUF, Format.NPY, Format.NPZ)


def decode_file(
    source: PathLike,
    destination: Destination,
    *,
    shape: Sequence[int] | None,
    offset: int,
    type: str,
    dtype: Any,
    remote: bool = False,
) -> Shape:
    form, format = output_form(dtype), format_named(type)
    stored_type = block_type(type)
    with closing(open_file(source, remote=remote or destination.dry_run)) as file:
        size = file.size - offset
        if size < 0:
            raise FileError(
                f"the offset {offset:,} is past the end of {source} ({file.size:,} bytes)"
            )
        if not offset and is_a_container(file):
            raise FileError(
                f"{source} is {describe(file)}, not bare blocks:"
                " give --offset, or use `q8 dequantize`"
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
        write_files([[_file_of(destination, header, planned)]], [file], destination)
    return shape
