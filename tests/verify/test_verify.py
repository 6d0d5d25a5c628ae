import os
import pickle

import gguf
import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from safetensors.numpy import save_file

from q8codec import DataError, FileError, Q8Error, blocks, encode, verify_model, write_gguf
from q8codec.files import walk
from q8codec.files.opening import open_model
from q8codec.verify.tensors.plain import SameNumbers
from support import MODELS, TINY, TINY_Q8, block_bytes, f32, normal, raw_gguf, u32

X = normal(2, 64)


@pytest.fixture
def verified(tmp_path):
    def run(tensors, source=None, metadata=(), **options):
        write_gguf(tmp_path / "model", tensors, metadata)
        write_gguf(tmp_path / "source", source or {})
        return verify_model(tmp_path / "model", source and tmp_path / "source", **options)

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
        "block 1, which starts at index (1, 0): 1 of 32 codes differs:"
        " x[1] = 2.5 is 2.5 steps and has the code 2, the reference's 3"
    )
    assert "halves to even" in report.explain()
    strict = verified({"t": other, "u": encode(x)}, {"t": x, "u": x}, require_exact=True)
    (failure,) = strict.failures
    assert failure.startswith("exactness is required, but is not proved of 1 tensor: 't'.")


def test_a_damaged_code_far_into_a_tensor_fails(verified):
    x = normal(40_000, 32)
    packed = encode(x)
    packed[39_000, 9] ^= 16
    report = verified({"t": packed}, {"t": x})
    assert (report.ok, report.tensors[0].check.first_violation) == (False, 39_000)
    assert "tensor 't'" in report.failures[0]
    assert "block 39000, which starts at index (39000, 0)" in report.failures[0]
    assert "x[7]" in report.failures[0]
    assert report.explain().startswith("no known variant")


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


def test_q8_0_is_held_against_a_source_of_any_type(tmp_path):
    packed = gguf.quants.quantize(X, gguf.GGMLQuantizationType.Q4_0)
    values = gguf.quants.dequantize(packed, gguf.GGMLQuantizationType.Q4_0)
    source = raw_gguf(tmp_path / "s", [(name, X.shape, 2, packed) for name in "abcd"])
    half = values.astype("f2")
    write_gguf(tmp_path / "m", {"a": encode(values), "b": encode(X), "c": half, "d": -half})
    statuses = [tensor.status for tensor in verify_model(tmp_path / "m", source).tensors]
    assert statuses == ["exact", "failed", "equal", "failed"]


def test_a_bad_value_in_the_source_is_said_to_be_there(verified):
    assert "in the source" in verified({"a": encode(X)}, {"a": X * np.nan}).failures[0]


@pytest.mark.parametrize("kind", [9, 99], ids=["Q8_1", "unknown"])
def test_what_cannot_be_checked_fails(tmp_path, kind):
    odd = raw_gguf(tmp_path / "odd", [("t", (2, 64), kind, bytes(144))])
    plain = raw_gguf(tmp_path / "plain", [f32("t", X)])
    for model, source in [(odd, None), (odd, plain), (plain, odd)]:
        report = verify_model(model, source)
        assert (report.ok, bool(report.exact), report.tensors[0].status) == (
            False,
            False,
            "unchecked",
        )
        assert "cannot be decoded" in report.failures[0]
    assert verify_model(odd, odd, require_exact=True).tensors[0].status == "equal"
    other = raw_gguf(tmp_path / "other", [("t", (2, 64), kind, bytes(143) + b"x")])
    place = "byte 143" if kind == 99 else "index (1, 32)"
    assert verify_model(odd, other).failures == [f"tensor 't': differs from the source at {place}"]


def test_a_coarse_scale_fails(verified):
    coarse = block_bytes([0x5640] * 4, 0).reshape(2, -1)  # every scale 100, every code 0
    assert "beyond the bound" in verified({"t": coarse}, {"t": X}).failures[0]


