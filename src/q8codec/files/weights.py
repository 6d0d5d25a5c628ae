"""Which of the files in a folder or a repository is the model."""

from collections.abc import Iterable

from q8codec.errors import FileError
from q8codec.files.gguf.schema import SHARD_NAME

_USUAL_NAMES = [
    f"{stem}.safetensors{index}"
    for stem in ("model", "diffusion_pytorch_model")
    for index in (".index.json", "")
]
_ENDINGS = (".safetensors.index.json", ".safetensors", ".gguf", ".npz", ".npy")
_LISTED = 8


def choose_weights(names: Iterable[str], place: str) -> str:
    names = sorted(name for name in names if not name.startswith("."))
    for name in _USUAL_NAMES:
        if name in names:
            return name
    for ending in _ENDINGS:
        found = [name for name in names if name.endswith(ending)]
        # One name for each split model; opening it finds the other shards, or names the missing.
        models = {(m[1], m[3]) if (m := SHARD_NAME.fullmatch(n)) else n: n for n in reversed(found)}
        if len(models) == 1 and not (ending == ".safetensors" and "-of-0" in found[0]):
            return found[0]
        if found:
            listed = ", ".join(sorted(models.values())[:_LISTED])
            raise FileError(
                f"{place} has several weight files and no shard index; name one: {listed}"
            )
    pickles = [name for name in names if name.endswith((".bin", ".pt", ".pth", ".ckpt"))]
    hint = f"; {pickles[0]} is probably a pickle, which is never loaded" if pickles else ""
    raise FileError(f"{place} has no safetensors, GGUF or NumPy file{hint}")
