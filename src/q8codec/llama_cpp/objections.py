"""What llama.cpp b9222 refuses, though GGUF allows it or we read it.

It reads a container with ggml's gguf.cpp and its own llama-model-loader.cpp. Running the model
takes much more, of which only what every model needs is known here.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from q8codec.files.gguf.header import Header
from q8codec.files.gguf.metadata import Stored
from q8codec.files.gguf.schema import (
    ALIGNMENT_KEY,
    ARCHITECTURE_KEY,
    SPLIT_COUNT,
    SPLIT_NUMBER,
    SPLIT_TENSORS,
    ValueType,
    aligned,
    bytes_of,
)
from q8codec.files.layout import Listed
from q8codec.files.source import Source
from q8codec.files.types import F64
from q8codec.llama_cpp.key_types import KeyType
from q8codec.llama_cpp.keys import U32
from q8codec.llama_cpp.loaded import Loaded
from q8codec.llama_cpp.tensors import runs_as
from q8codec.llama_cpp.vocabulary import (
    KIND,
    MERGES,
    NO_TOKENIZER,
    PHI3_NAME,
    PHI3_TOKENS,
    SPLITTER,
    SPLITTERS,
    TEMPLATE_KEY,
    TOKENS,
)
from q8codec.phrases import some_of

_NAME_BYTES, _RANK, _LAST_TYPE = 63, 4, 41
_NEEDED_SIZES = (".context_length", ".embedding_length", ".block_count")  # in any architecture


def _objection(what: str, names: list[str]) -> Iterator[str]:
    if names:
        yield f"{what} ({some_of(names)})"


def content_objections(tensors: Iterable[Listed], entries: Mapping[str, object]) -> Iterator[str]:
    long, alike, deep, hollow, unknown = [], [], [], [], []
    as_c_strings = set()
    for tensor in tensors:
        if len(bytes_of(tensor.name)) > _NAME_BYTES:
            long.append(tensor.name)
        if (as_c_string := tensor.name.partition("\0")[0]) in as_c_strings:
            alike.append(tensor.name)
        as_c_strings.add(as_c_string)
        if len(tensor.shape) > _RANK:
            deep.append(tensor.name)
        if 0 in tensor.shape[:-1]:
            hollow.append(tensor.name)
        if tensor.type.id is not None and (
            tensor.type.id > _LAST_TYPE or not tensor.type.block_bytes
        ):
            unknown.append(tensor.name)
    yield from _objection(f"a name over {_NAME_BYTES} bytes", long)
    yield from _objection("a name that is the same as another up to a NUL", alike)
    yield from _objection(f"a rank over {_RANK}", deep)
    yield from _objection("a tensor with no rows", hollow)
    yield from _objection("a type that it does not know", unknown)
    values = {key: entry for key, entry in entries.items() if isinstance(entry, Stored)}
    yield from _objection(
        "a nested array", [k for k, entry in values.items() if entry.item_type == ValueType.ARRAY]
    )
    if "" in values:
        yield "an empty key"
    if ALIGNMENT_KEY in values and values[ALIGNMENT_KEY].type != ValueType.U32:
        yield f"{ALIGNMENT_KEY} is not a U32"


def _placement_objections(header: Header) -> Iterator[str]:
    """The padding after the last tensor may be missing: llama.cpp reads the data itself."""
    expected = header.data_start
    for tensor in header.tensors:
        if tensor.offset != expected:
            yield f"data that is not back to back in the order listed ({tensor.name!r})"
            return
        if tensor.offset > header.file.size:
            yield f"an empty tensor beyond the end of the file ({tensor.name!r})"
            return
        expected += aligned(tensor.nbytes, header.alignment)


def _split_objections(headers: list[Header]) -> Iterator[str]:
    first = headers[0]
    wanted = [(first, SPLIT_COUNT, ValueType.U16)] if SPLIT_COUNT in first.entries else []
    if len(headers) > 1:
        wanted += [(first, SPLIT_TENSORS, ValueType.I32)]
        wanted += [(header, SPLIT_NUMBER, ValueType.U16) for header in headers]
    for header, key, kind in wanted:
        if key not in header.entries or header.entries[key].type != kind:
            yield f"{key} must be stored as {kind.name}"


def loading_objections(model: Source) -> list[str]:
    """Why llama.cpp would not read a GGUF model's files."""
    objections = [*content_objections(model.tensors.values(), {})]
    for header in model.headers:
        if header.schema.big_endian:
            objections.append("big-endian data, on a little-endian machine")
        objections += [*content_objections([], header.entries), *_placement_objections(header)]
    return list(dict.fromkeys([*objections, *_split_objections(model.headers)]))


