import gc
import itertools
import os
import shutil
import struct
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

from q8codec import (
    DamagedFileError,
    DataError,
    FileError,
    Q8Error,
    decode,
    encode,
    open_gguf,
    write_gguf,
)
from q8codec.files import limits, types
from q8codec.files.gguf import cursor
from support import MODELS, TINY_Q8, block_bytes, f32, normal, raw_gguf, string, u32

X = normal(2, 64)


@pytest.mark.parametrize("name", ["rules.gguf", "tiny-q8.gguf"])
@pytest.mark.parametrize("read_ahead", [7, 1 << 19])
def test_we_read_what_gguf_py_reads(name, read_ahead, monkeypatch):
    monkeypatch.setattr(cursor, "_MOST_READ", read_ahead)
    theirs = gguf.GGUFReader(MODELS / name)
    with open_gguf(MODELS / name) as ours:
        fields = {k: f.contents() for k, f in theirs.fields.items() if not k.startswith("GGUF.")}
        assert dict(ours.metadata) == fields
        for tensor, other in zip(ours.tensors.values(), theirs.tensors, strict=True):
            assert (tensor.name, tensor.type) == (other.name, other.tensor_type.name)
            assert tensor.shape == tuple(other.shape[::-1])
            assert tensor.raw.tobytes() == other.data.tobytes()
            plain = tensor.type in ("I32", "F64")
            expected = (
                other.data if plain else gguf.quants.dequantize(other.data, other.tensor_type)
            )
            np.testing.assert_array_equal(tensor.decode(), expected, strict=True)


def test_type_sizes_are_gguf_pys():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        ours = types.type_with_id(kind)
        # gguf-py has 40 bytes for Q8_1, where ggml has 36.
        expected = (32, 36) if kind.name == "Q8_1" else sizes
        assert (ours, ours.block_values, ours.block_bytes) == (kind.name, *expected)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("alignment", [1, 8, 32, 4096])
@pytest.mark.parametrize("order", "<>")
def test_versions_alignments_and_byte_orders(tmp_path, version, alignment, order):
    packed = encode(X).reshape(-1, 34)
    if order == ">":
        packed[:, :2] = packed[:, 1::-1].copy()
    brain = X.astype(ml_dtypes.bfloat16)
    tensors = [
        ("q", (2, 64), 8, packed.tobytes()),
        ("f", (2, 64), 0, X.astype(f"{order}f4").tobytes()),
        ("h", (2, 64), 1, X.astype(f"{order}f2").tobytes()),
        ("b", (2, 64), 30, brain.view("u2").astype(f"{order}u2").tobytes()),
        ("i", (2, 64), 26, X.astype(f"{order}i4").tobytes()),
    ]
    path = raw_gguf(
        tmp_path / "m",
        tensors,
        [("n", u32(7, order))],
        order=order,
        version=version,
        alignment=alignment,
    )
    with open_gguf(path) as f:
        assert f.metadata["n"] == 7
        for name, values in zip(
            "qfhbi", [decode(encode(X)), X, X.astype("f2"), brain, X.astype("i4")], strict=True
        ):
            assert f.tensors[name].shape == (2, 64)
            np.testing.assert_array_equal(f.tensors[name].decode(), values.astype("f4"))
            np.testing.assert_array_equal(f.tensors[name][1], values.astype("f4")[1])
        write_gguf(tmp_path / "same", f.tensors, f.metadata)
        write_gguf(tmp_path / "little", f.tensors, dict(f.metadata))
    assert (tmp_path / "same").read_bytes()[8:] == path.read_bytes()[8:]
    with open_gguf(tmp_path / "little") as f:
        assert f.tensors["q"].raw.tobytes() == encode(X).tobytes()
        np.testing.assert_array_equal(f.tensors["b"].decode(ml_dtypes.bfloat16), brain)


@pytest.mark.parametrize(
    "rows",
    [
        3,
        -1,
        slice(2, 9, 3),
        [5, 0, 5],
        np.array([[1], [2]]),
        np.arange(10) > 6,
        (3, 1),
        ([3, 4], 1, slice(5, 40)),
        (slice(None), 2),
        [],
    ],
)
@pytest.mark.parametrize("store", [encode, np.float16])
def test_rows(tmp_path, rows, store):
    write_gguf(tmp_path / "m", {"t": store(normal(10, 3, 64))})
    with open_gguf(tmp_path / "m") as f:
        np.testing.assert_array_equal(
            f.tensors["t"][rows], f.tensors["t"].decode()[rows], strict=True
        )


@pytest.mark.parametrize(
    "rows", [256, [0, 999], (0, 64), (0, [1]), (0, 1, 2), (None, 1), "a", 1.5, slice(0, 1, 0)]
)
def test_rows_that_do_not_exist(rows):
    with open_gguf(TINY_Q8) as f, pytest.raises(IndexError, match="no such rows") as caught:
        f.tensors["output.weight"][rows]
    assert isinstance(caught.value, Q8Error)


