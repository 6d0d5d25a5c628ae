"""An adapter's tensors under PEFT's plain names, whichever trainer saved them."""

import re

from q8codec.convert.tensors import TORCH_WRAPPERS
from q8codec.errors import DataError
from q8codec.files.source import Source
from q8codec.files.tensor import StoredTensor

_RENAMES = {
    TORCH_WRAPPERS: "",
    r"^base_model\.model\.": "",
    # A model's own state holds the adapter's name, which save_pretrained() takes out.
    r"\.default(?=\.|$)": "",
    r"(?<=\.lora_magnitude_vector)\.weight$": "",
    r"(.*\.)?unembed_tokens\.": "lm_head.",  # Tinker's
}
# Tinker cuts one of Qwen3.5's matrices in three, and lets experts share a factor.
_TINKERS_OWN = re.compile(r"\.(in_proj_[qkv]|experts\.w[123])\.lora_")


def by_plain_name(adapter: Source) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in adapter.tensors.items():
        if _TINKERS_OWN.search(name):
            raise DataError(
                f"the adapter's {tensor.place} is in Tinker's own layout, which PEFT does not load"
                " either; merge it with tinker_cookbook's build_hf_model(), and convert the result"
            )
        for old, new in _RENAMES.items():
            name = re.sub(old, new, name)
        if (other := tensors.setdefault(name, tensor)) is not tensor:
            raise DataError(f"the adapter's {other.place} and {tensor.place} are the same weight")
    return tensors
