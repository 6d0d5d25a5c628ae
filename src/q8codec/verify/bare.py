"""A file of bare blocks, as a model of one tensor whose shape only its source knows."""

from q8codec.codec.arrays import packed_shape
from q8codec.errors import naming
from q8codec.files.source import Source
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import TensorType
from q8codec.formats.registry import format_named
from q8codec.storage.stores import InputFile
from q8codec.transforms.padding import padded


def as_bare_blocks(file: InputFile, origin: Source, kind: TensorType) -> Source:
    """`origin` is an npy file. Its rows get filled to whole blocks, as `q8 encode --pad` does."""
    format = format_named(kind)
    ((name, array),) = origin.tensors.items()
    with naming(origin.files[0].path):
        packed_shape(array.shape, format, pad=True)
    origin.tensors[name] = source = padded(array, format)
    model, size = Source(origin.folder, str(file.path)), kind.bytes_for(source.shape)
    model.add_tensors([StoredTensor(name, source.shape, kind, size, file, 0)], model.add_file(file))
    if file.size != size:
        model.faults.append(
            f"{file.path} has {file.size:,} bytes, but the {kind} blocks of an array of shape"
            f" {array.shape} take {size:,}; if they are of another type, give it as --type"
        )
    return model
