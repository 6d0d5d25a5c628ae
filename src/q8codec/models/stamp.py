"""The metadata of a converted model."""

from typing import Any

import numpy as np

from q8codec.files.gguf.metadata import Stored, entries_of
from q8codec.files.gguf.schema import SPLIT_KEYS, ValueType
from q8codec.files.model import StoredModel
from q8codec.files.types import BF16, F16, F32, Q8_0, TensorType
from q8codec.storage.identify import Format

SAFETENSORS_PREFIX = "safetensors.metadata."
_QUANTIZATION_VERSION = 2
_FILE_TYPES = {F32: 0, F16: 1, Q8_0: 7, BF16: 32}  # llama.cpp's llama_ftype


def _with_plain_bools(entry: Stored) -> Any:
    """llama-quantize writes any true byte as 1, and so does decoding and building again."""
    return entry.decode() if ValueType.BOOL in (entry.type, entry.item_type) else entry


def stamped_metadata(model: StoredModel, kind: TensorType) -> dict[str, Any]:
    """As llama-quantize leaves it: the split keys gone, and its two keys moved to the end."""
    if model.format == Format.GGUF:
        entries = {
            key: _with_plain_bools(value) for key, value in entries_of(model.metadata).items()
        }
    else:
        entries = {SAFETENSORS_PREFIX + key: value for key, value in model.metadata.items()}
    stamp = {
        "general.quantization_version": np.uint32(_QUANTIZATION_VERSION),
        "general.file_type": np.uint32(_FILE_TYPES[kind]),
    }
    return {k: v for k, v in entries.items() if k not in stamp and k not in SPLIT_KEYS} | stamp
