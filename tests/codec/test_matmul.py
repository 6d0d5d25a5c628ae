"""`matmul`: shapes, layouts, tensors and refusals. test_kernels.py has the arithmetic."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from q8codec import DataError, FileError, blocks, decode, encode, matmul, open_gguf
from q8codec.codec.matmul import multiply_run
from support import TINY, TINY_Q8, normal

PACKED = encode(normal(50, 96, seed=1))


def assert_is_the_product(x, packed, **options):
    result = matmul(x, packed, **options)
    expected = np.asarray(x).astype(float) @ decode(packed).T
    assert (result.shape, result.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(result, expected, atol=1e-5 * np.abs(expected).max(initial=0))


@pytest.mark.parametrize("leading", [(), (1,), (2,), (3,), (129,), (2, 3), (0,), (4, 0)])
@pytest.mark.parametrize("rows", [slice(None), slice(1), slice(0), 7])
def test_shapes_are_those_of_numpy(leading, rows):
    assert_is_the_product(normal(*leading, 96), PACKED[rows])


def test_rows_of_no_values_give_zeros():
    assert matmul(np.ones((2, 0)), np.ones((3, 0), np.uint8)).tolist() == [[0] * 3] * 2


@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8", "i1", np.longdouble, ml_dtypes.bfloat16])
@pytest.mark.parametrize("vectors", [1, 5])
def test_vectors_of_any_type(dtype, vectors):
    assert_is_the_product((normal(vectors, 96) * 9).astype(dtype), PACKED)


def test_any_memory_layout():
    x, packed = normal(300, 2048), encode(normal(1300, 2048, seed=1))
    assert_is_the_product(np.asfortranarray(x)[::-1], packed[::2])
    assert_is_the_product(x[:2, 32:], packed[::-1, 34:])
    assert_is_the_product(x[0].tolist(), blocks(packed))
    assert_is_the_product(x[0], packed[0].tobytes())


@pytest.mark.parametrize("vectors", [1, 2, 9, 257])
def test_the_result_does_not_depend_on_threads(vectors):
    x, packed = normal(vectors, 160), encode(normal(1001, 160, seed=1))
    for threads in (2, 7):
        np.testing.assert_array_equal(
            matmul(x, packed, threads=threads), matmul(x, packed, threads=1)
        )


@pytest.mark.parametrize("dtype", ["f4", "f2", "f8"])
def test_little_is_allocated_beside_the_result(dtype):
    x, packed = normal(600, 4096, dtype=dtype), encode(normal(64, 4096))
    many = np.broadcast_to(packed[0], (4000, packed.shape[1]))
    matmul(x[:3], packed), matmul(x[0], packed)
    tracemalloc.start()
    matmul(x, packed, threads=1), matmul(x[0], many, threads=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 << 20


@pytest.mark.parametrize("vectors", [1, 6, 16])
@pytest.mark.parametrize("scale", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_scale_that_is_not_finite_is_refused_even_where_x_is_zero(vectors, scale, threads):
    packed = np.tile(PACKED, (4, 1))
    blocks(packed)["scale"][[150, 199], 2] = scale
    blocks(packed)["codes"][150] = 0
    with pytest.raises(DataError, match=r"block 452 \(at byte 15368\)"):
        matmul(np.zeros((vectors, 96), "f4"), packed, threads=threads)


@pytest.mark.parametrize("vectors", [2, 6, 16])
def test_nan_in_a_vector_spoils_only_its_own_results(vectors):
    x = normal(vectors, 96)
    x[0, 5] = np.nan
    result = matmul(x, PACKED)
    assert np.isnan(result[0]).all()
    np.testing.assert_allclose(result[1:], x[1:] @ decode(PACKED).T, atol=1e-4)


def test_a_huge_vector_overflows_only_if_the_product_does():
    assert_is_the_product(np.full(32, 1e38, "f4"), encode(np.full((5, 32), 1e-3)))


def test_a_tensor_in_a_file():
    x = normal(3, 64)
    with open_gguf(TINY_Q8) as model, open_gguf(TINY) as floats:
        tensor = model.tensors["output.weight"]
        np.testing.assert_array_equal(matmul(x, tensor), matmul(x, tensor.raw.copy()))
        with pytest.raises(DataError, match=r"tensor 'output\.weight': data is F16, not Q8_0"):
            matmul(x, floats.tensors["output.weight"])
    with pytest.raises(FileError):
        matmul(x, tensor)


def test_swapped_arguments_are_named():
    with open_gguf(TINY_Q8) as model:
        for rows in (PACKED, PACKED.tobytes(), blocks(PACKED), model.tensors["output.weight"]):
            for x in (normal(96), normal(96, 2), [0.5] * 96):
                with pytest.raises(DataError, match="arguments are swapped"):
                    matmul(rows, x)


@pytest.mark.parametrize("vectors", range(1, 18))
def test_any_number_of_vectors_has_float32s_accuracy(vectors):
    x, packed = normal(vectors, 2048), encode(normal(37, 2048, seed=1))
    exact = x.astype(float) @ decode(packed).T
    assert np.linalg.norm(matmul(x, packed) - exact) < 4e-7 * np.linalg.norm(exact)


def test_out_is_filled_and_returned():
    x, out = normal(4, 96), np.empty((4, 50), "f4")
    assert matmul(x, PACKED, out=out) is out
    np.testing.assert_array_equal(out, matmul(x, PACKED))


@pytest.mark.parametrize(
    ("x", "data", "out", "message"),
    [
        (normal(64), PACKED, None, r"shape \(64,\), but the rows of data have 96 values$"),
        (normal(90), PACKED, None, "pad x with zeros"),
        (normal(96), PACKED.tobytes(), None, "reshape them"),
        (1.0, PACKED, None, r"x has shape \(\)"),
        (normal(96), PACKED[None], None, "must be one matrix"),
        (normal(96), PACKED[:, :-1], None, "not a multiple of a block's 34"),
        (normal(96), normal(50, 96), None, "must be packed bytes"),
        (PACKED, PACKED, None, "uint8"),
        (normal(4, 96), PACKED, np.empty((50, 4), "f4"), r"out has shape \(50, 4\)"),
        (normal(4, 96), PACKED, np.empty((4, 50)), "must be float32"),
        (normal(96), PACKED, PACKED.reshape(-1)[:200].view("f4"), "overlaps"),
    ],
    ids=range(11),
)
def test_refusals(x, data, out, message):
    with pytest.raises(DataError, match=message):
        matmul(x, data, out=out)


@pytest.mark.parametrize(
    ("x", "out"),
    [
        (normal(2, 96), np.empty((2, 49), "f4")),
        (normal(2, 96), np.empty((1, 50), "f4")),
        (normal(2, 96), np.empty((50, 2), "f4").T),
        (normal(2, 95), np.empty((2, 50), "f4")),
        (normal(129, 96), np.empty((129, 50), "f4")),
    ],
)
def test_wrong_buffers_never_reach_a_kernel(x, out):
    with pytest.raises(ValueError, match="kernel"):
        multiply_run(x, PACKED, out, 0)


@pytest.mark.torch
def test_pytorch_tensors():
    import torch

    x, out = torch.from_numpy(normal(2, 3, 96)).bfloat16(), torch.empty(2, 3, 50)
    assert matmul(x, torch.from_numpy(PACKED), out=out) is out
    torch.testing.assert_close(out, x.float() @ torch.from_numpy(decode(PACKED)).T)
