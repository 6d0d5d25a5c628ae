"""Which verification a tensor gets. Its type and its source's decide."""

from typing import Any

from q8codec.codec.packer import Packer, packer_for
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import BF16, F16, F32, Q8_0
from q8codec.formats.registry import ENCODED_FORMATS
from q8codec.verify.report import TensorReport
from q8codec.verify.tensors.blocks import AboveFloor, Rounding, WithinBound
from q8codec.verify.tensors.examination import holds_numbers
from q8codec.verify.tensors.plain import SameBytes, SameMerge, SameNumbers
from q8codec.verify.tensors.verification import Verification, report_on


def _is_a_copy(tensor: StoredTensor, source: StoredTensor) -> bool:
    return tensor.type == source.type and tensor.nbytes == source.nbytes


def unchecked(tensor: StoredTensor, source: StoredTensor | None = None) -> TensorReport | None:
    """The report on a tensor that cannot be examined, and None for any other."""
    if source and _is_a_copy(tensor, source):
        return None
    if not holds_numbers(tensor):
        what = tensor.type.name
    elif source and not holds_numbers(source):
        what = f"its source's {source.type}"
    else:
        return None
    return report_on(tensor, "unchecked", f"{what} cannot be decoded, so it could not be checked")


def against(
    tensor: StoredTensor,
    source: StoredTensor,
    *,
    tolerance: float = 0,
    is_merged: bool = False,
    packer: Packer | None = None,
    weighted: bool = False,
    blocks_to_keep: int = 0,
) -> Verification[Any]:
    """The examination for a tensor that is not `unchecked`, and its source of the same shape.

    `packer` has the tensor's importances, if they are known. `weighted` says that it may have any.
    """
    kind = tensor.type
    if tolerance and kind.form:
        return SameNumbers(tensor, source, tolerance)
    if is_merged and kind in (F32, F16, BF16) and source.type == F32 and len(source.shape) > 1:
        return SameMerge(tensor, source)
    if _is_a_copy(tensor, source):
        return SameBytes(tensor, source)
    if kind == Q8_0:
        return WithinBound(tensor, source, blocks_to_keep, packer)
    if kind in ENCODED_FORMATS:
        return Rounding(tensor, source, packer or packer_for(kind))
    if kind.format:
        return AboveFloor(tensor, source, weighted=weighted)
    if kind in (F32, F16, BF16) and (source.form or source.type.format):
        return SameBytes(tensor, source)
    return SameNumbers(tensor, source, 0)
