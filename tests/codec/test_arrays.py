"""What `encode` and `decode` take, and what they refuse."""

import array
import re
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from q8codec import DataError, blocks, check, decode, encode, error_bound
from q8codec.codec import pieces
from support import block_bytes, normal, python

BF16 = ml_dtypes.bfloat16
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def unaligned(x):
    copy = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ..., ::-1].copy()[::-1, ..., ::-1],
    "strided": lambda x: x.repeat(2, axis=-1)[..., ::2],
    "last two swapped": lambda x: x.swapaxes(-1, -2).copy().swapaxes(-1, -2),
    "unaligned": unaligned,
    "read-only": read_only,
}


@pytest.mark.parametrize("shape", [(32,), (3, 64), (2, 3, 96)])
def test_shapes_and_values_are_gguf_pys(shape):
    x = normal(*shape)
    packed = gguf.quants.quantize(x, Q8_0)
    np.testing.assert_array_equal(encode(x), packed, strict=True)
    np.testing.assert_array_equal(decode(packed), gguf.quants.dequantize(packed, Q8_0), strict=True)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", ["f4", "f2", "f8", BF16, ">f4", ">f2", ">f8", "i1", ">i8", "g"])
@pytest.mark.parametrize("shape", [(3, 64), (2, 75, 96)])
def test_any_memory_order_and_dtype(layout, dtype, shape):
    x = (normal(*shape) * 20).astype(dtype)
    expected = encode(x.astype("f4"))
    np.testing.assert_array_equal(encode(layout(x)), expected)
    assert check(layout(x), layout(expected)) == check(x, expected)
    np.testing.assert_array_equal(decode(layout(expected)), decode(expected))


@given(
    st.lists(st.integers(1, 70), min_size=2, max_size=3),
    st.sampled_from(list(LAYOUTS)),
    st.integers(1, 3),
    st.integers(34, 3000),
)
def test_bytes_do_not_depend_on_threads_or_where_ranges_fall(shape, layout, threads, step):
    x = normal(*shape)
    filled = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -shape[-1] % 32)])
    expected = encode(filled)
    values = decode(expected)[..., : shape[-1]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "_STAGED_ITEMS", step)
        patch.setattr(pieces, "_DIRECT_ITEMS", step)
        np.testing.assert_array_equal(
            encode(LAYOUTS[layout](x), pad=True, threads=threads), expected
        )
        np.testing.assert_array_equal(
            decode(LAYOUTS[layout](expected), shape, threads=threads), values
        )
        assert check(x, expected, threads=threads).exact


