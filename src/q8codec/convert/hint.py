"""Lets `q8 quantize` point to `q8 convert`, at no cost to its start-up on other sources."""

from q8codec.errors import Q8Error
from q8codec.storage.json_files import read_json
from q8codec.storage.locating import find_model
from q8codec.storage.stores import PathLike


def is_convertible(source: PathLike) -> bool:
    """Whether the source is safetensors of a known family. No weights are downloaded."""
    try:
        folder, name, _ = find_model(source)
        if ".safetensors" not in name or not folder.has("config.json"):
            return False
        model_type = read_json(folder.fetch("config.json")).get("model_type")
    except Q8Error:  # quantizing will meet it too, if it matters
        return False
    from q8codec.convert.families import BY_MODEL_TYPE

    return str(model_type) in BY_MODEL_TYPE
