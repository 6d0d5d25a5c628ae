"""Which tensors make the channels of a layer in llama.cpp's graphs, and which read them.

A channel can be divided where it is made and multiplied where it is read, without changing the
result, if only sums and products lie between, and if every reader is known.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from q8codec.errors import DataError
from q8codec.files.gguf.schema import ARCHITECTURE_KEY
from q8codec.files.tensor import StoredTensor
from q8codec.llama_cpp.exemptions import layer_of
from q8codec.phrases import some_of


class Link(NamedTuple):
    """A row of the table. Its tensors are named as within a layer, which need not have them all."""

    makers: str  # any one of them, with its bias. If it is joined to others, its rows come last.
    readers: str
    gate: str | None = None  # without it, or a maker that holds it too, an activation lies between
    obstacle: str | None = None  # why it can never be balanced


_EXPERTS = "ffn_gate_exps ffn_up_exps ffn_gate_up_exps"
_FEED_FORWARD = (
    f"ffn_gate ffn_up ffn_gate_shexp ffn_up_shexp ffn_gate_inp ffn_gate_inp_shexp {_EXPERTS}"
)
_ATTENTION = Link("attn_norm", "attn_q attn_k attn_v attn_qkv")
_VALUES = Link("attn_v attn_qkv", "attn_output")
_LINEAR_HEADS = Link("ssm_norm", "ssm_out")  # one norm serves every head
_GATED = [
    Link("ffn_up", "ffn_down", gate="ffn_gate"),
    Link("ffn_up_shexp", "ffn_down_shexp", gate="ffn_gate_shexp"),
    Link("ffn_up_exps ffn_gate_up_exps", "ffn_down_exps", gate="ffn_gate_exps"),
]
_USUAL = [_ATTENTION, _VALUES, Link("ffn_norm", _FEED_FORWARD), *_GATED]
_QWEN35 = [
    Link(
        "attn_norm",
        f"{_ATTENTION.readers} attn_gate attn_qkv_gate ssm_alpha ssm_beta ssm_beta_alpha",
    ),
    _VALUES,
    _LINEAR_HEADS,
    Link("post_attention_norm", _FEED_FORWARD),
    *_GATED,
]
_GEMMA4 = [  # its router has a norm of its own
    _ATTENTION,
    _VALUES._replace(obstacle="a norm follows the values"),
    Link("ffn_norm", "ffn_gate ffn_up"),
    Link("pre_ffw_norm_2", _EXPERTS),
    *_GATED,
]
LINKS = {
    "gemma3": _USUAL,
    "gemma4": _GEMMA4,
    "gpt2": _USUAL,
    "llama": _USUAL,
    "phi3": _USUAL,
    "qwen2": _USUAL,
    "qwen3": _USUAL,
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "qwen3moe": _USUAL,
    "smollm3": _USUAL,
}
# In those architectures these lie on no link, unless the table says so. The final norm is one of
# them: its output is also the embedding that llama.cpp hands out, and a draft layer's input.
_BYSTANDERS = """
    token_embd position_embd output_norm output cls.output
    rope_freqs rope_factors_long rope_factors_short
    attn_q_norm attn_k_norm post_attention_norm post_ffw_norm post_ffw_norm_1 post_ffw_norm_2
    ssm_a ssm_dt ssm_conv1d
    nextn.eh_proj nextn.enorm nextn.hnorm nextn.shared_head_norm
    nextn.embed_tokens nextn.shared_head_head
    per_layer_token_embd per_layer_model_proj per_layer_proj_norm
    inp_gate proj post_norm layer_output_scale
    ffn_gate_inp ffn_gate_inp.scale ffn_down_exps.scale
