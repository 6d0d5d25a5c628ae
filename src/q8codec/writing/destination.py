"""Where and how a command writes. It is checked first, before any long work or download."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from q8codec.codec.threads import thread_count
from q8codec.errors import DataError
from q8codec.files.walk import Progress
from q8codec.storage.atomic import output_path, require_replaceable
from q8codec.storage.stores import InputFile, PathLike

_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d+)?)\s*(?:([KMGT])(I)?)?B?\s*")


def byte_count(size: int | str) -> int:
    """A size such as 45G, 500MB or 2GiB. G is a thousand million, as in llama-gguf-split."""
    if match := _SIZE.fullmatch(str(size).upper()):
        number, unit, binary = match.groups()
        if count := int(float(number) * (1024 if binary else 1000) ** " KMGT".index(unit or " ")):
            return count
    raise DataError(f"the split size must be a size such as 45G or 500M, not {size!r}")


def _is_same_file(one: PathLike, other: PathLike) -> bool:
    try:
        return os.path.samefile(one, other)
    except (OSError, ValueError):
        return False


class Destination:
    """The options that every call that writes has, as `quantize_model` describes them."""

    def __init__(
        self,
        dest: PathLike,
        split_size: int | str | None = None,
        dry_run: bool = False,
        force: bool = False,
        threads: int | None = None,
        progress: Progress | None = None,
        *,
        source: PathLike = "",
        keep_split: bool = False,
    ) -> None:
        thread_count(threads, 0)  # refuses a count that cannot be used
        self.path = output_path(dest)
        self.split_bytes = None if split_size is None else byte_count(split_size)
        self.dry_run, self.force, self.threads, self.progress = dry_run, force, threads, progress
        self.keep_split = keep_split
        if keep_split and self.split_bytes:
            raise DataError("the source's split cannot be kept if a split size is given too")
        # Shards have no names yet, and what may be an input is refused later with that reason.
        may_be_input = _is_same_file(source, self.path) or (force and os.path.islink(self.path))
        must_wait = keep_split or self.split_bytes or may_be_input
        if not (must_wait and os.path.isdir(self.path.parent)):
            self.require_free(self.path, ())

    def require_gguf_name(self) -> None:
        if (suffix := self.path.suffix).lower() in (".safetensors", ".npy", ".npz"):
            raise DataError(f"{self.path} would be GGUF, not {suffix[1:]}; name it .gguf")

    def require_free(self, path: Path, inputs: Iterable[InputFile]) -> None:
        require_replaceable(path, inputs, self.force)
