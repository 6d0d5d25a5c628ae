"""Opens a model from a file, a folder or Hugging Face, whatever its format."""

from collections.abc import Collection
from pathlib import Path

from q8codec.errors import FileError
from q8codec.files.gguf.reader import read_gguf
from q8codec.files.model import StoredModel
from q8codec.files.numpy_files import read_npy, read_npz
from q8codec.files.quantized import refuse_quantized_config, refuse_quantized_tensors
from q8codec.files.safetensors import read_indexed, read_safetensors
from q8codec.storage.identify import Format, identify
from q8codec.storage.locating import Location, find_model
from q8codec.storage.shards import is_index_name, read_index
from q8codec.storage.stores import InputFile, PathLike
from q8codec.storage.weights import refuse_part


def locate(source: PathLike) -> Path:
    """The one file that a source stands for, whatever it holds."""
    folder, name, _ = find_model(source)
    return folder.fetch(name)


def _refuse_accessory(model: StoredModel, place: str) -> None:
    """The choice of a file went by its name, and its keys may say otherwise."""
    kind = model.metadata.get("general.type")
    if kind == "imatrix":
        what = "an importance matrix"
    elif kind in ("mmproj", "clip-vision") or "clip.projector_type" in model.metadata:
        what = "a projector"
    else:
        return
    raise FileError(f"{place} is {what}, not a model; name it if you mean it")


def _open(location: Location, formats: Collection[Format], allow_faults: bool) -> StoredModel:
    folder, name, chosen = location
    refuse_part(name, folder.place(name))
    model = StoredModel()
    try:
        file = model.add_file(InputFile(folder.fetch(name)))
        kind = identify(file, *formats)
        model.format = Format.SAFETENSORS if kind == Format.INDEX else kind
        match kind:
            case Format.GGUF:
                read_gguf(model, file, folder)
                if chosen:
                    _refuse_accessory(model, folder.place(name))
            case Format.SAFETENSORS:
                read_safetensors(model, file, folder)
            case Format.INDEX:
                read_indexed(model, read_index(file.path), folder)
            case Format.NPY:
                read_npy(model, file)
            case Format.NPZ:
                read_npz(model, file)
        if not allow_faults:
            model.require_sound()
    except BaseException:
        model.close()
        raise
    return model


def open_model(source: PathLike, *formats: Format, allow_faults: bool = False) -> StoredModel:
    """Open the whole model that a source stands for, if it is in one of the formats (any, if none).

    With `allow_faults`, damage that still lets the header be read is listed in `faults`.
    """
    accepted = formats or tuple(Format)
    return _open(find_model(source, accepted), accepted, allow_faults)


def open_unquantized(source: PathLike) -> StoredModel:
    """As `open_model`, for work that takes the tensors to be weights.

    Raises:
        DataError: The source is a GPTQ, AWQ, MLX or similar checkpoint. GGUF and FP8 pass.
    """
    location = find_model(source)
    # The config comes first, as it can save downloading the weights.
    if location.name.lower().endswith(".safetensors") or is_index_name(location.name):
        refuse_quantized_config(location.folder, source)
    model = _open(location, tuple(Format), allow_faults=False)
    try:
        if model.format != Format.GGUF:
            refuse_quantized_tensors(model.tensors, source)
    except BaseException:
        model.close()
        raise
    return model
