"""transformers 5 trains experts in stacks and saves them apart, so either side may have either.

Where an adapter and its base differ in that, the stack is taken apart.
"""

from collections.abc import Iterator
from typing import NamedTuple

from q8codec.codec.arrays import Shape
from q8codec.convert.adapters.changes import STACKS, TensorChange
from q8codec.files.tensor import StoredTensor
from q8codec.transforms import derived
from q8codec.transforms.low_rank import Update


class _Matrix(NamedTuple):
    """Where one expert's matrix is in a stack, and the name that it has apart."""

    name: str
    expert: int
    first_row: int
    height: int

    def rows_of(self, stack: StoredTensor) -> StoredTensor:
        rows = derived.row_range(derived.item(stack, self.expert), self.first_row, self.height)
        return derived.named(rows, self.name)

    def share_of(self, change: TensorChange) -> TensorChange:
        whole, update = change.copy or change.original, change.update
        if update:
            right = derived.item(update.right, self.expert)
            update = Update(self.rows_of(update.left), right, update.scale)
        return TensorChange(copy=whole and self.rows_of(whole), update=update)


def _matrices_in(name: str, shape: Shape) -> Iterator[_Matrix]:
    """None unless the tensor is a stack of experts."""
    module, _, parameter = name.rpartition(".")
    if parameter in STACKS and len(shape) == 3:
        height = shape[1] // len(STACKS[parameter])
        for expert in range(shape[0]):
            for number, part in enumerate(STACKS[parameter]):
                yield _Matrix(f"{module}.{expert}.{part}.weight", expert, number * height, height)


def match_experts(weights: dict[str, StoredTensor], changes: dict[str, TensorChange]) -> None:
    for name in [name for name in changes if name not in weights]:
        change = changes[name]
        shaped = change.update or change.copy or change.original
        matrices = list(_matrices_in(name, shaped.shape if shaped else ()))
        if matrices and all(matrix.name in weights for matrix in matrices):
            del changes[name]
            changes |= {matrix.name: matrix.share_of(change) for matrix in matrices}
    for name in [name for name in weights if name not in changes]:
        matrices = list(_matrices_in(name, weights[name].shape))
        if any(matrix.name in changes for matrix in matrices):
            stack = weights.pop(name)
            weights |= {matrix.name: matrix.rows_of(stack) for matrix in matrices}
