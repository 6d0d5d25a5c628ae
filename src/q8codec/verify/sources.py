"""Opens the models that are compared. An adapter takes the form of the model beside it."""

import re
from contextlib import ExitStack
from typing import Literal, TypeAlias

from q8codec.files.source import Source
from q8codec.storage.identify import Format
from q8codec.storage.locating import Location, locate
from q8codec.storage.stores import PathLike
from q8codec.transforms.weights import open_weights

_PEFTS_FACTOR = re.compile(r"\.lora_(embedding_)?A\b")
Form: TypeAlias = Literal["merged", "llama.cpp's adapter", "PEFT's tensors"]


def form_of(model: Source) -> Form:
    """The form in which a model would hold an adapter."""
    if any(map(_PEFTS_FACTOR.search, model.tensors)):
        return "PEFT's tensors"
    return "llama.cpp's adapter" if model.metadata.get("general.type") == "adapter" else "merged"


def open_source(
    address: PathLike | Location, base: PathLike | None, form: Form = "merged"
) -> Source:
    location = locate(address)
    if base is None and (form == "PEFT's tensors" or not location.is_adapter):
        return open_weights(location)
    from q8codec.convert.adapters.folder import with_base  # only this case needs them
    from q8codec.convert.adapters.merging import open_merged
    from q8codec.convert.adapters.separate import open_separate

    location = with_base(location, base)
    if form == "llama.cpp's adapter":
        return open_separate(location).changed(format=Format.GGUF)
    return open_merged(location)


def open_both(
    first: Location, second: Location, base: PathLike | None, stack: ExitStack
) -> tuple[Source, Source]:
    """Either may be an adapter. Two adapters' files, named as such, are compared as they are."""
    if base is None and all(each.is_adapter and each.name for each in (first, second)):
        return stack.enter_context(open_weights(first)), stack.enter_context(open_weights(second))
    if first.is_adapter and not second.is_adapter:
        new = stack.enter_context(open_weights(second))
        return stack.enter_context(open_source(first, base, form_of(new))), new
    old = stack.enter_context(open_source(first, base if first.is_adapter else None))
    return old, stack.enter_context(open_source(second, base, form_of(old)))
