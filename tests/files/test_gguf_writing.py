import shutil
import struct

import gguf
import ml_dtypes
import numpy as np
import pytest

from q8codec import DataError, FileError, blocks, encode, open_gguf, write_gguf
from support import MODELS, TINY_Q8, f32, normal, raw_gguf, string

X = normal(2, 64)
ODD_PAIRS = [
    ("nul\0key", struct.pack("<I", 8) + string(b"a\0b\xff\xfe")),
    (b"\xffkey", struct.pack("<Ib", 1, -3)),
    ("empty", struct.pack("<IIQ", 9, 12, 0)),
    ("nested", struct.pack("<IIQIQHIQ", 9, 9, 2, 2, 1, 7, 8, 1) + string("x")),
    ("wide", struct.pack("<IQ", 10, 5)),
    ("double", struct.pack("<Id", 12, 0.1)),
    ("k" * 70_000, struct.pack("<I", 8) + string("")),
]


def rewritten(path, tmp_path, copy=lambda metadata: metadata):
    with open_gguf(path) as f:
        write_gguf(tmp_path / "copy", f.tensors, copy(f.metadata))
    return (tmp_path / "copy").read_bytes()


@pytest.mark.parametrize("copy", [lambda metadata: metadata, dict])
def test_reading_and_writing_changes_no_byte(tmp_path, copy):
    tensors = [
        ("q", (2, 64), 8, encode(X).tobytes()),
        f32("one", X[:1, None]),
        ("scalar", (), 0, bytes(4)),
    ]
    for path in (raw_gguf(tmp_path / "odd", tensors, ODD_PAIRS), MODELS / "rules.gguf", TINY_Q8):
        assert rewritten(path, tmp_path, copy) == path.read_bytes()


def test_even_bytes_that_python_cannot_tell_apart_are_kept(tmp_path):
    pairs = [("true", struct.pack("<IB", 7, 2)), ("signalling", struct.pack("<II", 6, 0x7F800001))]
    path = raw_gguf(tmp_path / "m", pairs=pairs)
    assert rewritten(path, tmp_path) == path.read_bytes()


def test_a_list_changed_in_place_is_written_as_it_now_is(tmp_path):
    with open_gguf(MODELS / "rules.gguf") as f:
        f.metadata["test.words"].append("four")
        write_gguf(tmp_path / "m", {}, f.metadata)
    with open_gguf(tmp_path / "m") as f:
        assert f.metadata["test.words"] == ["one", "", "três", "four"]


def test_gguf_py_reads_what_we_write(tmp_path):
    metadata = {
        "int": 3, "negative": -3, "big": 2**40, "float": 0.5, "bool": True, "text": "é",
        "u8": np.uint8(4), "f64": np.float64(0.1), "ints": [1, -2], "mixed": [1, 2.5],
        "words": ["a", ""], "u16s": np.array([1, 2], "u2"), "general.alignment": 64,
    }  # fmt: skip
    tensors = {
        "packed": encode(X), "blocks": blocks(encode(X)), "fortran": np.asfortranarray(X),
        "swapped": X.astype(">f2"), "brain": X.astype(ml_dtypes.bfloat16), "mask": X > 0,
        "u32": np.array([2**32 - 1], "u4"),
    }  # fmt: skip
    write_gguf(tmp_path / "m", tensors, metadata)
    reader = gguf.GGUFReader(tmp_path / "m")
    for key, value in metadata.items():
        assert np.array_equal(reader.fields[key].contents(), value)
    assert " ".join(reader.fields[key].types[-1].name for key in metadata) == (
        "UINT32 INT32 UINT64 FLOAT32 BOOL STRING UINT8 FLOAT64 INT32 FLOAT32 STRING UINT16 UINT32"
    )
    assert " ".join(t.tensor_type.name for t in reader.tensors) == "Q8_0 Q8_0 F32 F16 BF16 I8 I64"
    expected = [
        encode(X),
        encode(X),
        X,
        X.astype("f2"),
        tensors["brain"].view("u1"),
        X > 0,
        [2**32 - 1],
    ]
    for tensor, values in zip(reader.tensors, expected, strict=True):
        np.testing.assert_array_equal(tensor.data, values)


@pytest.mark.parametrize(
    ("tensors", "metadata", "words"),
    [
        ([("t", X), ("t", X)], {}, "tensor 't' appears more than once"),
        ({}, [("k", 1), ("k", 2)], "key 'k' appears more than once"),
        ({"t": np.zeros(33, "u1")}, {}, "not whole blocks"),
        ({"t": np.zeros(3, "c8")}, {}, "'t' is C64"),
        ({"t": np.array(["a"])}, {}, "'t' is str"),
        ({"t": np.zeros((1,) * 17)}, {}, "rank"),
        ([X], {}, "needs a name"),
        ({"t": bytes(34)}, {}, "no shape"),
        ({5: X}, {}, "must be text"),
        ({}, {"k": None}, "key 'k': GGUF has no type for a NoneType"),
        ({}, {"k": [1, "a"]}, "mixes"),
        ({}, {"k": 2**64}, "does not fit"),
        ({}, {"k": 1e300}, "does not fit"),
        ({}, {"k": "\ud800"}, "does not fit"),
        ({}, {"general.alignment": 24}, "power of two"),
    ],
)
def test_refusals_leave_nothing(tmp_path, tensors, metadata, words):
    with pytest.raises(DataError, match=words):
        write_gguf(tmp_path / "m", tensors, metadata)
    assert not list(tmp_path.iterdir())


def test_the_input_is_never_the_output(tmp_path):
    path = shutil.copy(TINY_Q8, tmp_path / "m")
    with open_gguf(path) as f, pytest.raises(FileError, match="is the input"):
        write_gguf(path, f.tensors.values())
    assert path.read_bytes() == TINY_Q8.read_bytes()