def test_overwritten_blocks_of_another_type_fail(tmp_path):
    model = raw_gguf(tmp_path / "m", [("t", (2, 64), 2, b"\xff" * 72)])
    for source in (None, model, raw_gguf(tmp_path / "s", [f32("t", X)])):
        report = verify_model(model, source)
        assert (report.ok, bool(report.exact)) == (False, False)
        assert "block 0 (at byte 0) has the scale nan" in report.failures[0]


def test_a_file_is_exact_against_itself():
    report = verify_model(TINY_Q8, TINY_Q8, require_exact=True)
    assert (report.ok, report.exact, report.explain()) == (True, True, None)
    with pytest.raises(DataError, match="needs --source"):
        verify_model(TINY_Q8, require_exact=True)


def test_only_leading_dimensions_of_one_may_be_dropped(verified):
    assert verified({"t": X[0]}, {"t": X[0].reshape(1, 1, 64)})
    assert not verified({"t": X[0].reshape(64, 1)}, {"t": X[:1]})


@pytest.mark.parametrize("recorded", [[8, 2, 8], [2, 8, 4], "2 8 8"])
def test_a_recorded_shape_must_be_the_sources(verified, recorded):
    report = verified({"t": X}, {"t": X.reshape(2, 8, 8)}, {"comfy.gguf.orig_shape.t": recorded})
    assert [failure[:10] for failure in report.failures] == ["tensor 't'", "key 'comfy"]


@pytest.mark.parametrize("source", [None, TINY])
@pytest.mark.parametrize(
    "change", [lambda t: t[:-1], lambda t: t[1:], lambda t: [], lambda t: [t[0], *t[:-1]]]
)
def test_no_verdict_if_the_runner_passes_over_a_piece(monkeypatch, source, change):
    run_tasks = walk.run_tasks
    monkeypatch.setattr(
        walk, "run_tasks", lambda work, tasks, *rest: run_tasks(work, change(list(tasks)), *rest)
    )
    with pytest.raises(Q8Error, match="the work stopped after"):
        verify_model(TINY_Q8, source)


def test_no_verdict_if_one_piece_is_examined_in_place_of_another(monkeypatch, verified):
    run_tasks = walk.run_tasks
    monkeypatch.setattr(
        walk, "run_tasks", lambda work, tasks, *rest: run_tasks(work, [next(tasks)] * 2, *rest)
    )
    with pytest.raises(Q8Error, match="524,288 of the 1,048,576 values of tensor 't'"):
        verified({"t": np.ones(1 << 20, "f2")})


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit, StopIteration])
def test_what_progress_raises_reaches_the_caller(stop):
    def progress(done, total):
        if done > total / 4:
            raise stop

    with pytest.raises(stop):
        verify_model(TINY_Q8, TINY, threads=2, progress=progress)


@pytest.mark.parametrize("name", ["model", "source"])
def test_no_verdict_on_a_file_that_changes_meanwhile(verified, tmp_path, name):
    with pytest.raises(FileError, match=f"{name} was changed"):
        verified({"t": X}, {"t": X}, progress=lambda *_: os.utime(tmp_path / name, (0, 0)))


def test_progress_counts_the_models_bytes(verified):
    calls = []
    verified({"a": encode(X), "b": X}, {"a": X, "b": X}, progress=lambda *both: calls.append(both))
    assert calls == [(136, 648), (648, 648)]


def test_reports_are_short_and_pickle(verified):
    names = [f"tensor{n}" for n in range(50)]
    report = verified(dict.fromkeys(names, encode(X)), dict.fromkeys(names, X + 1))
    lines = repr(report).splitlines()
    assert (lines[0], lines[4:]) == (
        "<VerifyReport: FAILED; tensors: 50 failed",
        ["  and 47 more failures>"],
    )
    assert repr(report.tensors[0]).startswith("<TensorReport 'tensor0', Q8_0 (2, 64): failed; max")
    copy = pickle.loads(pickle.dumps(report))
    assert (copy, copy.explain()) == (report, report.explain())