def test_any_index_gives_what_numpy_gives_or_is_refused(tmp_path):
    x, refused = normal(2, 3, 4, 5), 0
    write_gguf(tmp_path / "m", {"t": x})
    with open_gguf(tmp_path / "m") as f:
        for rows in itertools.product([1, slice(None), [1, 0]], repeat=3):
            try:
                np.testing.assert_array_equal(f.tensors["t"][*rows, 1], x[*rows, 1], strict=True)
            except IndexError:
                refused += 1
    assert refused == 1


def test_only_the_rows_asked_for_are_decoded(tmp_path):
    path = raw_gguf(tmp_path / "m", [("t", (2, 32), 8, block_bytes([0x3C00, 0x7E00], 2).tobytes())])
    with open_gguf(path) as f:
        assert f.tensors["t"][0].tolist() == [2] * 32
        with pytest.raises(DataError, match=r"tensor 't': block 1"):
            f.tensors["t"].decode()


def test_other_types_block_only_their_own_tensor(tmp_path):
    tensors = [
        ("q8_1", (32,), 9, range(36)),
        ("new", (5,), 99, range(50)),
        f32("f", X),
        ("last", (1,), 4, b"z"),
    ]
    with open_gguf(raw_gguf(tmp_path / "m", tensors)) as f:
        assert [t.type for t in f.tensors.values()] == ["Q8_1", "UNKNOWN_99", "F32", "UNKNOWN_4"]
        np.testing.assert_array_equal(f.tensors["f"].decode(), X)
        for name in ("q8_1", "new"):
            with pytest.raises(DataError, match=f"tensor '{name}': cannot decode"):
                f.tensors[name].decode()
        write_gguf(tmp_path / "copy", f.tensors, f.metadata)
    assert (tmp_path / "copy").read_bytes() == (tmp_path / "m").read_bytes()


def test_an_unknown_name_suggests_near_ones():
    with open_gguf(TINY_Q8) as f:
        assert f.metadata.get("absent") is f.tensors.get("absent") is None
        with pytest.raises(KeyError, match=r"did you mean 'token_embd\.weight'"):
            f.tensors["token_embed.weight"]


@pytest.mark.parametrize("named", [1, 3])
def test_shards_are_one_model(named):
    with (
        open_gguf(MODELS / f"split-0000{named}-of-00003.gguf") as split,
        open_gguf(MODELS / "rules.gguf") as whole,
    ):
        assert split.metadata == whole.metadata
        assert [t.raw.tobytes() for t in split.tensors.values()] == [
            t.raw.tobytes() for t in whole.tensors.values()
        ]


def test_a_missing_renamed_or_misplaced_shard_is_named(tmp_path):
    first, second, third = (f"split-0000{n}-of-00003.gguf" for n in (1, 2, 3))
    for name in (first, third):
        shutil.copy(MODELS / name, tmp_path)
    with pytest.raises(FileError, match=f"missing: .*{second}"):
        open_gguf(tmp_path / first)
    shutil.copy(MODELS / third, tmp_path / second)
    with pytest.raises(FileError, match=f"{second} is not shard 2 of 3"):
        open_gguf(tmp_path / first)
    with pytest.raises(FileError, match="one of 3 shards"):
        open_gguf((tmp_path / first).rename(tmp_path / "model.gguf"))


def test_a_cut_download_names_the_tensor_and_the_bytes(tmp_path):
    (tmp_path / "m").write_bytes(TINY_Q8.read_bytes()[:-1000])
    with pytest.raises(
        DamagedFileError, match=r"truncated: tensor 'blk.1.ffn_up.weight' lacks 1,000"
    ):
        open_gguf(tmp_path / "m")


def array(kind, count):
    return struct.pack("<IIQ", 9, kind, count)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ({"version": 1}, "version 1"),
        ({"version": 4}, "version 4"),
        ({"pairs": [("k", u32(1))] * 2}, "key 'k' appears more than once"),
        ({"tensors": [f32("t", X)] * 2}, "tensor 't' appears more than once"),
        ({"tensors": [f32("a", X), f32("b", X)], "offsets": [0, 32]}, "'a' and tensor 'b' overlap"),
        ({"pairs": [("general.alignment", u32(24))]}, "power of two"),
        ({"pairs": [("general.alignment", u32(0))]}, "power of two"),
        ({"pairs": [("k", struct.pack("<I", 13))]}, "key 'k' has the unknown value type 13"),
        ({"pairs": [("k", array(8, 1 << 62))]}, "truncated.*key 'k'"),
        ({"pairs": [("k", array(8, 2) + struct.pack("<Q", 2**64 - 1))]}, "truncated.*key 'k'"),
        ({"pairs": [("k", array(9, 1) + array(9, 1)[4:] * 9)]}, "nesting of key 'k'"),
        ({"pairs": [("k", array(9, 100_001) + array(0, 0)[4:] * 100_001)]}, "nested arrays"),
        ({"pairs": [("k", array(8, 4_000_001) + string("") * 600_000)]}, "number of strings"),
        ({"tensors": [("t", (1,) * 17, 0, bytes(4))]}, "rank of tensor 't' is 17"),
        ({"tensors": [("t", (0, 1 << 40, 1 << 40), 0, b"")]}, "impossible shape"),
        ({"tensors": [("t", (2, 48), 8, bytes(102))]}, "multiple of 32"),
        ({"tensors": [("t" * 2**21, (1,), 0, bytes(4))]}, "name's length"),
    ],
)
def test_refusals(tmp_path, contents, words):
    with pytest.raises(DamagedFileError, match=words):
        open_gguf(raw_gguf(tmp_path / "m", **contents))


