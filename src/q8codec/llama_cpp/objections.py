"""What llama.cpp b9222 refuses, though GGUF allows it or we read it.

It reads a container with ggml's gguf.cpp and its own llama-model-loader.cpp. Running the model
takes much more, of which only what every model needs is known here.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from q8codec.files.gguf.header import Header
from q8codec.files.gguf.metadata import Stored, stored
from q8codec.files.gguf.schema import (
    ALIGNMENT_KEY,
    ARCHITECTURE_KEY,
    LITTLE,
    SPLIT_COUNT,
    SPLIT_NUMBER,
    SPLIT_TENSORS,
    ValueType,
    aligned,
    bytes_of,
)
from q8codec.files.layout import Listed
from q8codec.files.source import Source
from q8codec.files.types import F32, F64
from q8codec.llama_cpp.vocabulary import (
    KIND,
    KINDS,
    MERGES,
    NO_TOKENIZER,
    PHI3_NAME,
    PHI3_TOKENS,
    SPLITTER,
    SPLITTERS,
    TOKEN_ID_KEY,
    TOKENS,
)
from q8codec.phrases import some_of

_NAME_BYTES, _RANK, _LAST_TYPE = 63, 4, 41
_NEEDED_SIZES = ("context_length", "embedding_length", "block_count")
# On a CPU, ggml adds, scales, rotates and convolves with F32 alone. Vectors are named too, since
# one that serves as a matrix of one row, such as a reranker's last layer, may have any type.
_ONLY_F32 = re.compile(
    r"(.+_norm(_\d)?|rope_\w+|blk\.\d+\.(ssm_conv1d|layer_output_scale)|token_types)\.weight"
    r"|.+\.(bias|scale|ssm_a)"
)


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


def is_companion(model: Source) -> bool:
    """A projector or an adapter is loaded beside a model, and uses that model's tokenizer."""
    keys = model.metadata
    return bool(keys.get(ARCHITECTURE_KEY) == "clip" or keys.get("general.type") == "adapter")


def _tokenizer_objections(keys: Mapping[str, Any]) -> Iterator[str]:
    kind, splitter = keys.get(KIND), keys.get(SPLITTER) or "default"
    if kind is None:
        yield f"it has no tokenizer ({KIND})"
    elif kind not in KINDS:
        yield f"llama.cpp knows no kind of tokenizer named {kind!r:.40} ({KIND})"
    elif kind not in NO_TOKENIZER and TOKENS not in keys:
        yield f"its tokenizer has no tokens ({TOKENS})"
    elif kind == "gpt2" and str(splitter) not in SPLITTERS:
        yield f"llama.cpp knows no rule for splitting text named {splitter!r:.40} ({SPLITTER})"
    elif kind in ("gpt2", "gemma4") and MERGES not in keys and splitter != "kimi-k2":
        yield f"its tokenizer has no merges ({MERGES})"
    elif PHI3_NAME.search(str(keys.get("general.name"))) and isinstance(keys.get(TOKENS), list):
        lacking = [token for token in PHI3_TOKENS if token not in keys[TOKENS]]
        yield from _objection("general.name makes it a Phi-3, whose tokens it lacks", lacking)


def runs_only_as_f32(name: str) -> bool:
    return bool(_ONLY_F32.fullmatch(name))


def runs_as(name: str, kind: str) -> bool:
    """False if llama.cpp is known to crash on a language model's tensor of this type."""
    return kind == F32 if runs_only_as_f32(name) else kind != F64


def mistyped_tensors(model: Source) -> list[str]:
    """Those that crash llama.cpp. Projectors, adapters and other programs' files are not judged."""
    if is_companion(model) or KIND not in model.metadata:
        return []
    return [name for name, tensor in model.tensors.items() if not runs_as(name, tensor.type)]


def type_objections(model: Source, mistyped: list[str]) -> Iterator[str]:
    for kind in dict.fromkeys(model.tensors[name].type for name in mistyped):
        names = [name for name in mistyped if model.tensors[name].type == kind]
        what = "it cannot compute with F64" if kind == F64 else f"it needs F32 in place of {kind}"
        yield from _objection(what, names)


def running_objections(model: Source) -> list[str]:
    """What shows that llama.cpp will not run a GGUF model. Finding nothing proves nothing."""
    keys = model.metadata
    architecture = keys.get(ARCHITECTURE_KEY)
    if not (architecture and isinstance(architecture, str)):
        return ["it names no architecture (general.architecture)"]
    objections: list[str] = []
    if not is_companion(model):
        objections += _tokenizer_objections(keys)
        sizes = [f"{architecture}.{name}" for name in _NEEDED_SIZES]
        objections += _objection("it lacks a size", [key for key in sizes if key not in keys])
        numbers = [key for key in keys if key in sizes or TOKEN_ID_KEY.fullmatch(key)]
        retyped = [key for key in numbers if stored(keys[key], LITTLE).type != ValueType.U32]
        objections += _objection("it has a size or a token id that is not a U32", retyped)
    objections += type_objections(model, mistyped_tensors(model))
    return objections + ([] if model.tensors else ["it has no tensors"])