@pytest.mark.parametrize("shape", [(4, 64), (3, 50), (70,), (0, 32)])
@pytest.mark.parametrize("order", "CF")
def test_bare_blocks(tmp_path, shape, order):
    x, model, source = normal(*shape), tmp_path / "blocks.q8", tmp_path / "x.npy"
    np.save(source, np.asarray(x, order=order))
    data = encode(x, pad=True).tobytes()
    model.write_bytes(data)
    report = verify_model(model, source, require_exact=True)
    assert (report.ok, report.ggml_loads, report.llama_cpp_objections) == (True, False, [])
    model.write_bytes(data + bytes(34))
    report = verify_model(model, source)
    assert (report.ok, report.exact) == (False, False)
    assert f"of shape {shape} take {len(data)}" in report.failures[0]
    if data:
        model.write_bytes(data[:-33] + bytes(33))
        assert "beyond the bound" in verify_model(model, source).failures[0]


def test_an_npy_source_serves_a_gguf_of_one_tensor(tmp_path):
    np.save(tmp_path / "x.npy", X)
    write_gguf(tmp_path / "m", {"other": encode(X)})
    assert verify_model(tmp_path / "m", tmp_path / "x.npy").exact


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


def test_a_bad_model_is_named_before_the_source_is_opened(tmp_path):
    (tmp_path / "cut").write_bytes(TINY_Q8.read_bytes()[:100])
    report = verify_model(tmp_path / "cut", tmp_path / "no-source")
    assert (report.ok, report.exact, report.ggml_loads) == (False, False, False)
    assert verify_model(tmp_path / "cut").exact is None
    with pytest.raises(FileError, match="no-model"):
        verify_model(tmp_path / "no-model", tmp_path / "no-source")


def test_fp8_scales_are_applied_to_the_source(tmp_path):
    weight = (X * 100).astype(float8_e4m3fn)
    source = tmp_path / "model.safetensors"
    save_file({"l.weight": weight, "l.weight_scale": np.float32([0.01])}, source)
    for scale, ok in [(0.01, True), (1, False)]:
        write_gguf(tmp_path / "m", {"l.weight": encode(weight.astype("f4") * np.float32(scale))})
        report = verify_model(tmp_path / "m", source)
        assert (report.exact, report.matching_keys) == (ok, None)


@pytest.mark.parametrize(
    ("factor", "status"), [(1, "equal"), (1 + 2**-20, "close"), (1 + 2**-15, "failed")]
)
def test_a_computed_tensor_may_differ_by_its_tolerance(tmp_path, factor, status):
    x = np.full((3, 1 << 18), 0.001, "f4")
    y = x.copy()
    y[1, 5] *= factor
    write_gguf(tmp_path / "m", {"source": x, "computed": y})
    with open_model(tmp_path / "m") as model:
        source, computed = model.tensors.values()
        examination = SameNumbers(computed, source, tolerance=1e-5)
        walk.walk([examination], None, None)
    report = examination.report()
    detail = "differs from the source at index (1, 5)" if status == "failed" else None
    assert (report.status, report.detail) == (status, detail)


def test_wide_integers_are_compared_without_rounding(verified):
    assert not verified({"t": np.int64([2**30 + 1])}, {"t": np.int32([2**30])})
    assert verified({"t": np.int64([2**30 + 1])}, {"t": np.int32([2**30 + 1])})


def test_many_tensors_share_the_room_for_evidence(verified):
    x, names = normal(8, 1024), [f"t{n}" for n in range(300)]
    report = verified(
        dict.fromkeys(names, encode(x, importance=x[0] ** 2)), dict.fromkeys(names, x)
    )
    assert report.explain().endswith("all 16,200 blocks examined")
