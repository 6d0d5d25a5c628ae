"""The formats by name. A format's module is imported only when the format is first asked for."""

import functools
from importlib import import_module

from q8codec.errors import DataError
from q8codec.formats.encoder import Encoder
from q8codec.formats.format import BlockFormat
from q8codec.jit.forks import no_fork

# For each module, its formats and their ids in GGUF.
_MODULES = {
    "q8_0.decode": {"Q8_0": 8},
    "simple": {"Q1_0": 41, "Q2_0": 42, "Q4_0": 2, "Q4_1": 3, "Q5_0": 6, "Q5_1": 7},
    "k_quants": {"Q2_K": 10, "Q3_K": 11, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14, "Q8_K": 15},
    "iq1": {"IQ1_S": 19, "IQ1_M": 29},
    "iq2_iq3": {"IQ2_XXS": 16, "IQ2_XS": 17, "IQ2_S": 22, "IQ3_XXS": 18, "IQ3_S": 21},
    "iq4": {"IQ4_NL": 20, "IQ4_XS": 23},
    "ternary": {"TQ1_0": 34, "TQ2_0": 35},
    "minifloats": {"MXFP4": 39, "NVFP4": 40, "F8_E4M3": 43},
}
_MODULE_OF = {name: module for module, ids in _MODULES.items() for name in ids}
FORMAT_IDS = {name: id for ids in _MODULES.values() for name, id in ids.items()}
# For each module, the formats in its ENCODERS. They stand apart, so that decoding never loads them.
_ENCODER_MODULES = {
    "q8_0.encode": ["Q8_0"],
    "encoders.simple": ["Q4_0", "Q4_1", "Q5_0", "Q5_1"],
    "encoders.k_quants": ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"],
    "encoders.iq4": ["IQ4_NL", "IQ4_XS"],
}
ENCODED_FORMATS = {name: module for module, names in _ENCODER_MODULES.items() for name in names}


def _unknown(name: str) -> DataError:
    mixed = name.upper().rpartition("_")[0]
    if mixed in FORMAT_IDS or name.upper() in ("IQ2_M", "IQ3_M", "IQ3_XS"):
        return DataError(
            f"{name} names a mix of types in a model file, not a type of block:"
            " `q8 inspect` shows the type of each tensor"
        )
    return DataError(f"type must be one of {', '.join(FORMAT_IDS)}, not {name!r}")


@functools.cache
def format_named(name: str) -> BlockFormat:
    """The format of a GGML type, such as "Q4_K", in capitals or not."""
    if name.upper() not in _MODULE_OF:
        raise _unknown(name)
    with no_fork:
        module = import_module(f"q8codec.formats.{_MODULE_OF[name.upper()]}")
    found: BlockFormat = getattr(module, name.lower())
    return found


@functools.cache
def encoders_of(name: str) -> tuple[Encoder, ...]:
    """The encoders of a format, the default first. Most formats have none."""
    if name not in ENCODED_FORMATS:
        return ()
    with no_fork:
        module = import_module(f"q8codec.formats.{ENCODED_FORMATS[name]}")
    return tuple(module.ENCODERS[name])