@pytest.mark.skipif(sys.platform != "linux", reason="looks in /proc")
def test_closing_leaves_no_handle_and_arrays_stay_valid(tmp_path):
    def held():
        links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        return str(path) in "".join([*links, Path("/proc/self/maps").read_text()])

    path = shutil.copy(TINY_Q8, tmp_path / "m")
    gc.disable()
    try:
        with open_gguf(path) as f:
            tensor = f.tensors["output.weight"]
            values, row, raw = tensor.decode(), tensor[5], tensor.raw
            assert (raw.flags.writeable, np.shares_memory(raw, tensor.raw)) == (False, True)
        path.unlink()
        np.testing.assert_array_equal(decode(raw), values)
        assert held()
        del raw
        assert not held()
    finally:
        gc.enable()
    np.testing.assert_array_equal(row, values[5])
    assert f.metadata["general.architecture"] == "llama"
    for use in (tensor.decode, lambda: tensor.raw):
        with pytest.raises(FileError, match="closed"):
            use()


@pytest.mark.skipif(os.name != "posix", reason="Windows does not let an open file shrink")
def test_a_file_that_shrinks_while_open(tmp_path):
    with open_gguf(shutil.copy(TINY_Q8, tmp_path / "m")) as f:
        tensor = f.tensors["output.weight"]
        tensor[0]
        os.truncate(tmp_path / "m", 2000)
        for use in (tensor.decode, lambda: tensor[200]):
            with pytest.raises(FileError, match="truncated while it was open"):
                use()


def test_names_are_kept_whole_past_a_nul(tmp_path):
    tensors = [f32(name, normal(3)) for name in ("a\0b", "a\0c")]
    with open_gguf(raw_gguf(tmp_path / "m", tensors, [("k\0a", u32(1)), ("k\0b", u32(2))])) as f:
        assert list(f.tensors) == ["a\0b", "a\0c"]
        assert dict(f.metadata) == {"k\0a": 1, "k\0b": 2}


@pytest.mark.parametrize("key", ["general.alignment\0", "split.count\0x"])
def test_a_key_that_only_ggml_would_take_for_the_layout(tmp_path, key):
    with pytest.raises(DamagedFileError, match="stops at NUL"):
        open_gguf(raw_gguf(tmp_path / "m", [], [(key, u32(64))]))


def test_a_file_may_end_where_its_header_does(tmp_path):
    header = b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + string("k") + u32(7)
    (tmp_path / "m").write_bytes(header)
    with open_gguf(tmp_path / "m") as f:
        assert dict(f.metadata) == {"k": 7}


def nested(depth):
    return struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * (depth - 1) + struct.pack("<IQ", 0, 0)


@pytest.mark.parametrize(
    ("limit", "amount", "contents"),
    [
        ("NAME_BYTES", 5, ([], [("a" * 5, u32(1))])),
        ("NAME_BYTES", 5, ([f32("a" * 5, normal(1))], [])),
        ("RANK", 3, ([f32("t", normal(1, 1, 1))], [])),
        ("NESTING", 3, ([], [("k", nested(3))])),
        ("GGUF_HEADER_BYTES", 41, ([], [("k", u32(1))])),
        ("GGUF_HEADER_BYTES", 57, ([f32("t", normal(1))], [])),
    ],
)
def test_a_limit_can_be_reached_but_not_passed(tmp_path, monkeypatch, limit, amount, contents):
    path = raw_gguf(tmp_path / "m", *contents)
    monkeypatch.setattr(limits, limit, amount)
    open_gguf(path).close()
    monkeypatch.setattr(limits, limit, amount - 1)
    with pytest.raises(DamagedFileError, match=f"is {amount}, above the limit of {amount - 1}"):
        open_gguf(path)


def test_a_file_that_is_not_split_keeps_its_split_keys(tmp_path):
    with open_gguf(raw_gguf(tmp_path / "m", [], [("split.count", u32(1))])) as f:
        assert dict(f.metadata) == {"split.count": 1}