@pytest.mark.parametrize("shape", [(17, 20_001), (130, 3, 100), (2, 150, 2, 64)])
def test_wide_or_deep_column_major_arrays(shape):
    x = np.moveaxis(
        np.asfortranarray(np.moveaxis(normal(*shape), len(shape) // 4, 0)), 0, len(shape) // 4
    )
    assert pieces.column_boxes(x, 32)
    np.testing.assert_array_equal(encode(x, pad=True, threads=2), encode(x.copy(), pad=True))
    first = np.unravel_index(x.shape[-1] * 2 - 1, shape)
    x[first] = x[(-1,) * (x.ndim - 1) + (0,)] = np.nan
    with pytest.raises(DataError, match=re.escape(str(tuple(map(int, first))))):
        encode(x, pad=True)


@pytest.mark.parametrize("shape", [(2, 70, 4100), (3, 3000, 100), (2, 1, 5, 40, 2100)])
@pytest.mark.parametrize("part", [np.s_[...], np.s_[..., 1:, :]], ids=["whole", "part"])
def test_a_fortran_array_with_a_short_first_axis_is_cut_into_matrices(shape, part):
    x = np.asfortranarray(normal(*shape))[part]
    first, *_ = pieces.column_boxes(x, 32)
    matrix = x[first].transpose(pieces.rows_as_stored(x)).reshape(-1, first[-1].stop)
    assert len(matrix) > 100
    assert np.shares_memory(matrix, x)
    packed = encode(x.copy(), pad=True)
    np.testing.assert_array_equal(encode(x, pad=True, threads=2), packed)
    assert check(x, packed).exact  # which reads it in pieces, not boxes


def test_lists_maps_and_broadcasts(tmp_path):
    x = normal(2, 64)
    np.save(tmp_path / "x.npy", x)
    for same in (x.tolist(), np.load(tmp_path / "x.npy", mmap_mode="r"), np.ma.array(x)):
        np.testing.assert_array_equal(encode(same), encode(x))
    np.testing.assert_array_equal(encode(np.broadcast_to(x[0], (3, 64))), encode(x[[0, 0, 0]]))


def test_a_large_bfloat16_never_passes_through_fp16():
    assert decode(encode(np.full(32, 1e5, BF16)))[0] == pytest.approx(1e5, rel=0.01)


@pytest.mark.parametrize("shape", [(0,), (0, 64), (3, 0), (0, 5)])
def test_empty_arrays(shape):
    packed = encode(np.empty(shape), pad=True, threads=2)
    assert decode(packed, shape).shape == shape
    assert check(np.empty(shape), packed).worst_block is None
    assert error_bound(packed).size == blocks(packed).size == 0


@pytest.mark.parametrize(
    "make", [lambda x: x, np.asfortranarray, lambda x: x.astype(BF16), lambda x: x[:, :-1]]
)
def test_extra_memory_is_a_few_mib(make):
    x = make(np.ones((4096, 2048), "f4"))
    out = encode(x, pad=True)
    back = decode(out, x.shape)
    check(x, out)
    tracemalloc.start()
    encode(x, out=out, pad=True, threads=2)
    decode(out, x.shape, out=back, threads=2)
    check(x, out, threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 << 20


@pytest.mark.parametrize("method", ["reference", "refined"])
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("value", "dtype", "words"),
    [
        (np.nan, "f2", "NaN"),
        (np.inf, BF16, "infinity"),
        (-np.inf, ">f4", "-infinity"),
        (8_321_040, "f4", "8321040"),
        (8_321_039.9, "f8", "8321039.9"),
        (1e300, "f8", r"1e\+300"),
        (2**40, "i8", r"1.099\S+"),
    ],
)
def test_the_first_bad_value_is_named(value, dtype, words, threads, method):
    x = np.zeros((700, 3000), dtype)
    x[400, 2999] = x[401, 0] = x[699, 5] = value
    out = np.zeros((700, 94 * 34), np.uint8)
    with pytest.raises(DataError, match=rf"cannot encode {words} at index \(400, 2999\)"):
        encode(x, out=out, pad=True, threads=threads, method=method)
    assert np.isfinite(blocks(out)["scale"]).all()


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (np.zeros((64, 172)), "rows of 172 values.*pad=True"),
        (np.zeros(32, "u1"), "uint8.*decode"),
        (np.zeros(32, "u2"), "uint16.*bfloat16"),
        (np.zeros(32, "c8"), "complex64"),
        (np.zeros(32, object), "object"),
        (np.zeros(32, bool), "bool"),
        (np.zeros(32, ml_dtypes.float8_e4m3fn), "float8"),
        (np.ma.masked_equal(np.arange(32.0), 3), "masked"),
        ([[1.0], [1.0, 2.0]], "not an array of numbers"),
        (1.5, "single number"),
        (None, "object"),
        (b"x" * 32, "S32"),
    ],
)
def test_encode_refuses(x, words):
    with pytest.raises(DataError, match=words):
        encode(x)


@pytest.mark.parametrize(
    "options", [{"threads": 0}, {"threads": 10**8}, {"threads": 1.5}, {"method": "best"}]
)
def test_bad_options(options):
    with pytest.raises(DataError, match=next(iter(options))):
        encode(normal(32), **options)


