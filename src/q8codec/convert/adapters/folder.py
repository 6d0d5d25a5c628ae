"""An adapter's folder laid over its base's, and the finding of that base."""

import os
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from q8codec.convert.adapters.changes import Changes, read_changes, vocabulary_size
from q8codec.convert.adapters.settings import Settings
from q8codec.convert.config import shown
from q8codec.convert.description import Description, read_description
from q8codec.errors import DataError, FileError, Q8Error
from q8codec.files.opening import closing_on_error, open_model
from q8codec.files.quantized import refuse_quantized_config
from q8codec.files.source import Source
from q8codec.storage.folders import Folder, Listing
from q8codec.storage.identify import Format
from q8codec.storage.json_files import read_json, read_utf8_text
from q8codec.storage.locating import Location, locate
from q8codec.storage.stores import InputFile, PathLike
from q8codec.storage.weights import ADAPTER, ADAPTER_CONFIG, CONFIG, has_adapter, is_usual_name

GIVE_BASE = "with --base (in Python, base=)"
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_UNSLOTHS_4_BIT = re.compile(r"(unsloth/[\w.-]+?)(-unsloth)?-bnb-4bit")
# The oldest models had no owner, and adapters still name them so.
_OWNERS = {
    "gpt2": "openai-community",
    "distilgpt2": "distilbert",
    "bert-": "google-bert",
    "roberta-": "FacebookAI",
    "xlm-roberta-": "FacebookAI",
}
# A file of the adapter's, and the base's files that would contradict it or be read in its place.
_HIDES = {
    "tokenizer.json": ("added_tokens.json",),
    "tokenizer.model": ("added_tokens.json", "tokenizer.json"),
    "tokenizer_config.json": ("special_tokens_map.json",),
}


def _has_bare_vocabulary(own: Folder, base: Folder) -> bool:
    """Slow tokenizers save no tokenizer.json, and the base's serves only for the same words."""
    readers = {"vocab.json": read_json, "vocab.txt": read_utf8_text}
    return not own.expects("tokenizer.json") and any(
        not base.expects(name) or read(own.open(name)) != read(base.open(name))
        for name, read in readers.items()
        if own.expects(name)
    )


class AdaptedFolder(Folder):
    """The folder that the merged model would have, but for its weights."""

    def __init__(self, own: Folder, settings: Settings, base: Location) -> None:
        self.own, self.settings, self.base = own, settings, base
        self.inputs, self.is_local = own.inputs, own.is_local and base.folder.is_local
        self._hidden = {old for new, olds in _HIDES.items() if own.expects(new) for old in olds}
        if _has_bare_vocabulary(own, base.folder):
            self._hidden |= {"tokenizer.json", "tokenizer.model"}

    @property
    def layers(self) -> tuple[Folder, ...]:
        return self.own, self.base.folder

    @property
    def title(self) -> str:
        return self.own.title

    def _holder(self, name: str) -> Folder:
        """The adapter's file counts, and else the base's. PEFT takes the base's config."""
        if name == CONFIG:
            return self.base.folder
        holders = (layer for layer in self.layers if name in self._hidden or layer.expects(name))
        return next(holders, self.own)

    def place(self, name: str = "") -> str:
        return self._holder(name).place(name)

    def child(self, name: str) -> Folder:
        """A sub-folder comes whole from one layer."""
        top = name.partition("/")[0]
        holders = (layer for layer in self.layers if top in layer.listing.folders)
        return next(holders, self.own).child(name) if name else self

    def has(self, name: str) -> bool:
        return any(layer.has(name) for layer in self.layers) and self.expects(name)

    def expects(self, name: str) -> bool:
        return self._holder(name).expects(name)

    def fetch(self, name: str) -> Path:
        return self._holder(name).fetch(name)

    def open(self, name: str) -> InputFile:
        return self._holder(name).open(name)

    def _list(self) -> Listing:
        files = {name for layer in self.layers for name in layer.listing.files}
        folders = {name for layer in self.layers for name in layer.listing.folders}
        return Listing(list(filter(self.expects, files)), list(folders))

    @cached_property
    def adapter(self) -> Source:
        return open_model(Location(self.own, ADAPTER, self.own.place()), Format.SAFETENSORS)

    @cached_property
    def _with_bases_size(self) -> Description:
        return read_description(self, self.own.place())

    @cached_property
    def changes(self) -> Changes:
        model = self._with_bases_size
        return read_changes(self.adapter, self.settings, model.family, model.config)

    @cached_property
    def described(self) -> Description:
        """The base's settings, with the vocabulary that the adapter was trained with."""
        model = self._with_bases_size
        size = vocabulary_size(self.changes, model.family, model.config.count("vocab_size"))
        return replace(model, config=model.config.changed({"vocab_size": size}))


