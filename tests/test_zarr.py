import json
import shutil

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

import zarr
from q8codec import DataError, decode, encode
from q8codec.zarr import Q8Codec
from support import ROOT, normal, python

STORE = ROOT / "fixtures/zarr/version-1"
OPTIONS = [
    {},
    {"compressors": None},
    {"shards": (8, 128)},
    {"shards": (8, 128), "compressors": None},
]


def create(store, shape, chunks, dtype="f4", **options):
    return zarr.create_array(
        store, shape=shape, chunks=chunks, dtype=dtype, serializer=Q8Codec(), **options
    )


def through_q8_0(x):
    return decode(encode(x, pad=True), x.shape)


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


def test_the_largest_float16_reads_back():
    array = create({}, (32,), (32,), "f2")
    array[:] = 65504
    assert (array[:] == 65504).all()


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
        array[5] = np.nan
    assert (array[:] == 127).all()


@pytest.mark.parametrize("options", OPTIONS)
def test_writing_rows_changes_no_other_row(options):
    x, array = (
        normal(8, 128) * np.logspace(-7, 3, 8, dtype="f4")[:, None],
        create({}, (8, 128), (4, 64), **options),
    )
    array[:] = x
    for seed in range(5):
        array[2] = x[2] = normal(128, seed=seed)
    np.testing.assert_array_equal(array[:], through_q8_0(x))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("dtype", "size"), [("f4", 1), ("f2", 1), ("f4", 1e-3)])
def test_writing_inside_a_block_does_not_make_its_neighbours_drift(options, dtype, size):
    x, array = normal(8, 128, dtype=dtype) * size, create({}, (8, 128), (4, 64), dtype, **options)
    array[:] = x
    # A slowly growing outlier is the worst case: each write would bring a new grid.
    outliers = np.linspace(4, 8, 60) * size
    for outlier in outliers:
        array[:, ::32] = outlier
    settled = array[:][:, 1:32]
    assert np.abs(settled - x[:, 1:32]).max() < 2 * 8 * size / 127
    for outlier in np.random.default_rng(0).permutation(outliers)[:30] * np.tile([1, 0.01], 15):
        array[:, ::32] = outlier
        assert np.abs(array[:, 0] - outlier).max() <= 8 * size / 127
    # Exactly still, unless a subnormal scale has lost a bit.
    np.testing.assert_allclose(array[:][:, 1:32], settled, rtol=0, atol=128 * 2.0**-24 * (size < 1))


def test_precision_returns_when_an_outlier_is_overwritten():
    array, x = create({}, (32,), (32,)), normal(32)
    array[:] = 1000
    for _ in range(2):
        for i, value in enumerate(x):
            array[i] = value
    assert np.abs(array[:] - x).max() < 2 * np.abs(x).max() / 127


def test_version_1_opens_through_the_entry_point():
    code = "import sys, zarr; print(zarr.open_array(sys.argv[1], mode='r')[:].tobytes().hex())"
    golden = np.fromfile(ROOT / "fixtures/codec/float32.decoded", "f4")
    assert python(code, STORE).strip() == golden[640:960].reshape(5, 64).tobytes().hex()


def test_a_later_version_is_refused(tmp_path):
    path = shutil.copytree(STORE, tmp_path / "store") / "zarr.json"
    metadata = json.loads(path.read_text())
    metadata["codecs"][0]["configuration"]["version"] = 2
    path.write_text(json.dumps(metadata))
    with pytest.raises(DataError, match="cannot read the codec"):
        zarr.open_array(path.parent)


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_dask_with_two_worker_processes(tmp_path):
    x = normal(1000, 100)
    array = create(tmp_path, x.shape, (128, 100))
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )
    with cluster, Client(cluster):
        da.store(da.from_array(x, chunks=array.chunks), array, lock=False)
        np.testing.assert_array_equal(da.from_zarr(str(tmp_path)).compute(), through_q8_0(x))
