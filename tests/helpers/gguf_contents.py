"""What llama.cpp makes of a converted file, read with gguf-py and so with none of our code."""

import gguf
import numpy as np

# llama.cpp's newer converter joins these, and b9222 reads them only apart.
JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def _reader(file):
    """A path, or a reader already made: gguf-py takes seconds over a long array."""
    return file if isinstance(file, gguf.GGUFReader) else gguf.GGUFReader(file)


def tensors_of(file):
    """Each tensor's type and stored data."""
    tensors = {t.name: (t.tensor_type.name, t.data) for t in _reader(file).tensors}
    for whole, (first, second) in JOINED.items():
        for name in [name for name in tensors if name.endswith(f".{second}.weight")]:
            (kind, top), (_, bottom) = tensors.pop(name.replace(second, first)), tensors.pop(name)
            tensors[name.replace(second, whole)] = kind, np.concatenate([top, bottom])
    return tensors


def model_keys(file):
    """The keys that llama.cpp reads, other than the tokenizer's, over its defaults for them."""
    fields = _reader(file).fields
    prefix = fields["general.architecture"].contents() + "."
    general = ("general.architecture", "general.file_type", "general.quantization", "general.sampl")
    read = {key: field for key, field in fields.items() if key.startswith((prefix, *general))}
    keys = {key.removeprefix(prefix): field.contents() for key, field in read.items()}
    heads = keys["attention.head_count"]
    keys.setdefault("attention.head_count_kv", heads)
    keys.setdefault("attention.key_length", keys["embedding_length"] // heads)
    keys.setdefault("attention.value_length", keys["embedding_length"] // heads)
    return keys
