"""safetensors, npy and npz, and files that are none of these."""

import gc
import gzip
import io
import json
import pickle
import sys
import warnings
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from q8codec import DamagedFileError, DataError, FileError, dequantize_model, open_gguf, write_gguf
from q8codec.files import fortran, tensor
from q8codec.files.opening import open_model
from q8codec.files.values import values_of
from support import TINY, entry, normal, raw_safetensors, symlink

X = normal(2, 64)


def contents(path):
    with open_model(path) as model:
        return {name: values_of(tensor) for name, tensor in model.tensors.items()}


def assert_holds(path, arrays):
    found = contents(path)
    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array.astype(found[name].dtype), strict=True)


def test_we_read_what_safetensors_writes(tmp_path):
    arrays = {str(t): X.astype(t) for t in ("f2", "f4", "f8", "i1", "i8", "?", ml_dtypes.bfloat16)}
    arrays |= {"é": X, "scalar": np.array(2, "f4"), "empty": np.zeros((0, 3), "f4")}
    save_file(arrays, tmp_path / "no-extension", {"note": "x"})
    assert_holds(tmp_path / "no-extension", arrays)


def test_an_unpadded_header_with_leading_space_and_an_identical_duplicate(tmp_path):
    one = json.dumps(entry("F32", [2, 64], 0, 512))
    assert_holds(
        raw_safetensors(tmp_path / "m", f' {{"t":{one},"t":{one}}}'.encode(), X.tobytes()), {"t": X}
    )


