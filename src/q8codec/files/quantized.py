"""Recognises checkpoints that another tool has quantized.

Their tensors are packed codes and scales, which only that tool's kernels turn into weights. FP8
checkpoints are not among them, since each of their values is a weight but for its scale.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from q8codec.errors import DataError
from q8codec.files.tensor import StoredTensor
from q8codec.storage.folders import Folder
from q8codec.storage.weights import CONFIG, peek_at_config


class _Sign(NamedTuple):
    """Two tensors of one layer that show a scheme, by how their names end."""

    scheme: str
    codes: str
    companion: str
    integer: bool = True  # whether the codes must have an integer type


# Most schemes have integers with a name that only codes have, or an integer weight beside a scale.
_PACKED_NAME = re.compile(r"(.*\.)?(qweight|q_weight|weight_packed|W_q|trellis)")
_SCALE_NAME = re.compile(r"(?P<weight>.*?weight)[._].*scale.*|(?P<layer>.*)scales?")
# These have neither, or name their codes with a word that other tensors may have too.
_SIGNS = [
    _Sign("bitsandbytes", "weight", "weight.absmax", integer=False),
    _Sign("bitsandbytes", "weight", "SCB"),
    _Sign("compressed-tensors", "bitmask", "compressed"),
    _Sign("HQQ", "W_q", "scale", integer=False),
    _Sign("MXFP4", "blocks", "scales"),
    _Sign("AQLM", "codes", "codebooks"),
    _Sign("Quanto", "weight._data", "weight._scale", integer=False),
    _Sign("Quanto", "weight._data._data", "weight._scale"),
    _Sign("torchao", "weight_qdata", "weight_scale", integer=False),
    _Sign("Marlin", ".B", ".s"),
]
_ENDINGS = tuple(sign.codes for sign in _SIGNS)
_CODE_TYPES = {"I8", "U8", "I16", "U16", "I32", "U32"}


def _refusal(place: object, scheme: str, evidence: str) -> DataError:
    return DataError(
        f"{place} is already quantized ({scheme}), as {evidence}. q8codec cannot unpack that,"
        " so start from the model's BF16, F16 or F32 weights"
    )


def _signs_in(tensors: Mapping[str, StoredTensor]) -> Iterator[tuple[str, list[str]]]:
    """Schemes, each with the tensors that show it. The most telling come first."""
    integers = dict.fromkeys(name for name, t in tensors.items() if t.type in _CODE_TYPES)
    possible_codes = [name for name in tensors if name.endswith(_ENDINGS)]
    for sign in _SIGNS:
        for name in integers if sign.integer else possible_codes:
            if name.endswith(sign.codes):
                companion = name.removesuffix(sign.codes) + sign.companion
                if companion in tensors:
                    yield sign.scheme, [name, companion]
    for name in tensors:
        if "scale" in name and (scale := _SCALE_NAME.fullmatch(name)):
            weight = scale["weight"] or scale["layer"] + "weight"
            if weight in integers:
                yield "integers with scales", [weight, name]
    for name in filter(_PACKED_NAME.fullmatch, integers):
        yield "packed integers", [name]


def refuse_quantized_tensors(tensors: Mapping[str, StoredTensor], place: object) -> None:
    for scheme, names in _signs_in(tensors):
        raise _refusal(place, scheme, " with ".join(map(repr, names)) + " shows")


def _objects(value: Any) -> list[dict[str, Any]]:
    """The JSON objects among the values of an object."""
    return [v for v in value.values() if isinstance(v, dict)] if isinstance(value, dict) else []


def _leaves_weights_as_floats(settings: dict[str, Any]) -> bool:
    """Whether the weights are FP8, or only activations are quantized."""
    method = str(settings.get("quant_method")).lower()
    if method == "compressed-tensors":
        weights = [group.get("weights") for group in _objects(settings.get("config_groups"))]
        kinds = [(w.get("type"), w.get("num_bits")) for w in weights if isinstance(w, dict)]
        return bool(settings.get("kv_cache_scheme") or settings.get("config_groups")) and all(
            kind == ("float", 8) for kind in kinds
        )
    if method == "quark":
        weights = [group.get("weight") for group in _objects(settings)]
        is_fp8 = any(isinstance(w, dict) and "fp8" in str(w.get("dtype")) for w in weights)
        return is_fp8 or bool(settings.get("kv_cache_quant_config") and not any(weights))
    if method == "modelopt" and settings.get("quant_algo") is None:
        return bool(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme"))
    return "fp8" in method or str(settings.get("quant_algo")).lower().startswith("fp8")


def _scheme(settings: dict[str, Any]) -> str:
    if method := settings.get("quant_method"):
        name = f"{method!s:.40}"
        return name.upper() if name in ("gptq", "awq", "hqq", "exl2", "exl3", "aqlm") else name
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return f"{settings.get('quant_algo', 'an unnamed scheme')!s:.40}"


def _schemes(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each key that says that the weights are quantized, and the scheme that it names."""
    for part in [config, *_objects(config)]:  # a multimodal model has a config for each part
        if isinstance(part.get("quantization"), dict) and "bits" in part["quantization"]:
            yield "quantization", "MLX"
        for key in ("quantization_config", "compression_config"):
            settings = part.get(key)
            if settings and isinstance(settings, dict) and not _leaves_weights_as_floats(settings):
                yield key, _scheme(settings)


def refuse_quantized_config(
    folder: Folder, place: object, *, trust_bitsandbytes: bool = False
) -> None:
    """A config that is absent or cannot be read says nothing; the tensors are judged anyway."""
    for key, scheme in _schemes(peek_at_config(folder)):
        # Merging an adapter leaves this one in the config of float weights, so the tensors decide.
        if trust_bitsandbytes or scheme != "bitsandbytes":
            raise _refusal(place, scheme, f"{key!r} in its {CONFIG} says")