def test_decode_takes_any_buffer():
    packed = encode(normal(4, 64))
    flat, data = decode(packed).ravel(), packed.tobytes()
    for buffer in (data, bytearray(data), memoryview(data), array.array("H", data)):
        np.testing.assert_array_equal(decode(buffer), flat, strict=True)
    for shaped in (blocks(packed), packed.view("i1"), memoryview(packed)):
        np.testing.assert_array_equal(decode(shaped), flat.reshape(4, 64), strict=True)
    for asked, shape in [
        ((-1, 64), (4, 64)),
        ((2, -1), (2, 128)),
        (250, (250,)),
        ((-1, 33), (4, 33)),
    ]:
        assert decode(data, asked).shape == shape


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"data": bytes(35)}, "35 bytes.*1 are left over"),
        ({"data": np.zeros((2, 17), "u1")}, "a row of the data is 17 bytes"),
        ({"data": np.zeros(34, "f4")}, "float32"),
        ({"data": np.array([0] * 34)}, r"int64; astype\(np.uint8\)"),
        ({"data": "text"}, "not str"),
        ({"data": bytes(68), "shape": (3, 32)}, "needs 102 bytes.*is 68"),
        ({"data": bytes(68), "shape": (-1, -1)}, "shape must be"),
        ({"data": bytes(68), "shape": (2.0, 32)}, "shape must be"),
        ({"data": b"", "shape": (0, 1 << 70)}, "shape"),
        ({"data": bytes(68), "dtype": "i1"}, "dtype must be"),
        ({"data": bytes(68), "dtype": ">f4"}, "dtype must be"),
        (
            {"data": block_bytes([0, 0, 0x7C00, 0x7E00], 0)},
            r"block 2 \(at byte 68\) has the scale inf",
        ),
        ({"data": block_bytes([0, 0xFE00], 1), "dtype": BF16}, "block 1 .* nan"),
        ({"data": block_bytes([0, 0x7000], -8), "dtype": "f2"}, "block 1 holds -65536.*float16"),
    ],
)
def test_decode_refuses(arguments, words):
    with pytest.raises(DataError, match=words):
        decode(**arguments)


def test_out_is_filled_and_returned():
    x = normal(2, 64)
    for out in (np.empty((2, 68), "u1"), np.empty(136, "u1"), bytearray(136)):
        assert encode(x, out=out) is out
        assert bytes(out) == encode(x).tobytes()
    out = np.empty((2, 64), BF16)
    assert decode(encode(x), dtype="bfloat16", out=out) is out
    np.testing.assert_array_equal(out, decode(encode(x)).astype(BF16))


@pytest.mark.parametrize("make", [np.empty_like, unaligned])
@pytest.mark.parametrize("threads", [1, 3])
def test_an_out_larger_than_the_caches(make, threads):
    x = np.tile(normal(1003, 32, dtype="f2"), (1001, 1))
    packed = encode(x)
    assert np.array_equal(encode(x, out=make(np.zeros_like(packed)), threads=threads), packed)
    expected = decode(packed[:270_001])
    out = make(np.zeros_like(expected))
    assert np.array_equal(decode(packed[:270_001], out=out, threads=threads), expected)


@pytest.mark.parametrize(
    ("out", "words"),
    [
        (np.zeros(67, "u1"), "67 items"),
        (np.zeros(68, "i1"), "int8"),
        (np.zeros(136, "u1")[::2], "contiguous"),
        (bytes(68), "read-only"),
        ([0] * 68, "not list"),
    ],
)
def test_a_wrong_out_is_refused_untouched(out, words):
    with pytest.raises(DataError, match=words):
        encode(normal(64), out=out)
    assert not any(out)


def test_out_may_not_overlap_or_mismatch_dtype():
    x = normal(64)
    with pytest.raises(DataError, match="overlaps"):
        encode(x, out=x.view("u1")[100:168])
    with pytest.raises(DataError, match="overlaps"):
        decode(x.view("u1")[:68], out=x)
    with pytest.raises(DataError, match="out is float16, but must be float32"):
        decode(encode(x), dtype="f32", out=np.empty(64, "f2"))


def test_blocks_is_a_view():
    packed = encode(normal(2, 64))
    view = blocks(packed)
    view["codes"][1, 0, 3] = -128
    assert (view.shape, packed[1, 5]) == ((2, 2), 128)
    with pytest.raises(DataError, match="side by side"):
        blocks(np.asfortranarray(packed))


def test_no_heavy_library_is_imported():
    code = "import q8codec, sys; q8codec.decode(q8codec.encode([1.0] * 32)); print(*sys.modules)"
    assert not {"ml_dtypes", "torch", "rich", "click", "zarr"} & set(python(code).split())
