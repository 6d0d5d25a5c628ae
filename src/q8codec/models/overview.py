"""What a GGUF model is, from its keys: the first lines of `q8 inspect`."""

from typing import Any, NamedTuple, TypeVar

from q8codec.files.gguf.metadata import Stored, entries_of
from q8codec.files.gguf.schema import ARCHITECTURE_KEY, BALANCE_KEY, FILE_TYPE_KEY, IMATRIX_PREFIX
from q8codec.files.source import Source
from q8codec.llama_cpp.mixes import MIXES

_TEMPLATE_KEY = "tokenizer.chat_template"
_Value = TypeVar("_Value")


class Overview(NamedTuple):
    """A fact is None if its key is missing, or is not of the usual type."""

    name: str | None
    kind: str | None  # such as "model" or "adapter"
    architecture: str | None
    layers: int | None
    experts: int | None
    file_type: str | None  # the mix that the file claims to be
    context_length: int | None
    tokenizer: str | None
    pre_tokenizer: str | None
    tokens: int | None
    chat_templates: list[str]  # their names
    has_importances: bool
    imatrix_file: str | None
    imatrix_dataset: str | None
    is_balanced: bool


def overview_of(model: Source) -> Overview:
    entries: dict[str, Stored] = entries_of(model.metadata)

    def value(key: str, kind: type[_Value]) -> _Value | None:
        found = entries[key].decode(most_items=0) if key in entries else None
        return found if isinstance(found, kind) else None

    architecture, number = value(ARCHITECTURE_KEY, str), value(FILE_TYPE_KEY, int)
    mixes = {mix.file_type: name for name, mix in MIXES.items()}
    tokens: Any = value("tokenizer.ggml.tokens", list)
    templates = [key for key in entries if f"{key}.".startswith(f"{_TEMPLATE_KEY}.")]
    return Overview(
        name=value("general.name", str),
        kind=value("general.type", str),
        architecture=architecture,
        layers=value(f"{architecture}.block_count", int),
        experts=value(f"{architecture}.expert_count", int),
        file_type=None if number is None else mixes.get(number, f"number {number}"),
        context_length=value(f"{architecture}.context_length", int),
        tokenizer=value("tokenizer.ggml.model", str),
        pre_tokenizer=value("tokenizer.ggml.pre", str),
        tokens=None if tokens is None else tokens.stored_length,
        chat_templates=[key[len(_TEMPLATE_KEY) + 1 :] or "default" for key in templates],
        has_importances=any(key.startswith(IMATRIX_PREFIX) for key in entries),
        imatrix_file=value(f"{IMATRIX_PREFIX}file", str),
        imatrix_dataset=value(f"{IMATRIX_PREFIX}dataset", str),
        is_balanced=bool(value(BALANCE_KEY, float)),
    )
