"""Arrays that cannot be written safely, and stores that earlier commits wrote."""

import ast
import json
import pickle
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr
from zarr.codecs import ShardingCodec, TransposeCodec, ZstdCodec
from zarr.codecs.numcodecs import BitRound
from zarr.storage import MemoryStore, WrapperStore

import zarr
from q8codec import DataError
from q8codec.zarr import Q8Codec, surroundings
from support import ROOT, normal, python
from zarr_support import PIPELINES, create, despite_zarrs_advice, finish_writes, through_q8_0

pytestmark = despite_zarrs_advice

STORES = ROOT / "fixtures/zarr"
SHARDS = ShardingCodec(chunk_shape=(2, 32), codecs=[Q8Codec()])
CONSTRUCTOR = surroundings.ArrayV3Metadata.__init__.__code__
SWAP = TransposeCodec(order=(1, 0))
HIDDEN = {
    "a compressor around shards": lambda: {"serializer": SHARDS},
    "a transpose around shards": lambda: {
        "serializer": ShardingCodec(chunk_shape=(32, 32), codecs=[Q8Codec()]),
        "filters": [SWAP],
        "compressors": None,
    },
    "a compressor between shards": lambda: {"serializer": SHARDS, "shards": (64, 64)},
    "a filter": lambda: {"filters": [BitRound(keepbits=20)]},
    "a filter in shards": lambda: {"filters": [SWAP, BitRound(keepbits=20)], "shards": (64, 64)},
}


@pytest.mark.parametrize("layout", HIDDEN)
def test_a_layout_that_hides_the_selection_is_not_written(tmp_path, layout):
    array = create(tmp_path, (64, 64), (64, 64), **HIDDEN[layout]())
    words = "filter BitRound" if "filter" in layout else "around a ShardingCodec"
    for handle in (array, zarr.open_array(tmp_path), pickle.loads(pickle.dumps(array))):
        with pytest.raises(DataError, match=words):
            handle[3] = 1
    assert not array[:].any()


def test_a_codec_from_a_read_only_array_serves_another():
    codec = create({}, (8, 2), (8, 2)).serializer
    for shards in (None, (8, 32)):
        array = create({}, (8, 32), (8, 32), serializer=codec, shards=shards)
        array[:] = 127
        assert (array[:] == 127).all()


def test_compressors_inside_shards_hide_nothing():
    serializer = ShardingCodec(chunk_shape=(2, 32), codecs=[Q8Codec(), ZstdCodec()])
    array = create({}, (4, 64), (4, 64), serializer=serializer, compressors=None)
    array[:] = 127
    assert (array[:] == 127).all()


class AsyncOnlyStore(WrapperStore):
    _supports_sync_io = False


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_pipeline_that_encodes_whole_shards_is_refused(pipeline, is_nested):
    store = MemoryStore() if is_nested else AsyncOnlyStore(MemoryStore())
    options = {"serializer": SHARDS, "compressors": None} if is_nested else {}
    words = "BatchedCodecPipeline" if "Fused" in pipeline else "whole rows"
    with zarr.config.set({"codec_pipeline.path": PIPELINES[0]}):
        create(store, (4, 64), (4, 64), shards=(4, 64), **options)[:] = 127
    with zarr.config.set({"codec_pipeline.path": pipeline}):
        array = zarr.open_array(store)
        with pytest.raises(DataError, match=words):
            array[0, 0] = 1e6
        assert (array[:] == 127).all()


class OtherMetadata:
    def __init__(self):
        pass