def is_companion(keys: Mapping[str, Any]) -> bool:
    """A projector or an adapter is loaded beside a model, and uses that model's tokenizer."""
    return bool(keys.get(ARCHITECTURE_KEY) == "clip" or keys.get("general.type") == "adapter")


def _tokenizer_objections(model: Loaded) -> Iterator[str]:
    keys, kind, splitter = model.keys, model.kind, model.text(SPLITTER) or "default"
    if KIND not in keys:
        yield f"it has no tokenizer ({KIND})"
    elif kind not in NO_TOKENIZER and TOKENS not in keys:
        yield f"its tokenizer has no tokens ({TOKENS})"
    elif kind == "gpt2" and splitter not in SPLITTERS:
        yield f"llama.cpp knows no rule for splitting text named {splitter!r:.40} ({SPLITTER})"
    elif kind in ("gpt2", "gemma4") and MERGES not in keys and splitter != "kimi-k2":
        yield f"its tokenizer has no merges ({MERGES})"
    elif PHI3_NAME.search(model.text("general.name")):
        lacking = [token for token in PHI3_TOKENS if token not in model.items(TOKENS)]
        yield from _objection("general.name makes it a Phi-3, whose tokens it lacks", lacking)


def broken_template(model: Loaded, key: str) -> str | None:
    """What is wrong with a key, if it holds a chat template that cannot run."""
    if not TEMPLATE_KEY.fullmatch(key) or key.endswith(".rerank"):  # that one is not Jinja
        return None
    from q8codec.llama_cpp.templates import template_fault  # Jinja is slow to import

    return template_fault(model.text(key))


def key_objections(model: Loaded) -> Iterator[str]:
    """Of a language model's keys."""
    yield from _tokenizer_objections(model)
    sizes = [model.key(name) for name in _NEEDED_SIZES]
    yield from _objection("it lacks a size", [key for key in sizes if key not in model.keys])
    for key, entry in model.keys.stored.items():
        if refusal := model.refusal(key):
            yield refusal
        elif key in sizes and KeyType.of(entry) != U32:
            yield f"key {key!r} is {KeyType.of(entry)} in place of {U32}"
        if fault := broken_template(model, key):
            yield f"its chat template is broken ({key}, {fault})"


def mistyped_tensors(model: Source) -> list[str]:
    """Those that crash llama.cpp. Projectors, adapters and other programs' files are not judged."""
    if is_companion(model.metadata) or KIND not in model.metadata:
        return []
    return [name for name, tensor in model.tensors.items() if not runs_as(name, tensor.type)]


def type_objections(model: Source, mistyped: list[str]) -> Iterator[str]:
    for kind in dict.fromkeys(model.tensors[name].type for name in mistyped):
        names = [name for name in mistyped if model.tensors[name].type == kind]
        what = "it cannot compute with F64" if kind == F64 else f"it needs F32 in place of {kind}"
        yield from _objection(what, names)


def running_objections(model: Source) -> list[str]:
    """What shows that llama.cpp will not run a GGUF model. Finding nothing proves nothing."""
    loaded = Loaded.of(model)
    if not loaded.architecture:
        return ["it names no architecture (general.architecture)"]
    objections = [] if is_companion(loaded.keys) else list(key_objections(loaded))
    objections += type_objections(model, mistyped_tensors(model))
    return objections + ([] if model.tensors else ["it has no tensors"])
