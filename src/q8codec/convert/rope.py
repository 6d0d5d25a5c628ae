"""Rotary position embeddings: from the settings of transformers 4 or 5 to keys and tensors."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.convert.config import OTHER_CONVERTER, Config
from q8codec.convert.family import Family

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ORIGINAL = "original_max_position_embeddings"
_NEVER_TURNS = 1e30  # llama.cpp divides each frequency by its factor
_MOST_HEAD_DIM = 1 << 16


class Rope(NamedTuple):
    keys: dict[str, Any]
    tensors: dict[str, Array]


def _is_by_layer_type(parameters: Mapping[str, Any]) -> bool:
    return _FULL in parameters or _SLIDING in parameters


def _check_layout(family: Family, config: Config) -> None:
    """transformers passes over settings in the wrong layout, which nobody can have meant."""
    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    if new and _is_by_layer_type(new) != family.rope_by_layer_type:
        where = "only under" if family.rope_by_layer_type else "only outside"
        config.refuse(
            "rope_parameters",
            f"transformers reads this family's rope settings {where} {_FULL} and {_SLIDING}",
        )
    if family.rope_by_layer_type and "type" in old and "rope_type" not in old:
        config.refuse("rope_scaling", 'transformers 5 ignores its "type"; rename that "rope_type"')


def rope_settings(config: Config, layer_type: str = _FULL) -> Config:
    """The rope settings of one type of layer, wherever the config has them."""
    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    if _is_by_layer_type(new):
        own = {**Config(new).section(layer_type), **(old if layer_type == _FULL else {})}
    else:
        own = dict(old or new) if layer_type == _FULL else {}
    theta = "rope_theta" if layer_type == _FULL else "rope_local_base_freq"
    settings = {
        "rope_type": own.get("type", "default"),
        **({} if config.get(theta) is None else {"rope_theta": config.get(theta)}),
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
        **own,
        "head_dim": config.get("head_dim"),
        "max_position_embeddings": config.get("max_position_embeddings"),
    }
    # transformers 5 lets rope_scaling replace all of rope_parameters, the trained base too.
    is_hidden = new.get("rope_theta") not in (None, settings.get("rope_theta"))
    if old and layer_type == _FULL and is_hidden:
        config.refuse(
            "rope_scaling",
            "it hides the rope_theta in rope_parameters; move its settings into rope_parameters",
        )
    # As in transformers, the top level has the last word on this one.
    settings[_ORIGINAL] = (
        config.get(_ORIGINAL) or own.get(_ORIGINAL) or config.get("max_position_embeddings")
    )
    return Config(settings)


def rotated_size(config: Config) -> int:
    """How many of a head's values are rotated."""
    rope = rope_settings(config)
    head = rope.count("head_dim", most=_MOST_HEAD_DIM)
    size = int(head * rope.number("partial_rotary_factor"))
    if size % 2 or not 0 < size <= head:
        rope.refuse("head_dim", f"{size} of its values cannot be rotated in pairs")
    return size


def _unscaled(_: Config) -> Rope:
    return Rope({}, {})


def _linear(rope: Config) -> Rope:
    return Rope({"rope.scaling.type": "linear", "rope.scaling.factor": rope.number("factor")}, {})


def _stretch(rope: Config) -> float:
    if rope.get("factor") is None:
        return rope.count("max_position_embeddings") / rope.count(_ORIGINAL)
    return rope.number("factor")


def _yarn(rope: Config) -> Rope:
    # GGUF has keys for some of these, but llama.cpp reads them for other architectures only.
    rope.require("beta_fast", 32, None)
    rope.require("beta_slow", 1, None)
    rope.require("truncate", True)
    rope.require("mscale_all_dim", 0)
    if (factor := _stretch(rope)) < 1:
        rope.refuse("factor", "YaRN cannot shorten the context")
    keys = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": rope.count(_ORIGINAL),
    }
    if rope.get("attention_factor") is not None:
        usual = 1 + 0.1 * math.log(factor)  # llama.cpp multiplies by this as well
        keys["rope.scaling.attn_factor"] = rope.number("attention_factor") / usual
    return Rope(keys, {})


def _llama3(rope: Config) -> Rope:
    """Slow rotations are slowed by `factor`, fast ones are left, and those between are blended."""
    size, factor = rotated_size(rope), rope.number("factor")
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        rope.refuse("high_freq_factor", "it must be above low_freq_factor")
    frequencies = rope.number("rope_theta") ** -(np.arange(0, size, 2) / size)
    turns = rope.count(_ORIGINAL) * frequencies / (2 * math.pi)
    blend = np.clip((turns - low) / (high - low), 0, 1)
    return Rope({}, {"rope_freqs.weight": 1 / ((1 - blend) / factor + blend)})


def _longrope(rope: Config) -> Rope:
    tensors = {}
    for kind in ("long", "short"):
        factors = rope.listed(f"{kind}_factor", rotated_size(rope) // 2)
        tensors[f"rope_factors_{kind}.weight"] = np.array(list(map(factors.number, factors.values)))
    if rope.get("attention_factor") is None:
        growth = math.log(max(_stretch(rope), 1)) / math.log(rope.count(_ORIGINAL, least=2))
        attention = math.sqrt(1 + growth)
    else:
        attention = rope.number("attention_factor")
    keys = {
        "rope.scaling.attn_factor": attention,
        "rope.scaling.original_context_length": rope.count(_ORIGINAL),
    }
    return Rope(keys, tensors)


def _proportional(rope: Config) -> Rope:
    """The frequencies are those of a whole head, but only the fastest of them turn."""
    rope.require("factor", 1)
    turning = np.arange(rope.count("head_dim", most=_MOST_HEAD_DIM) // 2) < rotated_size(rope) // 2
    return Rope({}, {"rope_freqs.weight": np.where(turning, 1, _NEVER_TURNS)})


_TYPES: dict[str, Callable[[Config], Rope]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # it scales only past the context length
    "linear": _linear,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
}


def rope_of(family: Family, config: Config) -> Rope:
    if not family.rope_types:
        return Rope({}, {})
    _check_layout(family, config)
    # Where layers differ in size, the last is one with full attention.
    rope = rope_settings(family.layers(config)[-1])
    named = str(rope.get("rope_type"))
    kind = family.rope_aliases.get(named, named)
    if kind not in family.rope_types:
        known = ", ".join(family.rope_types)
        rope.refuse("rope_type", f"for this family q8codec knows {known}; try {OTHER_CONVERTER}")
    if not family.partial_rope:
        rope.require("partial_rotary_factor", 1)
    rotated_size(rope)
    keys, tensors = _TYPES[kind](rope)
    return Rope({"rope.freq_base": rope.number("rope_theta", least=1), **keys}, tensors)


def longest_short_text(family: Family, config: Config) -> int | None:
    """LongRoPE has two sets of factors. llama.cpp picks by its context's size, not the text's."""
    rope = rope_of(family, config)
    if "rope_factors_short.weight" not in rope.tensors:
        return None
    longest: int = rope.keys["rope.scaling.original_context_length"]
    return longest if longest < config.count("max_position_embeddings") else None


def sliding_rope_base(config: Config) -> float:
    rope = rope_settings(config, _SLIDING)
    rope.require("rope_type", "default")
    rope.require("partial_rotary_factor", 1)
    return rope.number("rope_theta", least=1)
