"""A file of bare Q8_0 blocks, as a model of one tensor whose shape only its source knows."""

from q8codec.codec.arrays import packed_shape
from q8codec.errors import naming
from q8codec.files.source import Source
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import Q8_0
from q8codec.storage.stores import InputFile
from q8codec.transforms.padding import padded


def as_bare_blocks(file: InputFile, origin: Source) -> Source:
    """`origin` is an npy file. Its rows get filled to whole blocks, as `q8 encode --pad` does."""
    ((name, array),) = origin.tensors.items()
    with naming(origin.files[0].path):
        packed_shape(array.shape, pad=True)
    origin.tensors[name] = source = padded(array)
    model, size = Source(origin.folder, str(file.path)), Q8_0.bytes_for(source.shape)
    model.add_tensors([StoredTensor(name, source.shape, Q8_0, size, file, 0)], model.add_file(file))
    if file.size != size:
        model.faults.append(
            f"{file.path} has {file.size:,} bytes, but the Q8_0 blocks of an array of shape"
            f" {array.shape} take {size:,}"
        )
    return model
