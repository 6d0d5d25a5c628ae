"""GGML's Q8_0 format: byte-exact with llama.cpp, on vector kernels compiled at first use.

`encode`, `decode`, `check` and `matmul` work on arrays. `open_gguf` and `write_gguf` read and write
files, and the calls that end in `_model` or `_models` work on whole models.
"""

import lazy_loader

# The names in __init__.pyi load on first use, so a program pays only for what it calls.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
# These two need extras, so `import *` and help() must not load them.
__all__ = [name for name in _names if name not in ("lab", "zarr")]


def __dir__():
    return __all__
