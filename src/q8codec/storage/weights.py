"""Which of the files in a folder is the model. Where that is in doubt, the user is asked."""

import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import PurePosixPath
from typing import Any, TypeAlias

from q8codec.errors import FetchError, FileError, NotCachedError, naming
from q8codec.phrases import some_of
from q8codec.storage.folders import Folder
from q8codec.storage.identify import Format
from q8codec.storage.json_files import parse_json, read_json_bytes, read_optional_json
from q8codec.storage.shards import is_index_name, read_index, series_of

_ENDINGS = {
    ".safetensors": Format.SAFETENSORS,
    ".gguf": Format.GGUF,
    ".npz": Format.NPZ,
    ".npy": Format.NPY,
}
# What transformers and diffusers load from a folder, and the words that are not a variant's name.
_USUAL_STEMS = ("model", "diffusion_pytorch_model")
_NOT_A_VARIANT = re.compile(r"[-_]\d+-of-\d+|\.(safetensors|index|json)\b")
CONFIG, ADAPTER_CONFIG, ADAPTER = "config.json", "adapter_config.json", "adapter_model.safetensors"
_ADAPTER_WEIGHTS = re.compile(r"(.*/)?adapter_model(-\d+-of-\d+)?\.(safetensors|bin)")
_PIPELINE_CONFIGS = ("model_index.json", "modular_model_index.json")
# A projector, a draft head or an importance matrix. `m-IQ4_XS-imatrix.gguf` is a model.
_ACCESSORY = re.compile(r"(.*mmproj|(mtp|dflash|dspark|eagle3)-|(?!.*q\d_).*imatrix).*\.gguf", re.I)
_PART = re.compile(
    r"(.+\.(?:gguf|safetensors))(\.part-?\d+(?:-?of-?\d+)?|\.part-?a[a-z]|\.0\d\d|-split-[a-z]+)",
    re.I,
)
_UNREAD = (".bin", ".pt", ".pth", ".ckpt", ".onnx", ".h5", ".msgpack", ".tflite", ".nemo")
_MODULE_WEIGHTS = ("/model.safetensors", "/pytorch_model.bin")
_LISTED = 12
_SUBFOLDERS_SEARCHED = 200
_WITH_NAMES = {Format.SAFETENSORS, Format.GGUF}  # unlike arrays, these are meant to hold models

_Rule: TypeAlias = Callable[[Folder, Collection[Format]], list[str]]  # gives the candidates


def _joined(name: str) -> str:
    """The name of the file that this is a part of, or else its own."""
    return match[1] if (match := _PART.fullmatch(name)) else name


def _format_of(name: str) -> Format | None:
    if is_index_name(name):
        return Format.SAFETENSORS
    return _ENDINGS.get(PurePosixPath(_joined(name)).suffix.lower())


def _models(names: Iterable[str], formats: Collection[Format]) -> list[str]:
    """One name for each model: of numbered shards or parts, the first."""
    models: dict[object, str] = {}
    for name in names:
        if _format_of(name) in formats and not _ACCESSORY.fullmatch(name.rpartition("/")[2]):
            models.setdefault(series_of(name) or _joined(name), name)
    return list(models.values())


def _nested_files(folder: Folder, depth: int) -> Iterator[str]:
    for name in islice(folder.listing.folders, _SUBFOLDERS_SEARCHED):
        child = folder.child(name)
        with suppress(FileError):
            inside = [*child.listing.files, *(_nested_files(child, depth - 1) if depth > 1 else ())]
            yield from (f"{name}/{file}" for file in inside)


def _subfolders_with(folder: Folder, formats: Collection[Format], depth: int = 1) -> list[str]:
    models = _models(_nested_files(folder, depth), formats)
    return sorted({name.rpartition("/")[0] + "/" for name in models})


def _name_one(folder: Folder, situation: str, names: list[str]) -> FileError:
    return FileError(f"{folder.place()} {situation}; name one: {some_of(names, _LISTED, str)}")


def _variant(name: str) -> str | None:
    """Such as "fp16", or "" for the plain model. None unless the name is a usual one."""
    stem, _, variant = _NOT_A_VARIANT.sub("", name).partition(".")
    return variant if stem in _USUAL_STEMS and _format_of(name) == Format.SAFETENSORS else None


def is_usual_name(name: str) -> bool:
    return _variant(name) is not None


