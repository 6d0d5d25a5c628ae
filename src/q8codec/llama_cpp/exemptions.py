"""Which tensors llama.cpp's tools leave unquantized, and the order in which they are written."""

import math
import re
from collections.abc import Container, Set

from q8codec.files.gguf.schema import EMBEDDING, OUTPUT, bytes_of
from q8codec.files.tensor import StoredTensor
from q8codec.llama_cpp.tensors import runs_only_as_f32

_TIME_MIXES = "first w0 w1 w2 v0 v1 v2 a0 a1 a2 g1 g2 decay_w1 decay_w2 lerp_fused"
_KIMI_INDEXER = "indexer.attn_q_b indexer.attn_k indexer.proj"
_GLM5_WEIGHTS = "ssm_f_a ssm_f_b ssm_g_a ssm_g_b ssm_beta attn_kv_a_mqa attn_k_b attn_v_b"
_INKLING = "_conv.weight _clip.weight _res_query.weight attn_rel_bias.weight .loop_"

# Names that llama.cpp leaves alone, by architecture; None stands for all of them.
# A word matches anywhere in a name, unless ^ ties it to the start or $ to the end.
LEFT_ALONE: list[tuple[str | None, str]] = [
    (None, "^position_embd.weight$ ^token_types.weight$ _norm.weight ffn_gate_inp.weight"),
    (None, "altup laurel per_layer_model_proj ssm_conv1d shortconv.conv.weight attn_rel_b.weight"),
    (None, " ".join(f"time_mix_{mix}.weight" for mix in _TIME_MIXES.split())),
    (None, ".position_embd sam.pos_embd sam.neck. sam.net_ .rel_pos .patch_embd .patch_merger"),
    # The rest came after b9222.
    (None, "ffn_gate_tid2eid.weight engram_gate.weight conv2d_spatial.weight conv_dw"),
    (None, "indexer.k_proj.weight indexer.q_proj.weight a.rvq.codebook mm.a.code_embd"),
    (None, "^a.conv1d. ^a.gen.wav.quant."),
    ("limite", "attn_gate.weight attn_ve_gate.weight mudd_"),
    ("inkling2", _INKLING),
    ("inkling2_loop", _INKLING),
    ("zaya1", "ffn_router_ cca_conv_grp"),
    ("metis16", "^depth_mem_ ^cont_ stream_embd attn_pass_lora ffn_exp_embd hc_"),
    ("kimi-k31", _KIMI_INDEXER),
    ("glm5-next", f"{_KIMI_INDEXER} hc_ indexer_compressor_gate indexer_compressor_ape"),
    ("glm5-next", " ".join(f"{stem}.weight" for stem in _GLM5_WEIGHTS.split())),
    ("xing4_0", "hc_"),
    ("vllm-decision2", "^decision."),
]
# Matrices that llama.cpp's converter stores as F32, though they would run in other types.
_ALSO_F32 = re.compile(r"(ffn_gate_inp(_shexp)?|position_embd)\.weight$")
_LAYER = re.compile(r"blk\.\s*([+-]?\d{1,18})", re.ASCII)  # as C's sscanf reads "blk.%d"

NEEDS_F32 = "llama.cpp needs F32"
SINGLE_ROW = "a single row"
NAME_NOT_WEIGHT = "name does not end in 'weight'"
NAME_LEFT_ALONE = "llama.cpp leaves this name alone"


def needs_f32(name: str, tensor: StoredTensor) -> bool:
    """The converter's rule."""
    return len(tensor.shape) < 2 or runs_only_as_f32(name) or bool(_ALSO_F32.search(name))


class Exemptions:
    """llama-quantize's rules. `named` are the tensors to pack whatever their names."""

    def __init__(self, architecture: object, named: Set[str]) -> None:
        rows = [words for owner, words in LEFT_ALONE if owner is None or owner == architecture]
        pattern = "|".join(" ".join(rows).split()).replace(".", r"\.").replace("$", r"\Z")
        self._left_alone, self._named = re.compile(pattern), named

    def reason(self, name: str, tensor: StoredTensor) -> str | None:
        if math.prod(tensor.shape[:-1]) == 1:
            return SINGLE_ROW
        if name in self._named:
            return None
        if not name.endswith("weight"):
            return NAME_NOT_WEIGHT
        return NAME_LEFT_ALONE if self._left_alone.search(name) else None


def output_layer(names: Container[str]) -> str:
    return OUTPUT if OUTPUT in names else EMBEDDING


def layer_of(name: str) -> int:
    """-1 for a tensor outside the layers."""
    return int(layer[1]) if (layer := _LAYER.match(name)) else -1


def file_order(name: str) -> tuple[int, bytes]:
    return layer_of(name), bytes_of(name)
