"""Opens a model from a file, a folder or Hugging Face, whatever its format."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from q8codec.files.gguf.reader import read_gguf
from q8codec.files.identify import Format, identify
from q8codec.files.model import StoredModel
from q8codec.files.numpy_files import read_npy, read_npz
from q8codec.files.safetensors import read_index, read_safetensors
from q8codec.files.weights import choose_weights
from q8codec.storage.stores import InputFile, PathLike, file_error

HUB_PREFIX = "hf://"
_READERS = {
    Format.GGUF: read_gguf,
    Format.SAFETENSORS: read_safetensors,
    Format.INDEX: read_index,
    Format.NPY: read_npy,
    Format.NPZ: read_npz,
}


def locate(source: PathLike) -> Path:
    """The file that a source stands for."""
    if isinstance(source, str) and source.startswith(HUB_PREFIX):
        from q8codec.files.hub import fetch

        return fetch(source.removeprefix(HUB_PREFIX))
    if not os.path.isdir(source):
        return Path(source)
    try:
        return Path(source, choose_weights(os.listdir(source), str(source)))
    except OSError as error:
        raise file_error("read", source, error) from None


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A header makes many objects and no cycles; looking for some took a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def open_model(source: PathLike, *formats: Format, allow_faults: bool = False) -> StoredModel:
    model = StoredModel()
    try:
        file = model.add_file(InputFile(locate(source)))
        kind = identify(file, *(formats or Format))
        model.format = Format.SAFETENSORS if kind == Format.INDEX else kind
        with _no_garbage_collection():
            _READERS[kind](model, file)
        if not allow_faults:
            model.require_sound()
    except BaseException:
        model.close()
        raise
    return model
