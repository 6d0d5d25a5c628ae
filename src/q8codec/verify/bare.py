"""A file of bare Q8_0 blocks, as a model of one tensor whose shape only its source knows."""

from contextlib import ExitStack

from q8codec.codec.arrays import packed_shape
from q8codec.errors import naming
from q8codec.files.model import StoredModel
from q8codec.files.sources import locate
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import Q8_0
from q8codec.models.padding import padded
from q8codec.models.raw import is_a_container
from q8codec.storage.identify import Format
from q8codec.storage.stores import InputFile, PathLike


def open_bare_blocks(path: PathLike, origin: StoredModel) -> StoredModel | None:
    """None unless `origin` is an npy file and `path` is no container.

    The origin's rows are then filled with zeros to whole blocks, as `q8 encode --pad` fills them.
    """
    if origin.format != Format.NPY:
        return None
    with ExitStack() as stack:
        model = stack.enter_context(StoredModel())
        file = model.add_file(InputFile(locate(path)))
        if is_a_container(file):
            return None
        ((name, array),) = origin.tensors.items()
        with naming(origin.files[0].path):
            packed_shape(array.shape, pad=True)
        origin.tensors[name] = source = padded(array)
        size = Q8_0.bytes_for(source.shape)
        if file.size != size:
            model.faults.append(
                f"{path} has {file.size:,} bytes, but the Q8_0 blocks of an array of shape"
                f" {array.shape} take {size:,}"
            )
        model.add_tensors([StoredTensor(name, source.shape, Q8_0, size, file, 0)], file)
        stack.pop_all()
        return model
