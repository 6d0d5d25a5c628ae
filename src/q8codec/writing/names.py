"""Types in the names of outputs. People choose a file by its name, so the name must be true."""

import os
import re
from collections.abc import Collection

from q8codec.errors import DataError
from q8codec.formats.registry import FORMAT_IDS
from q8codec.llama_cpp.mixes import MIXES
from q8codec.storage.stores import PathLike

_SPELLINGS = {"Q8": "Q8_0", "BFLOAT16": "BF16"}
_SPELLINGS |= {f"{word}{bits}": f"F{bits}" for word in ("FP", "FLOAT") for bits in (16, 32)}
_UPPER, _LOWER = "{FTYPE}", "{ftype}"  # as in llama.cpp's converter


def has_place_for_type(dest: PathLike) -> bool:
    return _UPPER in os.fspath(dest) or _LOWER in os.fspath(dest)


def with_type(dest: PathLike, type: str) -> str:
    return os.fspath(dest).replace(_UPPER, type).replace(_LOWER, type.lower())


def require_named_as(
    default: str, dest: PathLike, how: str, among: Collection[str] = (*MIXES, *FORMAT_IDS)
) -> None:
    """For an output that was given no type: its name may not have another in place of `default`."""
    longest_first = sorted({*among, *_SPELLINGS}, key=len, reverse=True)
    pattern = rf"(?<![A-Z0-9])(?:{'|'.join(longest_first)})(?![A-Z0-9])"
    words = re.findall(pattern, os.path.basename(dest).upper())
    named = [name for word in words if (name := _SPELLINGS.get(word, word)) in among]
    if named and default not in named:
        raise DataError(
            f"{dest} is named as {named[0]}, but would be {default}, the default."
            f" Give the type that you want {how}"
        )
