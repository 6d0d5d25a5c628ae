"""What a recipe has chosen for one tensor."""

from typing import NamedTuple

from q8codec.files.types import TensorType

ALREADY_QUANTIZED = "already quantized"
ASKED_TO_KEEP = "asked to keep"
UNDECODABLE = "a type that cannot be decoded"


class TypeChoice(NamedTuple):
    type: TensorType
    kept: str | None = None  # why the tensor is not converted
    wanted: TensorType | None = None  # what the recipe asks for, unless the tensor is exempt

    @property
    def is_followed(self) -> bool:
        return self.kept is None or self.type == self.wanted