def _without_repeats(folder: Folder, models: list[str]) -> list[str]:
    """An index and its shards are one model. An index of shards that were replaced is none."""
    for name in list(filter(is_index_name, models)):
        shards = read_index(folder.open(name)).shards(folder)
        replaced = not any(map(folder.has, shards)) and any(map(series_of, models))
        models = [model for model in models if model not in ([name] if replaced else shards)]
    return models


def refuse_part(folder: Folder, name: str) -> None:
    """Some uploads are one file cut into parts. Unlike shards, these have no header each."""
    if (whole := _joined(name)) != name:
        parts = [each for each in folder.listing.files if each != whole == _joined(each)]
        raise FileError(
            f"{folder.place(name)} is one part of a file that was cut up; join the parts first:"
            f" cat {shlex.join(sorted(parts, key=len))} > {shlex.quote(whole)}"
        )


def _no_model(folder: Folder, formats: Collection[Format]) -> FileError:
    if nested := _subfolders_with(folder, formats, depth=2):
        return _name_one(folder, "has no model of its own, but its sub-folders do", nested)
    wanted = " or ".join(kind for kind in _ENDINGS.values() if kind in formats)
    others = [name for name in folder.listing.files if _format_of(name) or name.endswith(_UNREAD)]
    message = f"{folder.place()} has no {wanted} model"
    if others:
        message += f", only {some_of(others, 3, str)}"
    if any(name.startswith("pytorch_model") for name in others):
        message += (
            ". Pickles are never loaded, because they can run code. To get safetensors, load the"
            f" model with the class under architectures in {CONFIG} (or with Sentence Transformers,"
            " if it has a modules.json) and call save_pretrained()"
        )
    return FileError(message)


def _adapter_files(folder: Folder) -> list[str]:
    return list(filter(_ADAPTER_WEIGHTS.fullmatch, folder.listing.files))


def has_adapter(folder: Folder) -> bool:
    """With a sign of either of its two files, we must be able to tell of the other."""
    if _adapter_files(folder):
        return folder.expects(ADAPTER_CONFIG)
    return folder.has(ADAPTER_CONFIG) and folder.expects(ADAPTER)


def adapters_in(folder: Folder) -> list[str]:
    """The files of adapters. PEFT saves one that has a name in a sub-folder, as trainers do."""
    nested = filter(_ADAPTER_WEIGHTS.fullmatch, _nested_files(folder, depth=2))
    return [*_adapter_files(folder), *nested]


def peek_at_config(folder: Folder, *, decides: bool = False) -> dict[str, Any]:
    """It is empty if damaged, which whoever needs the config reports.

    Offline it is also empty if it is not in the cache, unless it `decides` the result.
    """
    try:
        return read_optional_json(folder, CONFIG)
    except FileError as error:
        if isinstance(error, FetchError) and (decides or not isinstance(error, NotCachedError)):
            raise
        return {}


# The rules, in the order of docs/sources.md.


def _adapter_and_its_base(folder: Folder, formats: Collection[Format]) -> list[str]:
    """transformers would apply the adapter, so the weights alone may not be what is meant."""
    adapters = _adapter_files(folder)
    if not (adapters and Format.SAFETENSORS in formats):
        return []
    pickles = [name for name in folder.listing.files if name.startswith("pytorch_model")]
    base = next(filter(None, (rule(folder, formats) for rule in _FOR_WHOLE_MODELS)), pickles[:1])
    return [*base, ADAPTER if ADAPTER in adapters else adapters[0]]


def _named_by_config(folder: Folder, formats: Collection[Format]) -> list[str]:
    """config.json can send transformers to another file than the usual one."""
    models = _models(folder.listing.files, {Format.SAFETENSORS}.intersection(formats))
    if not models:
        return []
    has_a_choice = sum(not is_index_name(model) for model in models) > 1
    name = peek_at_config(folder, decides=has_a_choice).get("transformers_weights")
    if name is None:
        return []
    if name not in folder.listing.files or _format_of(name) != Format.SAFETENSORS:
        situation = f"lacks {name!r:.80}, which its {CONFIG} names as transformers_weights"
        raise _name_one(folder, situation, models)
    return [name]


