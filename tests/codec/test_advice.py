"""Ordinary mistakes with a `Tensor`. Each test does what the message says, and that must work."""

import re

import numpy as np
import pytest

import q8codec
from support import normal

WEIGHT, X = normal(8, 64), normal(64, seed=1)


@pytest.fixture
def tensors(tmp_path):
    stored = {
        "Q8_0": q8codec.encode(WEIGHT),
        "Q4_0": q8codec.encode(WEIGHT, type="Q4_0"),
        "F16": WEIGHT.astype(np.float16),
        "stack": q8codec.encode(WEIGHT.reshape(2, 4, 64)),
    }
    q8codec.write_gguf(tmp_path / "m.gguf", stored)
    with q8codec.open_gguf(tmp_path / "m.gguf") as model:
        yield model.tensors


def advises(words):
    return pytest.raises(q8codec.DataError, match=re.escape(words))


@pytest.mark.parametrize(
    "call",
    [
        lambda data: q8codec.matmul(X, data),
        lambda data: q8codec.check(WEIGHT[:3], data).exact,
        q8codec.decode,
        q8codec.blocks,
        q8codec.error_bound,
    ],
    ids=["matmul", "check", "decode", "blocks", "error_bound"],
)
def test_rows_that_were_decoded_by_indexing(tensors, call):
    with advises("pass tensor.raw[rows]"):
        call(tensors["Q8_0"][:3])
    assert np.array_equal(call(tensors["Q8_0"].raw[:3]), call(q8codec.encode(WEIGHT[:3])))


def test_a_product_with_a_stack(tensors):
    with advises("tensor.raw[i]"):
        q8codec.matmul(X, tensors["stack"])
    assert np.allclose(q8codec.matmul(X, tensors["stack"].raw[1]), WEIGHT[4:] @ X, atol=0.2)


def test_a_product_with_another_type(tensors):
    with advises("data is Q4_0, not Q8_0; decode(data) gives the values"):
        q8codec.matmul(X, tensors["Q4_0"])
    assert np.allclose(q8codec.decode(tensors["Q4_0"]), WEIGHT, atol=0.4)
    with advises("data is F16, not Q8_0; the Tensor's own decode() gives the values"):
        q8codec.matmul(X, tensors["F16"])
    assert np.allclose(tensors["F16"].decode(), WEIGHT, atol=0.01)


def test_a_product_from_the_other_side(tensors):
    with advises("x @ decode(data) is the other product"):
        q8codec.matmul(X[:8], tensors["Q8_0"])
    assert np.allclose(X[:8] @ q8codec.decode(tensors["Q8_0"]), X[:8] @ WEIGHT, atol=0.1)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
def test_encoding_what_is_packed_already(tensors, name):
    with advises("decode(x) gives the"):
        q8codec.encode(tensors[name].raw)
    assert q8codec.encode(q8codec.decode(tensors[name].raw)).shape == (8, 68)
