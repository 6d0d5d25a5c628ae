"""The metadata of a model whose tensors have changed type."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from q8codec.files.gguf.metadata import Stored, entries_of
from q8codec.files.gguf.schema import SPLIT_KEYS, ValueType
from q8codec.files.model import StoredModel
from q8codec.files.types import Q8_0
from q8codec.models.plan import PlannedTensor
from q8codec.models.selection import NAME_LEFT_ALONE
from q8codec.storage.identify import Format

SAFETENSORS_PREFIX = "safetensors.metadata."
# ComfyUI's converter reshapes a tensor so that its rows are whole blocks, and leaves this key.
ORIGINAL_SHAPE_PREFIX = "comfy.gguf.orig_shape."
_VERSION_KEY, _FILE_TYPE_KEY = "general.quantization_version", "general.file_type"
_QUANTIZATION_VERSION = 2
_FILE_TYPES = {"F32": 0, "F16": 1, "Q8_0": 7, "BF16": 32}  # llama.cpp's llama_ftype


def _with_plain_bools(entry: Stored) -> Any:
    """llama-quantize writes any true byte as 1, and so does decoding and building again."""
    return entry.decode() if ValueType.BOOL in (entry.type, entry.item_type) else entry


def _main_type(tensors: Sequence[PlannedTensor]) -> str | None:
    """The type of most of the values, among those that llama.cpp's file types speak of."""
    values = Counter[str]()
    for tensor in tensors:
        is_side_tensor = math.prod(tensor.shape[:-1]) == 1 or tensor.kept == NAME_LEFT_ALONE
        values[tensor.type] += 0 if is_side_tensor else tensor.source.size
    return max(values, key=lambda kind: (values[kind], kind == Q8_0), default=None)


def _file_type(model: StoredModel, tensors: Sequence[PlannedTensor]) -> int | None:
    """None if no number is known to be true. llama.cpp then judges by the tensors."""
    main_type = _main_type(tensors)
    if main_type in _FILE_TYPES:
        return _FILE_TYPES[main_type]
    # Most values were copied, in a mix such as Q4_K_M that only the source can name.
    claimed = model.metadata.get(_FILE_TYPE_KEY)
    is_u32 = isinstance(claimed, int) and 0 <= claimed < 1 << 32
    return claimed if is_u32 and claimed not in _FILE_TYPES.values() else None


def stamped_metadata(model: StoredModel, tensors: Sequence[PlannedTensor]) -> dict[str, Any]:
    """As llama-quantize leaves it: the split keys gone, and its two keys moved to the end."""
    if model.format == Format.GGUF:
        dropped = {_VERSION_KEY, _FILE_TYPE_KEY, *SPLIT_KEYS}
        entries = {
            key: _with_plain_bools(value)
            for key, value in entries_of(model.metadata).items()
            if key not in dropped
        }
    else:
        entries = {SAFETENSORS_PREFIX + key: value for key, value in model.metadata.items()}
    entries[_VERSION_KEY] = np.uint32(_QUANTIZATION_VERSION)
    if (file_type := _file_type(model, tensors)) is not None:
        entries[_FILE_TYPE_KEY] = np.uint32(file_type)
    return entries
