import numpy as np
import pytest

import llama_cpp
from q8codec import DataError, FileError, blocks, encode, verify_model, write_gguf
from support import MODELS, TINY, TINY_Q8, block_bytes, f32, normal, raw_gguf, u32

X = normal(2, 64)


@pytest.fixture
def verified(tmp_path):
    def run(tensors, source=None, metadata=()):
        write_gguf(tmp_path / "model", tensors, metadata)
        write_gguf(tmp_path / "source", source or {})
        return verify_model(tmp_path / "model", source and tmp_path / "source")

    return run


def test_llama_quantizes_files_are_exact():
    for model, source in [
        (TINY_Q8, TINY),
        (MODELS / "split-q8-00001-of-00003.gguf", MODELS / "rules.gguf"),
    ]:
        report = verify_model(model, source)
        assert (report.ok, report.exact, report.ggml_loads) == (True, True, True)
        assert {tensor.status for tensor in report.tensors} == {"exact", "equal"}
    assert verify_model(TINY_Q8).exact is None


def test_other_rounding_is_explained_and_is_no_failure(verified):
    x = np.array([[1] * 32, [127, 2.5] + [0] * 30], "f4")
    other = encode(x)
    blocks(other)["codes"][1, 0, 1] = 2
    report = verified({"t": other}, {"t": x})
    assert (report.ok, report.exact, report.tensors[0].status) == (True, False, "within bound")
    assert report.tensors[0].detail == (
        "block 1: 1 of 32 codes differ: at index (1, 1), 2.5 is 2.500000 steps and has the code 2,"
        " the reference's 3; a half rounded the other way, as ggml's SIMD encoder may"
    )


def test_a_damaged_code_far_into_a_tensor_fails(verified):
    x = normal(40_000, 32)
    packed = encode(x)
    packed[39_000, 9] ^= 16
    report = verified({"t": packed}, {"t": x})
    assert (report.ok, report.tensors[0].check.first_violation) == (False, 39_000)
    assert "tensor 't'" in report.failures[0]
    assert "index (39000, 7)" in report.failures[0]


@pytest.mark.parametrize("source", [None, {"q": X[:, :32], "f": X[0, :2]}])
def test_every_tensor_that_is_not_finite_is_named(verified, source):
    report = verified({"q": block_bytes([0, 0x7E00], 0), "f": np.array([0, np.inf], "f2")}, source)
    assert "'q': block 1 (at byte 34) has the scale nan" in report.failures[0]
    assert "'f': infinity at index 1" in report.failures[1]


def test_other_producers_may_change_float_types_and_shapes(verified):
    source = {"norm": X[0].astype("f2"), "odd": X, "row": X[:1], "conv": X.reshape(2, 8, 8)}
    model = {
        "norm": X[0].astype("f2").astype("f4"),
        "odd": X.astype("f2"),
        "row": X[0],
        "conv": encode(X),
    }
    assert verified(model, source, {"comfy.gguf.orig_shape.conv": [2, 8, 8]}).exact


def test_tensors_that_differ_from_the_source(verified):
    changed = X.copy()
    changed[1, 3] += 1
    report = verified({"a": changed, "b": X.T, "extra": X}, {"a": X, "b": X, "lost": X})
    assert report.failures == [
        "tensor 'a': differs from the source at index (1, 3)",
        "tensor 'b': the shape is (64, 2), the source's (2, 64)",
        "tensor 'extra': the source has no tensor of this name",
        "tensor 'lost' of the source is missing",
    ]


def test_any_two_types_that_decode_are_compared(verified):
    ints = (X * 100).astype("i4")
    source = {"q": ints, "wide": ints, "double": X, "float": ints}
    same = {
        "q": encode(ints),
        "wide": ints.astype("i8"),
        "double": X.astype("f8"),
        "float": ints.astype("f4"),
    }
    assert verified(same, source).exact
    report = verified({name: values[::-1] for name, values in same.items()}, source)
    assert [tensor.status for tensor in report.tensors] == ["failed"] * 4


def test_an_unchecked_q8_0_tensor_leaves_exact_unknown(tmp_path):
    write_gguf(tmp_path / "m", {"a": encode(X), "b": encode(X)})
    source = raw_gguf(tmp_path / "s", [f32("a", X), ("b", (2, 64), 2, bytes(72))])
    assert verify_model(tmp_path / "m", source).exact is None


def test_a_bad_value_in_the_source_is_said_to_be_there(verified):
    assert "in the source" in verified({"a": encode(X)}, {"a": X * np.nan}).failures[0]


def test_a_type_that_cannot_be_decoded_is_unchecked(tmp_path):
    model = raw_gguf(tmp_path / "m", [("t", (2, 64), 2, bytes(72))])
    for source in (None, raw_gguf(tmp_path / "s", [f32("t", X)])):
        report = verify_model(model, source)
        assert (report.ok, report.exact, report.tensors[0].status) == (True, None, "unchecked")


def test_all_structural_faults_are_named(tmp_path):
    tensors = [f32("a", X), f32("b", X), f32("a", X)]
    report = verify_model(
        raw_gguf(tmp_path / "m", tensors, [("k", u32(1))] * 2, offsets=[0, 32, 1024])
    )
    assert [failure.split(": ")[1] for failure in report.failures] == [
        "key 'k' appears more than once",
        "tensor 'a' and tensor 'b' overlap at byte 224",
        "tensor 'a' appears more than once",
    ]


def test_what_stops_the_check_is_raised(verified, tmp_path):
    with pytest.raises(FileError, match="No such file"):
        verify_model(tmp_path / "absent")
    with pytest.raises(DataError, match="share no tensor name"):
        verified({"a": X}, {"b": X})


LOADING = {
    "": {"tensors": [f32("n" * 63, X), ("scalar", (), 0, bytes(4))], "alignment": 4, "version": 2},
    "name over 63": {"tensors": [f32("n" * 64, X)]},
    "rank over 4": {"tensors": [f32("t", X.reshape(2, 2, 2, 2, 8))]},
    "does not know": {"tensors": [("t", (64,), 42, bytes(18))]},
    "nested array": {"pairs": [("k", bytes([9, 0, 0, 0, 9, *[0] * 11]))]},
    "back to back": {"tensors": [f32("a", X), f32("b", X)], "offsets": [0, 1024]},
    "big-endian": {"tensors": [f32("t", X)], "order": ">"},
    "no padding": {"tensors": [f32("t", X[0, :3])]},
}


def loading_case(words, tmp_path):
    path = raw_gguf(tmp_path / "m", **LOADING[words])
    if words == "no padding":
        path.write_bytes(path.read_bytes()[:-20])
    return path


@pytest.mark.parametrize("words", LOADING)
def test_what_ggml_would_not_load_is_said_and_is_no_failure(tmp_path, words):
    report = verify_model(loading_case(words, tmp_path))
    assert (report.ok, report.ggml_loads) == (True, not words)
    assert words in "".join(report.ggml_objections)


@pytest.mark.llama
@pytest.mark.parametrize("words", LOADING)
def test_ggml_agrees(tmp_path, words):
    assert llama_cpp.loads(loading_case(words, tmp_path)) == (not words)