def _usually_named(folder: Folder, formats: Collection[Format]) -> list[str]:
    """As transformers chooses: plain before a variant, and a file, then an index, then shards."""
    usual = list(filter(is_usual_name, _models(folder.listing.files, formats)))
    names = [name for name in usual if not _variant(name)] or usual
    if len(set(map(_variant, names))) > 1:
        return _without_repeats(folder, names)
    whole = [name for name in names if not (is_index_name(name) or series_of(name))]
    names = whole or _without_repeats(folder, names)
    return list(filter(is_index_name, names)) or names


def _other_models(folder: Folder, formats: Collection[Format]) -> list[str]:
    """Repositories keep their small GGUF files on top, and the large ones in sub-folders."""
    files = [name for name in folder.listing.files if not _ADAPTER_WEIGHTS.fullmatch(name)]
    if not (models := _models(files, _WITH_NAMES.intersection(formats))):
        return []
    nested = _subfolders_with(folder, {Format.GGUF}.intersection(formats))
    return _without_repeats(folder, models) + nested


def _arrays(folder: Folder, formats: Collection[Format]) -> list[str]:
    """Beside a model that cannot be read, arrays are only its data."""
    arrays = _models(folder.listing.files, set(formats) - _WITH_NAMES)
    if not arrays or any(name.endswith(_UNREAD) for name in folder.listing.files):
        return []
    return arrays + _subfolders_with(folder, _WITH_NAMES)


_FOR_WHOLE_MODELS = (_named_by_config, _usually_named, _other_models)


def _choose(folder: Folder, formats: Collection[Format], rules: Sequence[_Rule]) -> str:
    """The first rule that finds anything decides. If it finds several models, the user must."""
    for rule in rules:
        if len(names := rule(folder, formats)) > 1:
            what = "a model and an adapter" if rule is _adapter_and_its_base else "several models"
            raise _name_one(folder, f"has {what}", names)
        if names:
            return names[0]
    raise _no_model(folder, formats)


def choose_model(folder: Folder, formats: Collection[Format]) -> str:
    """The name of the file to open: the model, its index, or one of its shards."""
    if any(map(folder.has, _PIPELINE_CONFIGS)):
        parts = _subfolders_with(folder, formats) + _models(folder.listing.files, formats)
        if parts:
            raise _name_one(folder, "is a diffusers pipeline of several models", parts)
    name = _choose(folder, formats, [_adapter_and_its_base, *_FOR_WHOLE_MODELS, _arrays])
    if _format_of(name) == Format.SAFETENSORS and _variant(name) != "" and name != ADAPTER:
        folder.expects("model.safetensors")  # which would outrank it, so we must be able to tell
    return name


def choose_base(folder: Folder) -> str:
    """The weights that an adapter is merged into, whether or not it was saved beside them."""
    return _choose(folder, [Format.SAFETENSORS], _FOR_WHOLE_MODELS)


def choose_tagged(folder: Folder, tag: str) -> str:
    """The GGUF model that has the tag as a word of its path. `F16` is no word of `m-BF16.gguf`."""
    models = _models([*folder.listing.files, *_nested_files(folder, depth=2)], [Format.GGUF])
    word = re.compile(rf"(?<![^-_./]){re.escape(tag)}(?![^-./])", re.I)
    tagged = list(filter(word.search, models))
    if not models:
        raise FileError(f"{folder.place()} has no GGUF model, and a tag such as :{tag} needs one")
    if len(tagged) != 1:
        situation = f"has {'several models' if tagged else 'no model'} with the tag {tag}"
        raise _name_one(folder, situation, tagged or models)
    return tagged[0]


def refuse_layers_apart(folder: Folder, name: str) -> None:
    """Sentence Transformers keeps a model's later layers in sub-folders, such as 2_Dense."""
    if not folder.expects("modules.json"):
        return
    weights = [path for path in _nested_files(folder, depth=2) if path.endswith(_MODULE_WEIGHTS)]
    if not (weights or folder.expects("2_Dense/model.safetensors")):
        return
    file = folder.open("modules.json")
    with naming(file.path):
        modules = parse_json(read_json_bytes(file))
    listed = (
        [m.get("path") for m in modules if isinstance(m, dict)] if isinstance(modules, list) else []
    )
    if layers := [path for path in weights if path.partition("/")[0] in listed]:
        situation = "is a model in several parts, which only `q8 convert` joins"
        raise _name_one(folder, situation, [name, *layers])
