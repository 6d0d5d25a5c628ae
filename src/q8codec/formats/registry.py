"""The one list of the block types. A type's modules are imported when it is first asked for."""

import functools
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from q8codec.errors import DataError
from q8codec.formats.encoder import Encoder
from q8codec.jit.forks import no_fork

if TYPE_CHECKING:  # a format looks up its id here
    from q8codec.formats.format import BlockFormat


class _Entry(NamedTuple):
    """What must be known of a type before it is loaded. Its `BlockFormat` has the rest."""

    id: int  # in GGUF
    module: str  # which has the format, under the type's name in lower case
    encoders: str | None = None  # the module with its ENCODERS, which decoding never loads


_TYPES = {
    "Q8_0": _Entry(8, "q8_0.decode", "q8_0.encode"),
    "Q1_0": _Entry(41, "simple", "encoders.simple"),
    "Q2_0": _Entry(42, "simple", "encoders.simple"),
    "Q4_0": _Entry(2, "simple", "encoders.simple"),
    "Q4_1": _Entry(3, "simple", "encoders.simple"),
    "Q5_0": _Entry(6, "simple", "encoders.simple"),
    "Q5_1": _Entry(7, "simple", "encoders.simple"),
    "Q2_K": _Entry(10, "k_quants", "encoders.k_quants"),
    "Q3_K": _Entry(11, "k_quants", "encoders.k_quants"),
    "Q4_K": _Entry(12, "k_quants", "encoders.k_quants"),
    "Q5_K": _Entry(13, "k_quants", "encoders.k_quants"),
    "Q6_K": _Entry(14, "k_quants", "encoders.k_quants"),
    "Q8_K": _Entry(15, "k_quants"),  # for activations: no model file holds it
    "IQ1_S": _Entry(19, "iq1", "encoders.iq1"),
    "IQ1_M": _Entry(29, "iq1", "encoders.iq1"),
    "IQ2_XXS": _Entry(16, "iq2_iq3", "encoders.iq2_iq3"),
    "IQ2_XS": _Entry(17, "iq2_iq3", "encoders.iq2_iq3"),
    "IQ2_S": _Entry(22, "iq2_iq3", "encoders.iq2_iq3"),
    "IQ3_XXS": _Entry(18, "iq2_iq3", "encoders.iq2_iq3"),
    "IQ3_S": _Entry(21, "iq2_iq3", "encoders.iq2_iq3"),
    "IQ4_NL": _Entry(20, "iq4", "encoders.iq4"),
    "IQ4_XS": _Entry(23, "iq4", "encoders.iq4"),
    "TQ1_0": _Entry(34, "ternary", "encoders.ternary"),
    "TQ2_0": _Entry(35, "ternary", "encoders.ternary"),
    "MXFP4": _Entry(39, "minifloats", "encoders.minifloats"),
    "NVFP4": _Entry(40, "minifloats", "encoders.minifloats"),
    "F8_E4M3": _Entry(43, "minifloats", "encoders.minifloats"),
}
FORMAT_IDS = {name: entry.id for name, entry in _TYPES.items()}
ENCODED_FORMATS = tuple(name for name, entry in _TYPES.items() if entry.encoders)


def _unknown(name: str) -> DataError:
    mixed = name.upper().rpartition("_")[0]
    if mixed in FORMAT_IDS or name.upper() in ("IQ2_M", "IQ3_M", "IQ3_XS"):
        return DataError(
            f"{name} names a mix of types in a model file, not a type of block:"
            " `q8 inspect` shows the type of each tensor"
        )
    return DataError(f"type must be one of {', '.join(FORMAT_IDS)}, not {name!r}")


@functools.cache
def format_named(name: str) -> "BlockFormat":
    """The format of a GGML type, such as "Q4_K", in capitals or not."""
    if name.upper() not in _TYPES:
        raise _unknown(name)
    with no_fork:
        module = import_module(f"q8codec.formats.{_TYPES[name.upper()].module}")
    found: BlockFormat = getattr(module, name.lower())
    return found


@functools.cache
def encoders_of(name: str) -> tuple[Encoder, ...]:
    """The encoders of a format, the default first."""
    if name not in ENCODED_FORMATS:
        return ()
    with no_fork:
        module = import_module(f"q8codec.formats.{_TYPES[name].encoders}")
    return tuple(module.ENCODERS[name])


def takes_importances(name: str) -> bool:
    """Whether importances can change a type's bytes."""
    return any(encoder.weights for encoder in encoders_of(name))


def needs_importances(name: str) -> bool:
    """Whether a type can be encoded only with importances."""
    return takes_importances(name) and all(encoder.weights for encoder in encoders_of(name))
