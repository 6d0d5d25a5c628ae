"""A recipe: a mix, and the options that change its types or its bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from q8codec.codec.packer import packer_for, require_method
from q8codec.errors import DataError
from q8codec.files.types import Q8_0, TensorType, type_named
from q8codec.formats.encoder import Method
from q8codec.llama_cpp.mixes import Mix
from q8codec.recipes.overrides import Overrides
from q8codec.storage.stores import PathLike

# llama-quantize's name for writing every tensor as it is. The file keeps the source's number.
COPY = Mix("COPY", -1, "F32")


@dataclass(frozen=True)
class Recipe:
    """The options of `quantize_model` and `convert_model` that decide types and bytes."""

    mix: Mix
    method: Method | None = None
    imatrix: PathLike | None = None
    balance: bool = False
    keep: Sequence[str] = ()
    pack: Sequence[str] = ()
    pure: bool = False
    overrides: Overrides = field(default_factory=Overrides)
    leave_output_tensor: bool = False
    allow_requantize: bool = False

    def __post_init__(self) -> None:
        require_method(self.method)
        if self.overrides.like and (self.mix.name != Q8_0 or self.pure):
            raise DataError("--like (in Python, like=) chooses the types, so give no type with it")
        if self.balance and self.imatrix is None:
            raise DataError(
                "--balance needs --imatrix, which tells it the large channels"
                " (in Python, balance= needs imatrix=)"
            )
        if self.balance and self.mix is COPY:
            raise DataError("COPY changes no tensor, so it cannot be balanced; name a type")
        if self.is_q8_0:
            packer_for(Q8_0, self.method, self.imatrix is not None)
        elif not (self.main_type.format or self.overrides) and (
            (self.imatrix and not self.balance) or self.method == "refined"
        ):
            raise DataError(
                f"a method or an importance matrix is for quantized types, not for {self.mix.name}"
            )

    @property
    def main_type(self) -> TensorType:
        return type_named(self.mix.main_type)

    @property
    def is_q8_0(self) -> bool:
        return self.mix.name == Q8_0 and not self.overrides.like

    @property
    def has_rows(self) -> bool:
        """Whether the mix has rows in mixes.py. Q8_0 and the floats have one type throughout."""
        return self.mix.name != Q8_0 and self.main_type.format is not None

    def method_for(self, kind: TensorType) -> Method:
        """Q8_0's reference has no use for importances, so they refine it, except in a mix."""
        by_importances = self.imatrix is not None and self.is_q8_0
        refines = kind == Q8_0 and (self.method == "refined" or by_importances)
        return "refined" if refines else "reference"
