"""What a user asks of verify, for one file or for several."""

from dataclasses import dataclass

from q8codec.errors import DataError
from q8codec.storage.stores import PathLike


@dataclass(frozen=True)
class Request:
    """The options, as `verify_model` describes them."""

    source: PathLike | None = None
    base: PathLike | None = None
    type: str | None = None
    imatrix: PathLike | None = None
    unknown_imatrix: bool = False
    tensors_only: bool = False
    require_exact: bool = False
    require_ggml: bool = False
    require_runnable: bool = False
    remote: bool = False

    def __post_init__(self) -> None:
        if self.imatrix is not None and self.unknown_imatrix:
            raise DataError("give either --imatrix or --unknown-imatrix, not both")
        if self.source is not None:
            return
        for name in ("require_exact", "imatrix", "unknown_imatrix", "tensors_only"):
            if getattr(self, name):
                option = name.replace("_", "-")
                raise DataError(f"--{option} needs --source (in Python, {name}= needs source=)")
        if self.base is not None:
            raise DataError("--base (in Python, base=) needs an adapter as the source")
