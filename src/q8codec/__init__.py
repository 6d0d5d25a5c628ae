"""GGML's Q8_0 format: byte-exact with llama.cpp, on vector kernels compiled at first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from q8codec.codec.checking import CheckReport as CheckReport
    from q8codec.codec.checking import check as check
    from q8codec.codec.decoding import blocks as blocks
    from q8codec.codec.decoding import decode as decode
    from q8codec.codec.decoding import error_bound as error_bound
    from q8codec.codec.encoding import encode as encode
    from q8codec.errors import DamagedFileError as DamagedFileError
    from q8codec.errors import DataError as DataError
    from q8codec.errors import FileError as FileError
    from q8codec.errors import Q8Error as Q8Error
    from q8codec.files.model import Model as Model
    from q8codec.files.sources import open_gguf as open_gguf
    from q8codec.files.tensor import Tensor as Tensor
    from q8codec.formats.q8_0.layout import Block as Block
    from q8codec.models.arrays import write_gguf as write_gguf
    from q8codec.models.dequantize import dequantize_model as dequantize_model
    from q8codec.models.quantize import quantize_model as quantize_model
    from q8codec.models.summary import Summary as Summary
    from q8codec.models.verify import VerifyReport as VerifyReport
    from q8codec.models.verify import verify_model as verify_model

# Loaded on first use: a program pays only for what it calls, and `q8` can handle Ctrl-C at once.
_HOMES = {
    "formats.q8_0.layout": ["Block"],
    "codec.checking": ["CheckReport", "check"],
    "codec.decoding": ["blocks", "decode", "error_bound"],
    "codec.encoding": ["encode"],
    "errors": ["DamagedFileError", "DataError", "FileError", "Q8Error"],
    "models.arrays": ["write_gguf"],
    "files.model": ["Model"],
    "files.sources": ["open_gguf"],
    "files.tensor": ["Tensor"],
    "models.dequantize": ["dequantize_model"],
    "models.quantize": ["quantize_model"],
    "models.summary": ["Summary"],
    "models.verify": ["VerifyReport", "verify_model"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_HOME_OF)

    def __getattr__(name: str) -> Any:
        if name in ("lab", "zarr"):
            return import_module(f"{__name__}.{name}")
        if name not in _HOME_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
