"""The metadata of a model whose tensors have changed type."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from q8codec.codec.arrays import Shape
from q8codec.files.gguf.metadata import Metadata, Stored, entries_of
from q8codec.files.gguf.schema import FILE_TYPE_KEY, IMATRIX_PREFIX, SPLIT_KEYS, ValueType
from q8codec.files.gguf.writer import stored_entries
from q8codec.files.source import Source
from q8codec.files.types import Q8_0, TensorType, type_named
from q8codec.formats.registry import takes_importances
from q8codec.llama_cpp.exemptions import NAME_LEFT_ALONE, NEEDS_F32, SINGLE_ROW
from q8codec.llama_cpp.mixes import MIXES
from q8codec.recipes.choice import TypeChoice
from q8codec.storage.identify import Format

SAFETENSORS_PREFIX = "safetensors.metadata."
# ComfyUI's converter reshapes a tensor so that its rows are whole blocks, and leaves this key.
ORIGINAL_SHAPE_PREFIX = "comfy.gguf.orig_shape."
_VERSION_KEY = "general.quantization_version"
_QUANTIZATION_VERSION = 2
_WHOLE_FILES = {name: MIXES[name].file_type for name in ("F32", "F16", "BF16", "Q8_0")}
_OF_SIDE_TENSORS = (SINGLE_ROW, NAME_LEFT_ALONE, NEEDS_F32)  # no file type speaks of these


def _with_plain_bools(entry: object) -> Any:
    """llama-quantize writes any true byte as 1, and so does decoding and building again."""
    if isinstance(entry, Stored) and ValueType.BOOL in (entry.type, entry.item_type):
        return entry.decode()
    return entry


def _bytes_per_value(kind: TensorType) -> float:
    return kind.block_bytes / kind.block_values


def claimed_file_type(source: Source) -> int | None:
    claimed = source.metadata.get(FILE_TYPE_KEY)
    return claimed if isinstance(claimed, int) and 0 <= claimed < 1 << 32 else None


def claims_imatrix(source: Source) -> bool:
    return any(key.startswith(IMATRIX_PREFIX) for key in source.metadata)


def falsely_claimed(number: int | None, tensors: Iterable[tuple[TensorType, Shape]]) -> str | None:
    """The type that a file type names, if no matrix has it and most values have fewer bits.

    A mix is never judged, since fallbacks and dynamic mixes need not hold its main type.
    """
    name = next((name for name in _WHOLE_FILES if _WHOLE_FILES[name] == number), None)
    matrices = [(kind, math.prod(shape)) for kind, shape in tensors if len(shape) > 1]
    if name is None or any(kind == name for kind, _ in matrices):
        return None
    finest = _bytes_per_value(type_named(name))
    coarser = sum(size for kind, size in matrices if 0 < _bytes_per_value(kind) < finest)
    return name if 2 * coarser > sum(size for _, size in matrices) else None


def true_file_type(
    source: Source, choices: Mapping[str, TypeChoice], asked: int | None
) -> int | None:
    """The recipe's own number, unless it left most of the matrices' values in one other type.

    None if no number is known to be true. llama.cpp then judges by the tensors.
    """
    kept = Counter[str]()
    for name, choice in choices.items():
        if not choice.is_followed and choice.kept not in _OF_SIDE_TENSORS:
            tensor = source.tensors[name]
            kept[choice.type] += tensor.size if len(tensor.shape) > 1 else 0
    main_type, values = max(kept.items(), key=lambda item: item[1], default=("", 0))
    followed = (source.tensors[name].size for name in choices if choices[name].is_followed)
    if not values or sum(followed) >= values:
        written = [(choices[name].type, source.tensors[name].shape) for name in choices]
        return None if falsely_claimed(asked, written) else asked
    if main_type in _WHOLE_FILES:
        return _WHOLE_FILES[main_type]
    # They were copied from a mix such as Q4_K_M, which only the source can name.
    claimed = claimed_file_type(source)
    return None if claimed in _WHOLE_FILES.values() else claimed


def copies_weighted_tensors(source: Source, choices: Mapping[str, TypeChoice]) -> bool:
    """Whether any tensor stays that the source's importance matrix may have made."""
    if not claims_imatrix(source):
        return False
    copied = {kind for name, (kind, *_) in choices.items() if kind == source.tensors[name].type}
    if claimed_file_type(source) != _WHOLE_FILES["Q8_0"]:
        copied.discard(Q8_0)  # in a mix it is the reference's
    return any(map(takes_importances, copied))


def stamped(source: Source, file_type: int | None, *, keep_imatrix: bool = False) -> Source:
    """As llama-quantize leaves the keys: those of a split gone, and its own two at the end.

    It would also keep those that name an importance matrix, whether or not they are still true.
    """
    if source.format == Format.GGUF or source.is_converted:
        dropped = {_VERSION_KEY, FILE_TYPE_KEY, *SPLIT_KEYS}
        entries = {
            key: _with_plain_bools(value)
            for key, value in entries_of(source.metadata).items()
            if key not in dropped and (keep_imatrix or not key.startswith(IMATRIX_PREFIX))
        }
    else:
        entries = {SAFETENSORS_PREFIX + key: value for key, value in source.metadata.items()}
    entries[_VERSION_KEY] = np.uint32(_QUANTIZATION_VERSION)
    if file_type is not None:
        entries[FILE_TYPE_KEY] = np.uint32(file_type)
    return source.changed(metadata=Metadata(stored_entries(entries, source.big_endian)))