def description_of(folder: Folder, place: str) -> Description:
    """Of a model, or of the one that merging an adapter gives."""
    return (
        folder.described if isinstance(folder, AdaptedFolder) else read_description(folder, place)
    )


def stated_base(folder: Folder, settings: Settings) -> str:
    """As transformers reads the name, except that a download has no say over local folders."""
    key = "base_model_name_or_path"
    name = settings.get(key)
    if not (name and isinstance(name, str)):
        settings.refuse(key, "an adapter needs a base")
    if folder.is_local and os.path.isdir(name):
        return name
    owner = next((owner for old, owner in _OWNERS.items() if name.startswith(old)), None)
    repository = f"{owner}/{name}" if owner and "/" not in name else name
    if not _REPOSITORY.fullmatch(repository):
        raise FileError(f"{shown(name)} is neither a folder here nor a name on Hugging Face")
    revision = settings.get("revision")
    return f"hf://{repository}" + (f"@{quote(str(revision), safe='')}" if revision else "")


def _locate_base(folder: Folder, address: PathLike) -> Location:
    base = locate(address, folder.inputs)
    if not base.folder.expects(CONFIG):
        what = "is another adapter" if has_adapter(base.folder) else f"has no {CONFIG}"
        raise FileError(f"{base.place} {what}, so it is not a model as transformers saves one")
    # On disk the tensors can be asked, and they are sometimes floats after all.
    refuse_quantized_config(base.folder, base.place, trust_bitsandbytes=not base.folder.is_local)
    return base


def unusable_base(error: Q8Error, adapter: Folder, settings: Settings) -> Q8Error:
    advice = f"Name the unquantized model that it was trained on {GIVE_BASE}"
    if unsloths := _UNSLOTHS_4_BIT.fullmatch(str(settings.get("base_model_name_or_path"))):
        advice += f"; that is probably hf://{unsloths[1]}"
    elif adapter.expects(CONFIG) and any(map(is_usual_name, adapter.listing.files)):
        advice += "; that can be the adapter's own folder, unless its weights are merged already"
    return type(error)(f"the base of {adapter.place()}: {str(error).rstrip('.')}. {advice}")


def no_adapter(option: str, location: Location) -> DataError:
    return DataError(
        f"{option} is for an adapter, and {location.place} is not a folder with {ADAPTER_CONFIG}"
        f" and {ADAPTER}"
    )


def with_base(location: Location, base: PathLike | None = None) -> Location:
    """An adapter's location gets an `AdaptedFolder`, and any other stays as it is."""
    folder = location.folder
    with closing_on_error(location):
        if not location.is_adapter:
            if base is not None:
                raise no_adapter("--base (in Python, base=)", location)
            return location
        if not folder.expects(ADAPTER):
            raise FileError(
                f"{folder.place()} has no {ADAPTER}, and pickles are never loaded; load the adapter"
                " with PEFT and call save_pretrained(), which writes that file"
            )
        settings = Settings(read_json(folder.open(ADAPTER_CONFIG)), folder.place(ADAPTER_CONFIG))
        try:
            found = _locate_base(folder, stated_base(folder, settings) if base is None else base)
        except Q8Error as error:
            raise unusable_base(error, folder, settings) from None
        return Location(AdaptedFolder(folder, settings, found), None, location.place)