"""


class Place(NamedTuple):
    """A link in one layer, with whole names.

    A reader's columns have the shape (groups, repeats, size), and the channels (groups, size):
    heads that share their values read the same channels.
    """

    makers: tuple[str, ...]  # a weight and any bias
    readers: tuple[str, ...]
    experts: int = 1  # each has channels of its own
    groups: int = 1
    repeats: int = 1
    size: int = 0
    obstacle: str | None = None

    @property
    def width(self) -> int:
        return self.groups * self.repeats * self.size


def _stem(name: str) -> str:
    return re.sub(r"^blk\.(0|[1-9][0-9]*)\.|\.(weight|bias)\Z", "", name)


def _links_for(architecture: object, tensors: Mapping[str, StoredTensor]) -> list[Link]:
    if not isinstance(architecture, str) or architecture not in LINKS:
        raise DataError(
            f"cannot balance the architecture {architecture!r}: q8codec knows the layers of"
            f" {', '.join(LINKS)}"
        )
    links = LINKS[architecture]
    known = " ".join([_BYSTANDERS, *(f"{link.makers} {link.readers}" for link in links)]).split()
    if unknown := [name for name in tensors if _stem(name) not in known]:
        raise DataError(
            f"cannot balance this model: q8codec does not know what {some_of(unknown)} would do"
            f" in a {architecture} model, so balancing could change its results"
        )
    return links


def _heads(metadata: Mapping[str, Any], layer: int) -> tuple[int, int]:
    """Those of the queries, and those of the values."""
    key = f"{metadata[ARCHITECTURE_KEY]}.attention.head_count"
    counts = metadata.get(key), metadata.get(f"{key}_kv", metadata.get(key))
    heads, groups = (n[layer] if isinstance(n, list) and layer < len(n) else n for n in counts)
    if not (isinstance(heads, int) and isinstance(groups, int) and 0 < groups <= heads):
        raise DataError(f"cannot balance this model: {key} gives no heads for layer {layer}")
    return heads, groups


def _agrees(place: Place, tensors: Mapping[str, StoredTensor], rows: int) -> bool:
    """Whether the readers and any bias have the shapes that the maker calls for."""
    maker, *biases = (tensors[name] for name in place.makers)
    readers = [tensors[name] for name in place.readers]
    return (
        all(reader.size and reader.shape[-1:] == (place.width,) for reader in readers)
        and all(bias.shape == (rows,) for bias in biases)
        and (place.experts == 1 or readers[0].shape[:-2] == maker.shape[:-2])
    )


def _place(
    link: Link, layer: int, metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor]
) -> Place | None:
    def present(stems: str, *ends: str) -> tuple[str, ...]:
        names = (f"blk.{layer}.{stem}.{end}" for stem in stems.split() for end in ends)
        return tuple(name for name in names if name in tensors)

    place = Place(present(link.makers, "weight", "bias"), present(link.readers, "weight"))
    if not place.readers:
        return None
    if link.obstacle or len(present(link.makers, "weight")) != 1:
        return place._replace(obstacle=link.obstacle or "no single tensor makes its input")
    maker, width = tensors[place.makers[0]], math.prod(tensors[place.readers[0]].shape[-1:])
    rows = maker.shape[-2] if len(maker.shape) > 1 else maker.size  # a norm has a value for a row
    if link == _VALUES:
        heads, groups = _heads(metadata, layer)
        place = place._replace(groups=groups, repeats=heads // groups, size=width // heads)
        is_joined, channels = _stem(place.makers[0]) == "attn_qkv", groups * place.size
        fits = len(maker.shape) == 2 and (rows > channels if is_joined else rows == channels)
    elif link.gate:
        has_gate = bool(present(link.gate, "weight"))
        if rows == width and not has_gate:
            return place._replace(obstacle="an activation comes just before")
        place = place._replace(experts=math.prod(maker.shape[:-2]), size=width)
        fits = rows == (width if has_gate else 2 * width)
    else:
        repeats = width // max(rows, 1) if link == _LINEAR_HEADS else 1
        place, fits = place._replace(repeats=repeats, size=rows), len(maker.shape) == 1
    if not (fits and _agrees(place, tensors, rows)):
        names = some_of([*place.makers, *place.readers], 8)
        raise DataError(f"cannot balance this model: the shapes of {names} do not fit together")
    return place


def places_in(metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> Iterator[Place]:
    """Every link of every layer.

    Raises:
        DataError: The table lacks the architecture or a tensor, or the shapes contradict it.
    """
    links = _links_for(metadata.get(ARCHITECTURE_KEY), tensors)
    for layer in sorted(set(map(layer_of, tensors))):
        yield from filter(None, (_place(link, layer, metadata, tensors) for link in links))