@pytest.mark.parametrize("options", [{}, {"shards": (8, 64)}])
@pytest.mark.parametrize(
    ("name", "stand_in"),
    [
        ("ArrayV3Metadata", OtherMetadata),  # its constructor is not among the callers
        ("_callers", lambda: [SimpleNamespace(f_code=CONSTRUCTOR, f_locals={"renamed": 1})]),
    ],
)
def test_a_zarr_that_hides_its_metadata_only_reads(tmp_path, monkeypatch, options, name, stand_in):
    create(tmp_path / "old", (8, 64), (4, 64), **options)[:] = 127
    monkeypatch.setattr(surroundings, name, stand_in)
    old, new = zarr.open_array(tmp_path / "old"), create({}, (8, 64), (4, 64), **options)
    for array in (old, pickle.loads(pickle.dumps(old)), new):
        with pytest.raises(DataError, match="cannot see the array's codecs"):
            array[3] = 1
    assert (old[:] == 127).all()


@pytest.mark.parametrize(
    ("shape", "chunks", "options", "advice"),
    [
        ((100000, 3), "auto", {}, "shape=(3, 100000)"),
        ((2500, 4), (500, 32), {}, "rows of 4 would take 2.1 times"),
        ((500, 8, 3), (50, 8, 3), {}, "shape=(8, 3, 500), chunks=(8, 3, 64)"),
        ((5000, 3), (500, 32), {}, "rows of 3 would take 2.8 times"),
        ((200, 100), (16, 8), {}, "rows of 8 would take 1.1 times"),
        ((4, 64, 3), (4, 64, 3), {}, "shape=(4, 3, 64)"),
        ((32, 3), (32, 3), {}, "shape=(3, 32)"),
        ((64, 32), (16, 8), {}, "with chunks=(16, 32)"),
        ((64, 64), (16, 8), {"shards": (64, 64)}, "with chunks=(16, 32)"),
        ((64, 64), (4, 64), {"filters": [SWAP]}, "with chunks=(32, 64)"),
        ((64, 64), (4, 16), {"dtype": "f2"}, "1.1 times"),
        ((9, 4), (9, 4), {}, "with chunks=(9, 32)"),
    ],
)
def test_rows_too_short_to_gain_are_refused_with_a_layout_that_works(
    shape, chunks, options, advice
):
    with pytest.raises(DataError, match=re.escape(advice)) as caught:
        create({}, shape, chunks, **options)[:] = 1
    finish_writes()
    advised = re.findall(r"(shape|chunks)=(\(.*?\))", str(caught.value))
    layout = {"shape": shape} | {name: ast.literal_eval(sides) for name, sides in advised}
    array = create({}, **layout, **options)
    array[:] = 127
    assert (array[:] == 127).all()


def test_an_empty_axis_is_advised_as_the_long_one():
    with pytest.raises(DataError, match=re.escape("shape=(3, 0), chunks=(3, 128)")):
        create({}, (0, 3), (100, 3)).append(np.ones((5, 3)))


@pytest.mark.parametrize(
    ("shape", "chunks", "dtype"),
    [((9, 9), (9, 9), "f4"), ((9, 17), (9, 17), "f2"), ((2499, 4), (2499, 32), "f4")],
)
def test_the_shortest_rows_that_are_written(shape, chunks, dtype):
    array = create({}, shape, chunks, dtype)
    array[:] = 127
    assert (array[:] == 127).all()


@pytest.mark.parametrize("shape", [(4, 4, 32), ()])
def test_chunks_of_the_wrong_rank_get_a_clear_error(shape):
    metadata = create({}, (4, 32), (4, 32)).metadata.to_dict() | {"shape": shape}
    with pytest.raises(ValueError, match=r"same number of dimensions|no dimensions"):
        zarr.Array.from_dict(zarr.storage.StorePath(MemoryStore()), metadata)


def to_zarr(values, store, **encoding):
    encoding = {"serializer": Q8Codec(), "fill_value": 0, "chunks": (4, 64)} | encoding
    dataset = xr.Dataset({"v": (("time", "x"), values)})
    dataset.to_zarr(store, encoding={"v": encoding}, consolidated=False)
    return dataset


