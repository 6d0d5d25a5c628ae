"""Which check a tensor gets, and which encoders may have made it."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from q8codec.codec.importance import importance_for
from q8codec.codec.packer import Packer, packer_for
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import BF16, F16, F32, Q8_0, TensorType
from q8codec.formats.registry import ENCODED_FORMATS, needs_importances, takes_importances
from q8codec.judging.tally import BLOCKS_TO_KEEP
from q8codec.recipes.stamp import claims_imatrix
from q8codec.storage.identify import Format
from q8codec.transforms.balancing import plain_of
from q8codec.verify.pairing import Pairing
from q8codec.verify.report import TensorReport
from q8codec.verify.request import Request
from q8codec.verify.tensors.blocks import Rounding, WithinBound
from q8codec.verify.tensors.check import TensorCheck, holds_numbers, report_on
from q8codec.verify.tensors.plain import SameBytes, SameMerge, SameNumbers
from q8codec.verify.tensors.ways import Pair, Way

if TYPE_CHECKING:
    from q8codec.recipes.importance import Weighing

_BLOCKS_TO_KEEP_IN_ALL = 16_384


def _is_a_copy(tensor: StoredTensor, source: StoredTensor) -> bool:
    return tensor.type == source.type and tensor.nbytes == source.nbytes


def _is_encoded(tensor: StoredTensor, source: StoredTensor) -> bool:
    return tensor.type in ENCODED_FORMATS and not _is_a_copy(tensor, source)


def unchecked(tensor: StoredTensor, source: StoredTensor | None = None) -> TensorReport | None:
    """The report on a tensor that cannot be examined, and None for any other."""
    if source and _is_a_copy(tensor, source):
        return None
    if not holds_numbers(tensor):
        why = f"{tensor.type} cannot be decoded"
    elif source and not holds_numbers(source):
        why = f"its source's {source.type} cannot be decoded"
    elif source and tensor.type.format and tensor.type not in ENCODED_FORMATS:
        why = f"q8codec does not encode {tensor.type}"
    else:
        return None
    return report_on(tensor, "unchecked", f"{why}, so it could not be checked")


@dataclass
class Chooser:
    """For the tensors of one model that are not `unchecked`, and have their sources' shapes."""

    pairing: Pairing
    request: Request

    @cached_property
    def _records_imatrix(self) -> bool:
        return claims_imatrix(self.pairing.actual)

    @cached_property
    def _weighing(self) -> "Weighing | None":
        if self.pairing.weighing or self.request.imatrix is None:
            return self.pairing.weighing
        from q8codec.files.imatrix import open_imatrix  # only this case needs them
        from q8codec.recipes.importance import Weighing

        source, model = self.pairing.expected, self.pairing.actual
        pairs = {name: (model.tensors[name], source.tensors[name]) for name in self.pairing.shared}
        encoded = {name for name, pair in pairs.items() if _is_encoded(*pair)}
        return Weighing(open_imatrix(self.request.imatrix, source.inputs), source, encoded)

    def _packers(self, tensor: StoredTensor, source: StoredTensor) -> list[Packer]:
        """Each that `quantize` may have used, the likeliest first."""
        kind, width = tensor.type, tensor.shape[-1]
        if needs_importances(kind):
            ones = importance_for((width,), np.ones(width), kind.block_values)
            plain = packer_for(kind, weighted=True)._replace(importance=ones)
        else:
            plain = packer_for(kind, "refined" if kind == Q8_0 else None)
        packers = [plain]
        if self._weighing and source.shape[-1] == width:
            weighted = self._weighing.weighted(tensor.name, plain)
            if weighted is not plain:
                packers.insert(0 if self._records_imatrix else 1, weighted)
        return [packer_for(kind), *packers] if kind == Q8_0 else packers

    def _lacks_importances(self, kind: TensorType) -> bool:
        had_some = needs_importances(kind) or (takes_importances(kind) and self._records_imatrix)
        return self.request.unknown_imatrix or (had_some and self.request.imatrix is None)

    def _check(
        self, tensor: StoredTensor, source: StoredTensor, packer: Packer | None
    ) -> TensorCheck[Any]:
        kind, pairing = tensor.type, self.pairing
        if packer and kind == Q8_0:
            keep = _BLOCKS_TO_KEEP_IN_ALL // len(pairing.actual.tensors)
            return WithinBound(tensor, source, packer, min(keep, BLOCKS_TO_KEEP))
        if packer:
            return Rounding(tensor, source, packer, is_unknown=self._lacks_importances(kind))
        if kind.form and tensor.name in pairing.tolerances:
            return SameNumbers(tensor, source, pairing.tolerances[tensor.name])
        is_float = kind in (F32, F16, BF16)
        is_merged = len(pairing.expected.folder.layers) > 1  # an adapter over its base
        if is_merged and is_float and source.type == F32 and len(source.shape) > 1:
            return SameMerge(tensor, source)
        if _is_a_copy(tensor, source) or (is_float and (source.form or source.type.format)):
            return SameBytes(tensor, source)
        return SameNumbers(tensor, source, 0)

    def _routes(self, tensor: StoredTensor, source: StoredTensor) -> list[TensorType]:
        """The types that the source may have passed through on its way.

        A checkpoint can be saved in 16 bits, but a converter keeps vectors, and all that it
        computes, in float32.
        """
        stored, expected = plain_of(source), self.pairing.expected
        is_ggufs = expected.format == Format.GGUF and not expected.is_converted
        is_kept = tensor.name in self.pairing.tolerances or (is_ggufs and len(source.shape) < 2)
        return [kind for kind in (F16, BF16) if stored.form and kind != stored.type and not is_kept]

    def pair(self, tensor: StoredTensor, source: StoredTensor) -> Pair:
        routes = [None, *self._routes(tensor, source)]
        packers = self._packers(tensor, source) if _is_encoded(tensor, source) else [None]
        ways = [Way(through, packer) for through in routes for packer in packers]
        return Pair(source, ways, partial(self._check, tensor))
