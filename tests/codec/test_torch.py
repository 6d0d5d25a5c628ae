import numpy as np
import pytest

from q8codec import DataError, check, decode, encode
from support import normal

pytestmark = pytest.mark.torch


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "float64"])
def test_cpu_tensors_and_parameters(torch, name):
    tensor = torch.from_numpy(normal(64, 96)).to(getattr(torch, name))
    for x in (tensor, torch.nn.Parameter(tensor), tensor.T, tensor[::2]):
        packed = encode(x)
        np.testing.assert_array_equal(packed, encode(x.detach().float().numpy()))
        assert check(x, torch.from_numpy(packed)).exact


def test_decoding_into_a_tensor(torch):
    packed, out = encode(normal(2, 64)), torch.empty(2, 64, dtype=torch.bfloat16)
    assert decode(packed, dtype=torch.bfloat16, out=out) is out
    assert torch.equal(out, torch.from_numpy(decode(packed)).bfloat16())


def test_tensors_that_numpy_cannot_view(torch):
    with pytest.raises(DataError, match=r"on the meta device; pass x.cpu\(\)"):
        encode(torch.empty(32, device="meta"))
    with pytest.raises(DataError, match="cannot view"):
        encode(torch.ones(32).to(torch.float8_e4m3fn))


def test_set_flush_denormal(torch):
    x = np.ldexp(normal(20, 32), np.arange(20)[:, None] - 130)
    expected = encode(x).tobytes()
    assert torch.set_flush_denormal(True)
    try:
        assert encode(x).tobytes() == expected
    finally:
        torch.set_flush_denormal(False)


def test_an_out_that_would_be_left_unfilled_is_refused(torch):
    negated = torch._neg_view(torch.zeros(64))
    with pytest.raises(DataError, match="negates"):
        decode(encode(normal(64)), out=negated)
    assert np.array_equal(encode(torch._neg_view(torch.ones(32))), encode(-np.ones(32)))


def test_a_parameter_is_never_changed_behind_autograds_back(torch):
    packed, weight = encode(normal(64)), torch.nn.Parameter(torch.ones(64))
    with pytest.raises(DataError, match="no_grad"):
        decode(packed, out=weight)
    for out in (weight, weight.detach()):
        loss = (weight * weight).sum()
        with torch.no_grad():
            decode(packed, out=out)
        assert np.array_equal(weight.detach(), decode(packed))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        assert np.array_equal(decode(packed, out=torch.empty(64)), decode(packed))
