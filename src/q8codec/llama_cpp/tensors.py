"""What llama.cpp asks of a model's tensors, by their names."""

import re

from q8codec.files.gguf.schema import JOINED_EXPERTS
from q8codec.files.types import F32, F64

# It uses these if they are there, and no key says whether they are.
OPTIONAL = re.compile(
    r"(rope_\w+|cls(\.\w+)?|dense_\d|blk\.\d+\.nextn\.(embed_tokens|shared_head_head))\.\w+"
)
SEGMENTS = "token_types.weight"  # DistilBERT has none
BESIDE_A_WEIGHT = ("bias", "scale", "input_scale")  # any matrix may have these
# It takes these in one tensor or in several.
JOINED = {
    **{f"attn_qkv.{end}": tuple(f"attn_{x}.{end}" for x in "qkv") for end in ("weight", "bias")},
    **JOINED_EXPERTS,
}
# It multiplies by these as they are, even in families whose checkpoints store them less 1.
NORM = re.compile(r"(blk\.\d+\.)?\w*norm\w*\.weight")
# On a CPU, ggml adds, scales, rotates and convolves with F32 alone. Vectors are named too, since
# one that serves as a matrix of one row, such as a reranker's last layer, may have any type.
_ONLY_F32 = re.compile(
    r"(.+_norm(_\d)?|rope_\w+|blk\.\d+\.(ssm_conv1d|layer_output_scale)|token_types)\.weight"
    r"|.+\.(bias|scale|ssm_a)"
)


def runs_only_as_f32(name: str) -> bool:
    return bool(_ONLY_F32.fullmatch(name))


def runs_as(name: str, kind: str) -> bool:
    """False if llama.cpp is known to crash on a language model's tensor of this type."""
    return kind == F32 if runs_only_as_f32(name) else kind != F64