@pytest.mark.parametrize("options", [{}, {"shards": (8, 64)}])
def test_xarray_writes_appends_and_fills_regions(tmp_path, options):
    x = normal(6, 64)
    dataset = to_zarr(x, tmp_path, **options)
    dataset.to_zarr(tmp_path, append_dim="time", consolidated=False)
    dataset.to_zarr(tmp_path, region={"time": slice(1, 7)}, consolidated=False)
    expected = through_q8_0(np.vstack([x[:1], x, x[1:]]))
    np.testing.assert_array_equal(xr.open_zarr(tmp_path, consolidated=False).v, expected)


@pytest.mark.parametrize("options", [{}, {"shards": (8, 64)}])
@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ({"_FillValue": -9999}, "_FillValue marks missing values with -9999"),
        ({"_FillValue": 0}, "_FillValue marks missing values with 0"),
        ({"missing_value": 1e5}, "missing_value marks missing values with 100000"),
        ({"fill_value": None}, '"fill_value": 0'),
        ({}, "NaN at index"),
    ],
)
def test_xarrays_missing_values_never_spoil_real_ones(tmp_path, options, encoding, words):
    x = normal(4, 64)
    x[1, 2] = np.nan
    with pytest.raises(DataError, match=words):
        to_zarr(x, tmp_path, **options, **encoding)


@pytest.mark.parametrize("marker", ["NaN", "none", "AAAA", None, {}, [], ["NaN"]])
def test_an_attribute_that_names_no_number_is_no_marker(marker):
    array = create({}, (32,), (32,), attributes={"missing_value": marker})
    array[:] = 127
    assert (array[:] == 127).all()


@pytest.mark.parametrize("markers", [[-9999], ["NaN", -9999.0], (-9999, -8888)])
def test_a_list_of_markers_is_refused_like_one(markers):
    array = create({}, (32,), (32,), attributes={"missing_value": markers})
    with pytest.raises(DataError, match="missing values with -9999"):
        array[:] = 127


@pytest.mark.parametrize("commit", ["57dbe27", "09c2df3"])
def test_stores_of_earlier_commits_open_unchanged(tmp_path, commit):
    shutil.unpack_archive(STORES / f"{commit}.zip", tmp_path)
    group, read_only = zarr.open_group(tmp_path), set()
    names = [name for name in group.array_keys() if not name.endswith(".read")]
    for name in names:
        array, expected = group[name], group[f"{name}.read"][:]
        np.testing.assert_array_equal(array[:], expected, strict=True)
        row = np.s_[:, 0] if name == "transposed" else np.s_[0]
        try:
            array[row] = 127
            expected[row] = 127
        except DataError:
            finish_writes()
            read_only.add(name)
        np.testing.assert_array_equal(array[:], expected, strict=True)
    assert len(names) == 9
    assert read_only == {"compressed-shards", "filtered", "narrow", "marked"}


def test_version_1_opens_through_the_entry_point():
    code = "import sys, zarr; print(zarr.open_array(sys.argv[1], mode='r')[:].tobytes().hex())"
    golden = np.fromfile(ROOT / "fixtures/codec/float32.decoded", "f4")
    assert python(code, STORES / "version-1").strip() == golden[640:960].tobytes().hex()


def open_with_entry(folder, change):
    path = shutil.copytree(STORES / "version-1", folder / "store") / "zarr.json"
    metadata = json.loads(path.read_text())
    metadata["codecs"][0] |= change
    path.write_text(json.dumps(metadata))
    return zarr.open_array(path.parent)


@pytest.mark.parametrize("flag", [True, False])
def test_an_entry_may_say_whether_it_must_be_understood(tmp_path, flag):
    array = open_with_entry(tmp_path, {"must_understand": flag})
    np.testing.assert_array_equal(array[:], zarr.open_array(STORES / "version-1", mode="r")[:])


@pytest.mark.parametrize(
    "change",
    [{"configuration": {"version": 2}}, {"configuration": {"version": 1, "block": 16}}, {"a": 1}],
)
def test_an_entry_that_we_do_not_know_is_refused(tmp_path, change):
    with pytest.raises(DataError, match="cannot read the codec"):
        open_with_entry(tmp_path, change)
