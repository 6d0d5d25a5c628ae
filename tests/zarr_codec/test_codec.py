from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

import zarr
from q8codec import DataError, encode
from q8codec.zarr import Q8Codec
from support import DASK_CLUSTER, normal
from zarr_support import create, through_q8_0

OPTIONS = [
    {},
    {"compressors": None},
    {"shards": (8, 128)},
    {"shards": (8, 128), "compressors": None},
]


def test_a_chunk_is_plain_blocks(tmp_path):
    x = normal(600, 1000)
    create(tmp_path, x.shape, x.shape, compressors=None)[:] = x
    assert (tmp_path / "c/0/0").read_bytes() == encode(x, pad=True).tobytes()


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_edge_chunks_odd_rows_and_shards(tmp_path, options, dtype):
    x = normal(11, 150, dtype=dtype)
    create(tmp_path, x.shape, (4, 64), dtype, **options)[:] = x
    array, expected = zarr.open_array(tmp_path), through_q8_0(x).astype(dtype)
    np.testing.assert_array_equal(array[:], expected, strict=True)
    np.testing.assert_array_equal(array[3:9, 60:70], expected[3:9, 60:70])


@pytest.mark.parametrize(("dtype", "value"), [("f2", 65504), ("f4", 127 * 1024)])
def test_only_float16_saturates(dtype, value):
    array = create({}, (32,), (32,), dtype)
    array[:] = value
    assert (array[:] == value).all()


def test_zarr_is_told_the_size_of_a_padded_chunk():
    assert Q8Codec().compute_encoded_size(0, SimpleNamespace(shape=(3, 40))) == 3 * 68


@pytest.mark.parametrize("shards", [None, (64,)])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "i4"}, "not int32"),
        ({"dtype": "c8"}, "not complex64"),
        ({"fill_value": np.nan}, "fill_value=0"),
        ({"fill_value": -9999}, "fill_value=0"),
    ],
)
def test_an_array_that_it_cannot_hold_is_refused_when_created(options, words, shards):
    with pytest.raises(DataError, match=words):
        create({}, (64,), (32,), shards=shards, **options)


def test_nan_is_refused_and_the_chunk_is_kept():
    array = create({}, (64,), (64,))
    array[:] = 127
    with pytest.raises(DataError, match="NaN at index 5"):
        array[:32] = np.where(np.arange(32) == 5, np.nan, 1)
    assert (array[:] == 127).all()


def test_a_scalar_array_is_refused():
    with pytest.raises(DataError, match="no dimensions"):
        create({}, (), ())


@pytest.mark.parametrize("options", OPTIONS)
def test_an_arrays_codec_equals_a_new_one(options):
    codec = create({}, (8, 128), (4, 64), **options).serializer
    assert (codec, hash(codec), repr(codec)) == (Q8Codec(), hash(Q8Codec()), "Q8Codec()")
    assert codec != zarr.codecs.BytesCodec()


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@DASK_CLUSTER
def test_dask_with_two_worker_processes(tmp_path):
    x = normal(1000, 100)
    array = create(tmp_path, x.shape, (128, 100))
    read_only = create(tmp_path / "marked", x.shape, (8, 100), shards=(128, 100))
    read_only.attrs["missing_value"] = -9999
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )
    with cluster, Client(cluster):
        with pytest.raises(DataError, match="missing_value"):
            da.store(da.from_array(x, chunks=x.shape), read_only, lock=False)
        da.store(da.from_array(x, chunks=array.chunks), array, lock=False)
        np.testing.assert_array_equal(da.from_zarr(str(tmp_path)).compute(), through_q8_0(x))


def test_dask_pieces_that_split_a_block_are_refused():
    x, array = normal(8, 64), create({}, (8, 64), (8, 64))
    with pytest.raises(DataError, match="whole rows"):
        da.store(da.from_array(x, chunks=(8, 16)), array, scheduler="synchronous")
    da.store(da.from_array(x, chunks=(3, 64)), array, scheduler="synchronous")
    np.testing.assert_array_equal(array[:], through_q8_0(x))
