"""Opens a model from a file, a folder or Hugging Face, whatever its format."""

from collections.abc import Iterator
from contextlib import contextmanager

from q8codec.errors import FileError
from q8codec.files.gguf.reader import read_gguf
from q8codec.files.numpy_files import read_npy, read_npz
from q8codec.files.safetensors import read_indexed, read_safetensors
from q8codec.files.source import Source
from q8codec.storage.identify import Format, identify
from q8codec.storage.locating import Location, locate
from q8codec.storage.shards import read_index
from q8codec.storage.stores import InputFile, PathLike
from q8codec.storage.weights import refuse_part


def open_file(address: PathLike, *, remote: bool = False) -> InputFile:
    """The one file that an address stands for, whatever it holds."""
    location = locate(address, remote=remote)
    return location.folder.open(location.model_name())


def _refuse_accessory(model: Source, place: str) -> None:
    """The choice of a file went by its name, and its keys may say otherwise."""
    kind = model.metadata.get("general.type")
    if kind == "imatrix":
        what = "an importance matrix"
    elif kind in ("mmproj", "clip-vision") or "clip.projector_type" in model.metadata:
        what = "a projector"
    else:
        return
    raise FileError(f"{place} is {what}, not a model; name it if you mean it")


@contextmanager
def closing_on_error(location: Location) -> Iterator[None]:
    try:
        yield
    except BaseException:
        location.folder.inputs.close()
        raise


def open_model(
    address: PathLike | Location, *formats: Format, allow_faults: bool = False, remote: bool = False
) -> Source:
    """Open the whole model at an address, if it is in one of the formats (any, if none).

    With `allow_faults`, damage that still lets the header be read is listed in `faults`.
    `remote` is as for `locate`.
    """
    location, accepted = locate(address, remote=remote), formats or tuple(Format)
    folder, model = location.folder, Source(location.folder, location.place)
    with closing_on_error(location):
        name = location.model_name(accepted)
        refuse_part(folder, name)
        file = model.add_file(folder.open(name))
        kind = identify(file, *accepted)
        model.format = Format.SAFETENSORS if kind == Format.INDEX else kind
        match kind:
            case Format.GGUF:
                read_gguf(model, file)
                if location.is_guessed:
                    _refuse_accessory(model, folder.place(name))
            case Format.SAFETENSORS:
                read_safetensors(model, file)
            case Format.INDEX:
                read_indexed(model, read_index(file))
            case Format.NPY:
                read_npy(model, file)
            case Format.NPZ:
                read_npz(model, file)
        if not allow_faults:
            model.require_sound()
    return model
