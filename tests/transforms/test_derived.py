"""Derived tensors equal what NumPy makes of the whole array, however they are read."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from q8codec.files.tensor import Piece
from q8codec.transforms import derived
from support import normal

X = normal(24, 40)
ORDER = np.random.default_rng(0).permutation(24)
SOURCE = derived.constant("x", X)
CASES = {
    "rows": (derived.picked_rows(SOURCE, ORDER.take), X[ORDER]),
    "some rows": (derived.picked_rows(SOURCE, lambda i: 3 * i + 1, (2, 4, 40)), X[1::3]),
    "vector": (derived.picked_rows(derived.constant("v", X[0, :24]), ORDER.take), X[0, ORDER]),
    "columns": (
        derived.picked_columns(SOURCE, np.array([2, 0, 3, 1])),
        X.reshape(24, 4, 10)[:, [2, 0, 3, 1]],
    ),
    "transposed": (derived.transposed(SOURCE), X.T),
    "computed": (derived.computed(SOURCE, np.square), X * X),
    "joined": (
        derived.joined([SOURCE, derived.transposed(SOURCE), SOURCE], (72, 40)),
        np.concatenate([X.ravel(), X.T.ravel(), X.ravel()]),
    ),
}


@pytest.mark.parametrize("case", CASES)
@given(st.data())
def test_any_piece(case, data):
    tensor, expected = CASES[case]
    first = data.draw(st.integers(0, tensor.size - 1))
    size = data.draw(st.integers(1, tensor.size - first))
    assert tensor.size == expected.size
    assert tensor.read(Piece(first, size)).tobytes() == expected.ravel()[first:][:size].tobytes()