@pytest.mark.parametrize(
    ("header", "size", "words"),
    [
        ({"t": entry("F32", [4], 0, 16)}, 10, "truncated: tensor 't' lacks 6"),
        ({"t": entry("F32", [4], 0, 12)}, 12, "which is not F32"),
        ({"t": entry("F32", [1], 4, 8)}, 8, "4 bytes belong to no tensor"),
        ({"a": entry("F32", [2], 0, 8), "b": entry("F32", [2], 4, 12)}, 12, "overlap"),
        ({"t": entry("F32", [-1], 0, 4)}, 4, "impossible shape"),
        ({"t": entry("F32", [True], 0, 4)}, 4, "lacks a valid"),
        ({"t": entry("F32", [0, 2**60, 2**60], 0, 0)}, 0, "impossible shape"),
        ({"\ud800": entry("F32", [1], 0, 4)}, 4, "not valid Unicode"),
        ({"t": entry("X", [1], 0, 2**64)}, 0, "lacks a valid"),
        ({"t": 5}, 0, "lacks a valid"),
        ({"__metadata__": {"a": 1}}, 0, "strings to strings"),
        (b'{"t": 1, "t": 2}', 0, "more than once"),
        (b'{"t":' + b"[" * 200_000, 0, "JSON is damaged"),
        (b'{"t":[' + b"0," * 3_000_000, 0, "JSON items"),
        (b'{"\xff": 1}', 0, "JSON is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_safetensors_refusals(tmp_path, header, size, words):
    with pytest.raises(DamagedFileError, match=words):
        open_model(raw_safetensors(tmp_path / "m", header, bytes(size)))


def write_index(folder, shards, encoding="utf-8"):
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": shards}), encoding
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_of_linked_shards(tmp_path, encoding):
    folder = tmp_path / "snapshot"
    folder.mkdir()
    for name in "ab":
        save_file({name: X}, tmp_path / f"blob-{name}")
        symlink(f"../blob-{name}", folder / f"{name}.safetensors")
    write_index(folder, {"a": "a.safetensors", "b": "b.safetensors"}, encoding)
    assert_holds(folder, {"a": X, "b": X})


@pytest.mark.parametrize(
    ("shard", "words"),
    [
        *(
            (name, "outside")
            for name in ["../a", "/etc/a", "x/../../a", "..\\a", "C:a", "\\\\host\\share\\a"]
        ),
        ("absent.safetensors", "is missing: .*absent.safetensors"),
        ("nul\0", "is missing"),
        ("a.safetensors", "lists tensor 'b', but a.safetensors lacks it"),
        (5, "not a shard index"),
    ],
)
def test_index_refusals(tmp_path, shard, words):
    save_file({"a": X}, tmp_path / "a.safetensors")
    write_index(tmp_path, {"b": shard})
    with pytest.raises(FileError, match=words):
        open_model(tmp_path)


def test_a_header_as_large_as_the_format_allows(tmp_path):
    header = json.dumps({"t": entry("F32", [2, 64], 0, 512)}).encode().ljust(100_000_000)
    assert_holds(raw_safetensors(tmp_path / "m", header, X.tobytes()), {"t": X})
    with pytest.raises(FileError, match="above the limit of 100,000,000"):
        open_model(raw_safetensors(tmp_path / "m", header + b" ", X.tobytes()))
    (tmp_path / "m").unlink()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_versions(tmp_path, version):
    np.lib.format.write_array(buffer := io.BytesIO(), X, version)
    data = buffer.getvalue()
    (tmp_path / "x.npy").write_bytes(data)
    assert_holds(tmp_path / "x.npy", {"x": X})
    for major, minor in (9, 0), (0, 0), (version[0], 1):
        (tmp_path / "x.npy").write_bytes(data[:6] + bytes([major, minor]) + data[8:])
        with pytest.raises(FileError, match=f"npy version {major}.{minor}"):
            open_model(tmp_path / "x.npy")


def test_an_npy_of_several_arrays_is_refused(tmp_path):
    (tmp_path / "x.npy").write_bytes(saved(X) + bytes(20))
    assert_holds(tmp_path / "x.npy", {"x": X})
    (tmp_path / "x.npy").write_bytes(saved(X) * 2)
    with pytest.raises(FileError, match=r"x\.npy: it holds several arrays"):
        open_model(tmp_path / "x.npy")


def test_an_npy_from_python_2_gives_no_warning(tmp_path):
    (tmp_path / "x.npy").write_bytes(saved(X).replace(b"(2, 64), }  ", b"(2L, 64L), }"))
    assert_holds(tmp_path / "x.npy", {"x": X})


def test_opening_changes_no_state_of_the_process(tmp_path):
    """Another thread, or a child forked meanwhile, would see what each call sees."""
    np.save(tmp_path / "x.npy", X)
    save_file({"x": X}, tmp_path / "x.safetensors")
    filters, seen = warnings.filters, set()

    def watch(*_):
        seen.add((gc.isenabled(), warnings.filters is filters))

    sys.setprofile(watch)
    try:
        for path in (tmp_path / "x.npy", tmp_path / "x.safetensors", TINY):
            open_model(path).inputs.close()
    finally:
        sys.setprofile(None)
    assert seen == {(True, True)}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    arrays = {
        "a": normal(3000, 300),
        "b": normal(70, 90).T,
        "c": X.astype(">f2"),
        "d": np.arange(3),
    }
    save(tmp_path / "m.npz", **arrays, e=X.astype(ml_dtypes.bfloat16))
    assert_holds(tmp_path / "m.npz", arrays | {"e": X.astype(ml_dtypes.bfloat16)})


def test_a_flipped_bit_in_an_npz_is_noticed(tmp_path):
    np.savez(tmp_path / "m.npz", a=normal(100, 100))
    data = bytearray((tmp_path / "m.npz").read_bytes())
    data[30_000] ^= 1
    (tmp_path / "m.npz").write_bytes(data)
    with pytest.raises(DamagedFileError, match="CRC"):
        contents(tmp_path / "m.npz")


@pytest.mark.parametrize("shape", [(70, 90), (3, 5000), (5000, 3), (9, 11, 13), (2, 1, 30, 7)])
@pytest.mark.parametrize(
    ("panel", "window", "gap"), [(1 << 20,) * 3, (1000, 64, 16), (4096, 512, 4096)]
)
def test_fortran_order_in_any_panel(tmp_path, monkeypatch, shape, panel, window, gap):
    for name, size in [
        ("_HELD_BYTES", panel),
        ("_WINDOW_BYTES", window),
        ("_GAP_WORTH_A_CALL", gap),
    ]:
        monkeypatch.setattr(fortran, name, size)
    monkeypatch.setattr(tensor, "PIECE_VALUES", 320)
    np.save(tmp_path / "x.npy", np.asfortranarray(normal(*shape)))
    assert_holds(tmp_path / "x.npy", {"x": normal(*shape)})


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def zipped(name, data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, data)
    return buffer.getvalue()


def saved(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
        (pickle.dumps(Trap()), "pickle checkpoint"),
        (zipped("archive/data.pkl", pickle.dumps(Trap())), "pickle checkpoint"),
        (saved(np.array([Trap()])), "pickled objects"),
        (zipped("a.npy", saved(np.array([Trap()]))), "pickled objects"),
        (zipped("a.txt", "text"), "not npz"),
        (gzip.compress(b"GGUF", mtime=1), "compressed"),
        (b'{"error": "Not found"}', "not a shard index"),
        (b"Entry not found", "starts with b'Entry no'"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_message_says_what_the_file_is(tmp_path, data, words):
    (tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(FileError, match=words):
        open_model(tmp_path / "model.gguf")


def test_open_gguf_names_another_format(tmp_path):
    save_file({"a": X}, tmp_path / "model.gguf")
    with pytest.raises(FileError, match="is safetensors, not GGUF"):
        open_gguf(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("name", "note", "words"),
    [
        ("__metadata__", "é", "a name that safetensors cannot hold"),
        ("\udcff", "é", "a name that safetensors cannot hold"),
        ("é", "\udcff", "'note' is not UTF-8"),
    ],
    ids=["reserved", "name", "metadata"],
)
def test_what_safetensors_cannot_hold(tmp_path, name, note, words):
    write_gguf(tmp_path / "m.gguf", {name: X}, {"safetensors.metadata.note": note})
    with pytest.raises(DataError, match=words):
        dequantize_model(tmp_path / "m.gguf", tmp_path / "m.safetensors")
