"""`Model` and `Tensor` as Python objects: what they show, and how they travel."""

import copy
import multiprocessing
import os
import pickle
import shutil

import dask.array as da
import numpy as np
import pytest

import q8codec
from q8codec import FileError, encode, open_gguf, write_gguf
from support import MODELS, TINY_Q8, normal, raw_gguf, u32

NAME = "token_embd.weight"
COPIES = pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)


@pytest.fixture
def model(tmp_path):
    with open_gguf(shutil.copy(TINY_Q8, tmp_path / "m.gguf")) as opened:
        yield opened


def test_they_show_only_what_users_call(model):
    def public(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    assert public(model) == {"close", "metadata", "tensors"}
    assert public(model.tensors[NAME]) == {
        *("name", "shape", "ndim", "size", "type", "dtype", "nbytes", "raw", "decode"),
        *("offset", "path"),
    }


def test_a_tensors_bytes_are_at_its_offset_in_its_own_shard(tmp_path, monkeypatch):
    monkeypatch.chdir(MODELS)
    with open_gguf("split-q8-00002-of-00003.gguf") as model:
        monkeypatch.chdir(tmp_path)
        for tensor in model.tensors.values():
            stored = np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset)
            assert stored.tobytes() == tensor.raw.tobytes()
            twin = pickle.loads(pickle.dumps(tensor))
            assert (twin.path, twin.offset) == (tensor.path, tensor.offset)
        paths = {tensor.path for tensor in model.tensors.values()}
    assert paths == set(MODELS.glob("split-q8-*"))


def test_tensors_are_a_mapping(model):
    tensors = model.tensors
    assert tensors.get(NAME) == tensors[NAME] != tensors["output.weight"]
    assert (tensors.get("absent"), "absent" in tensors) == (None, False)
    assert len({*tensors.values(), *tensors.values()}) == len(tensors) == 19
    assert repr(tensors).startswith("<19 tensors: ['output.weight', ")


def test_a_tensor_acts_as_an_array(model):
    tensor = model.tensors[NAME]
    values = tensor.decode()
    assert (len(tensor), tensor.ndim, tensor.size, tensor.dtype) == (256, 2, 16384, np.float32)
    assert np.array_equal(np.asarray(tensor), values)
    assert np.asarray(tensor, np.float64).dtype == np.float64
    assert np.array_equal(encode(tensor), encode(values))
    assert np.array_equal(da.from_array(tensor, chunks=(100, 48)).compute(), values)
    with pytest.raises(ValueError, match="cannot be viewed"):
        tensor.__array__(copy=False)


def test_scalars_and_empty_tensors_are_true(tmp_path):
    write_gguf(tmp_path / "x.gguf", {"one": np.int32(7), "none": np.empty((0, 32), "f4")})
    with open_gguf(tmp_path / "x.gguf") as model:
        one, none = model.tensors.values()
        assert (bool(one), bool(none), len(none), np.asarray(one).item()) == (True, True, 0, 7)
        with pytest.raises(TypeError, match="no length"):
            len(one)


@COPIES
def test_copies_hold_the_same_model(model, copied, tmp_path, monkeypatch):
    model.metadata["llama.block_count"]
    twin, tensor, metadata = copied(model), copied(model.tensors[NAME]), copied(model.metadata)
    assert (tensor.type, tensor.type.id, dict(metadata)) == ("Q8_0", 8, dict(model.metadata))
    assert np.array_equal(tensor[[1, 5]], model.tensors[NAME].decode()[[1, 5]])
    write_gguf(tmp_path / "again.gguf", copied(twin).tensors, metadata)
    assert (tmp_path / "again.gguf").read_bytes() == TINY_Q8.read_bytes()
    with pytest.raises(FileError, match="is the input"):
        write_gguf(tmp_path / "m.gguf", twin.tensors)
    twin.close()
    assert model.tensors[NAME].decode().any()
    with pytest.raises(FileError, match="closed"):
        twin.tensors[NAME].decode()


@COPIES
def test_big_endian_metadata_stays_so(tmp_path, copied):
    source = raw_gguf(tmp_path / "big.gguf", pairs=[("n", u32(5, ">"))], order=">")
    with open_gguf(source) as model:
        write_gguf(tmp_path / "again.gguf", {}, copied(model.metadata))
    assert (tmp_path / "again.gguf").read_bytes() == source.read_bytes()


def test_a_copy_finds_its_file_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(TINY_Q8.parent)
    with open_gguf(TINY_Q8.name) as model:
        monkeypatch.chdir(tmp_path)
        data, values = pickle.dumps(model.tensors[NAME]), model.tensors[NAME].decode()
    assert len(data) < 2000
    assert np.array_equal(pickle.loads(data).decode(), values)


def rewrite_in_place(path):
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))  # clocks are coarse


def replace_keeping_the_time(path):
    os.replace(shutil.copy2(path, path.with_suffix(".new")), path)


@pytest.mark.parametrize("change", [rewrite_in_place, replace_keeping_the_time, os.unlink])
def test_a_file_that_changed_is_an_error_when_the_copy_reads(model, tmp_path, change):
    data = pickle.dumps(model.tensors[NAME])
    model.close()
    change(tmp_path / "m.gguf")
    tensor = pickle.loads(data)
    for read in (tensor.decode, lambda: tensor.raw, lambda: tensor[0]):
        with pytest.raises(FileError, match=r"m\.gguf( has changed|: No such file)"):
            read()


def test_a_pool_takes_tensors_and_gives_back_errors(model, tmp_path):
    tensors = list(model.tensors.values())
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(np.sum, tensors) == [tensor.decode().sum() for tensor in tensors]
        rewrite_in_place(tmp_path / "m.gguf")
        with pytest.raises(FileError, match="has changed"):
            pool.map_async(np.sum, tensors).get(timeout=120)


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class OnAnotherDevice:
    def __dlpack__(self, **_):
        raise BufferError("the array is on a GPU")


def test_dlpack_arrays():
    x = normal(4, 64).T[:, :2].T
    packed = encode(OnlyDLPack(x))
    assert np.array_equal(packed, encode(x))
    assert np.array_equal(q8codec.decode(OnlyDLPack(packed)), q8codec.decode(packed))
    with pytest.raises(q8codec.DataError, match=r"DLPack.*on a GPU"):
        encode(OnAnotherDevice())


@pytest.mark.parametrize("read", [np.asarray, lambda tensor: tensor[3]])
def test_a_file_that_was_overwritten_while_open_is_not_read(model, tmp_path, read):
    path = tmp_path / "m.gguf"
    path.write_bytes(bytes(path.stat().st_size))
    os.utime(path, (1, 1))  # the clock may not have moved since the copy
    with pytest.raises(FileError, match="was changed while it was open"):
        read(model.tensors[NAME])


@pytest.mark.parametrize(
    "key", [..., (1, ...), (..., 5), (..., 1, slice(3, 9)), ([1, 0], ..., 2), (1, 2, ..., 3)]
)
def test_an_index_may_have_an_ellipsis(tmp_path, key):
    write_gguf(tmp_path / "m.gguf", {"x": encode(normal(2, 3, 32))})
    with open_gguf(tmp_path / "m.gguf") as model:
        tensor = model.tensors["x"]
        assert np.array_equal(tensor[key], tensor.decode()[key])
