import doctest
import json
import math
import os
import shutil

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from q8codec import (
    FileError,
    Q8Error,
    decode,
    diff_models,
    encode,
    quantize_model,
    verify_model,
    write_gguf,
)
from support import MODELS, ROOT, TINY, TINY_LLAMA, TINY_Q8, block_bytes, f32, normal, raw_gguf

X = normal(4, 64)


@pytest.fixture
def compared(tmp_path):
    def run(a, b, **options):
        write_gguf(tmp_path / "a", a)
        write_gguf(tmp_path / "b", b)
        return diff_models(tmp_path / "a", tmp_path / "b", **options)

    return run


def figures(*pairs):
    x, y = (np.concatenate([pair[i].astype(float).ravel() for pair in pairs]) for i in (0, 1))
    noise = np.sum((x - y) ** 2)
    expected = np.abs(x - y).max(), np.sqrt(noise / x.size), 10 * np.log10(np.sum(x**2) / noise)
    return pytest.approx(expected, rel=1e-5)


def measured(error):
    return error.max_error, error.rmse, error.snr_db


def test_errors_are_numpys_worst_first_with_totals_by_kind(compared):
    a = {"blk.0.q": X, "blk.1.q": X * 3, "blk.10.fc1": X, "blk.1.norm": X[0]}
    b = {
        "blk.0.q": X.astype(bfloat16),
        "blk.1.q": X * 2,
        "blk.10.fc1": encode(X),
        "blk.1.norm": X[0],
    }
    report = compared(a, b)
    pairs = {name: (a[name], b[name]) for name in a} | {"blk.10.fc1": (X, decode(encode(X)))}
    assert [(t.name, t.types) for t in report.tensors] == [
        ("blk.1.q", ("F32", "F32")),
        ("blk.10.fc1", ("F32", "Q8_0")),
        ("blk.0.q", ("F32", "BF16")),
    ]
    for tensor in report.tensors:
        assert measured(tensor.error) == figures(pairs[tensor.name])
    kinds = [(kind.kind, kind.tensors, kind.values) for kind in report.kinds]
    assert kinds == [("blk.*.q", 2, 512), ("blk.*.fc1", 1, 256)]
    assert measured(report.kinds[0].error) == figures(pairs["blk.0.q"], pairs["blk.1.q"])
    assert measured(report.total) == figures(*(pairs[t.name] for t in report.tensors))
    assert (report.same, report.identical) == (False, ["blk.1.norm"])
    assert len(repr(report).splitlines()) == 4


def test_one_changed_value_is_weighed_against_the_whole_tensor(compared):
    x = normal(1700, 1000, dtype="f2")
    y = x.copy()
    y[600, 7] += 1
    (tensor,) = compared({"t": x}, {"t": y}, threads=2).tensors
    assert measured(tensor.error) == figures((x, y))


@pytest.mark.parametrize(
    ("a", "b", "max_error"),
    [
        (np.float32([1, 0]), np.float32([1, -0.0]), 0),
        (np.float32([1, 2]), np.float16([1, 2]), 0),
        (np.float32([]), np.float16([]), 0),
        (np.float64([1, 2]), np.float64([1, 2 + 2**-40]), 2**-40),
        (np.float64([1, 2 + 2**-40]), np.float32([1, 2]), 2**-40),
        (np.int32([1, 2**30]), np.int32([1, 2**30 + 1]), 1),
        (np.int64([2**60]), np.int64([2**60 + 1]), 1),
        (np.int8([-128]), np.int8([127]), 255),
        (np.float32([-np.inf, np.nan, 1]), np.float16([-np.inf, np.nan, 3]), 2),
        (np.float32([1, 1]), np.float32([1, np.nan]), math.inf),
        (np.float32([1, np.inf]), np.float32([1, 1]), math.inf),
        (np.float32([2.0**127]), np.float32([-(2.0**127)]), 2.0**128),
    ],
)
def test_small_and_odd_differences_are_found(compared, a, b, max_error):
    report = compared({"t": a}, {"t": b})
    assert (report.same, report.total.max_error) == (False, max_error)
    assert not math.isnan(report.total.snr_db)
    assert compared({"t": b}, {"t": b}).same


def test_what_cannot_be_measured_is_listed_first(tmp_path):
    odd, damaged = ((2, 32), 9), block_bytes([0x7C00], 1)
    a = [f32("f", X), f32("shape", X), ("odd", *odd, bytes(72)), ("same", *odd, bytes(72))]
    b = [f32("f", -X), f32("shape", X.T), ("odd", *odd, b"x" * 72), ("same", *odd, bytes(72))]
    a += [("typed", *odd, bytes(72)), f32("nan", X[0, :32]), f32("gone", X)]
    b += [f32("typed", X[:2, :32]), ("nan", (32,), 8, damaged), f32("new", X)]
    report = diff_models(raw_gguf(tmp_path / "a", a), raw_gguf(tmp_path / "b", b))
    details = {tensor.name: tensor.detail for tensor in report.tensors}
    assert list(details)[-1] == "f"
    assert details.pop("nan").startswith("in the second model: block 0")
    assert details == {
        "shape": "the shapes differ",
        "typed": "Q8_1 cannot be decoded",
        "odd": "the bytes differ, and Q8_1 cannot be decoded",
        "f": None,
    }
    assert (report.only_in_a, report.only_in_b, report.identical) == (["gone"], ["new"], ["same"])


def test_each_kind_of_difference_counts_alone(compared, tmp_path):
    assert not compared({"t": X}, {"t": X, "u": X}).same
    assert not compared({"t": X, "u": X}, {"t": X}).same
    write_gguf(tmp_path / "named", {"t": X}, {"general.name": "x"})
    report = diff_models(tmp_path / "b", tmp_path / "named")
    assert (report.same, report.total) == (False, None)
    assert list(map(str, report.metadata)) == ["key 'general.name' was added: 'x' (STRING)"]


def test_shards_and_order_do_not_count(compared, tmp_path):
    assert diff_models(MODELS / "split-00002-of-00003.gguf", MODELS / "rules.gguf").same
    assert compared({"t": X, "u": -X}, {"u": -X, "t": X}).same
    write_gguf(tmp_path / "merged", {"t": X, "u": -X}, {"split.count": np.uint16(0)})
    assert diff_models(tmp_path / "a", tmp_path / "merged").same


def test_any_two_formats_are_compared(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", np.asfortranarray(X.astype(">f4")))
    np.savez_compressed(tmp_path / "z.npz", weight=X)
    save_file({"weight": X}, tmp_path / "s.safetensors", {"note": "x"})
    for other in ("y.npy", "z.npz"):
        assert diff_models(tmp_path / "x.npy", tmp_path / other).same
        assert diff_models(tmp_path / other, tmp_path / "x.npy").same
    assert diff_models(tmp_path / "z.npz", tmp_path / "x.npy").identical == ["weight"]
    quantize_model(tmp_path / "s.safetensors", tmp_path / "q.gguf")
    report = diff_models(tmp_path / "s.safetensors", tmp_path / "q.gguf")
    assert {change.key.split(".")[0] for change in report.metadata} == {"general"}
    assert measured(report.total) == figures((X, decode(encode(X))))


@pytest.mark.parametrize("name", "ab")
def test_no_answer_on_a_file_that_changes_meanwhile(compared, tmp_path, name):
    with pytest.raises(FileError, match="was changed"):
        compared({"t": X}, {"t": X}, progress=lambda *_: os.utime(tmp_path / name, (0, 0)))


def test_the_command(q8):
    same = q8("diff", TINY, TINY)
    assert (same.status, same.out) == (0, "19 tensors identical, 0 metadata keys different\nSAME\n")
    ran = q8("diff", TINY, TINY_Q8)
    assert (ran.status, ran.out.splitlines()[-1]) == (1, "DIFFERENT")
    assert "key 'general.file_type' was changed: from 1 to 7" in ran.out
    found = q8("diff", TINY, TINY_Q8, "--json").json
    assert (found["same"], found["tensors"][0]["types"]) == (False, ["F16", "Q8_0"])
    assert q8("diff", TINY, "absent").status == 2


def test_long_lists_are_cut_unless_all_is_asked_for(q8):
    write_gguf("a", {f"t{n}": X for n in range(25)} | {"\x1b[2J": X, "shape": X})
    write_gguf("b", {f"t{n}": X + n + 1 for n in range(25)} | {"shape": X.T})
    short, full = q8("diff", "a", "b").out, q8("diff", "a", "b", "--all").out
    assert [short.count(f"\n{name} ") for name in ("t24", "t20", "t19")] == [2, 2, 0]
    assert len(short.splitlines()) <= 24
    assert "and 20 more tensors; --all lists them" in short
    assert (full.count("\nt0 "), "more" in full) == (2, False)
    assert "tensor '\\x1b[2J' is only in a" in short
    assert "tensor 'shape' (F32, 4x64 -> 64x4): the shapes differ" in short


def test_the_example_in_the_docs(q8, monkeypatch):
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs/verify.md").read_text("utf-8")
    command, expected = page.split("```shell-session\n")[1].split("```")[0].split("\n", 1)
    out, loosely = q8(*command.split()[2:]).out, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(expected, out, loosely), out


def test_a_quantized_checkpoint_is_refused(tmp_path):
    gptq = {f"l.{name}": np.ones((2, 8), "i4") for name in ("qweight", "qzeros", "scales", "g_idx")}
    save_file(gptq, path := tmp_path / "model.safetensors")
    for call, *models in [
        (diff_models, TINY, path),
        (diff_models, path, TINY),
        (verify_model, TINY, path),
    ]:
        with pytest.raises(Q8Error, match="already quantized"):
            call(*models)


def test_types_of_one_size_are_not_taken_for_each_other(tmp_path):
    a = raw_gguf(tmp_path / "a", [("t", (32,), 99, bytes(128)), ("u", (32,), 99, bytes(32))])
    b = raw_gguf(tmp_path / "b", [f32("t", X[0, :32] * 0), ("u", (32,), 99, bytes(64))])
    assert [t.detail for t in diff_models(a, b).tensors] == ["UNKNOWN_99 cannot be decoded"] * 2


def test_threads_read_the_arrays_of_an_npz_file_side_by_side(tmp_path):
    arrays = {f"t{number}": normal(300, 4096, seed=number) for number in range(3)}
    write_gguf(tmp_path / "a", arrays)
    np.savez(tmp_path / "b.npz", **arrays)
    assert diff_models(tmp_path / "a", tmp_path / "b.npz", threads=3).same


def test_bytes_after_the_last_tensor_get_a_note(tmp_path):
    data, twice = TINY_Q8.read_bytes(), tmp_path / "twice"
    twice.write_bytes(data * 2)
    notes = [f"{twice}: the {len(data):,} bytes after the last tensor were ignored"]
    assert verify_model(twice).notes == notes
    assert diff_models(TINY_Q8, twice).notes == diff_models(twice, TINY_Q8).notes == notes


@pytest.mark.parametrize(
    ("name", "change", "key"),
    [
        ("config.json", {"rms_norm_eps": 0.5}, "config.json: rms_norm_eps"),
        ("tokenizer.json", {"pre_tokenizer": None}, "tokenizer.json: pre_tokenizer"),
        ("config.json", {"transformers_version": "9"}, None),
    ],
)
def test_the_settings_of_two_folders_count(tmp_path, name, change, key):
    copy = shutil.copytree(TINY_LLAMA, tmp_path / "copy")
    settings = json.loads((copy / name).read_bytes()) | change
    (copy / name).write_text(json.dumps(settings, indent=3))
    report = diff_models(TINY_LLAMA, copy)
    assert (report.same, [each.key for each in report.metadata]) == (not key, [key] * bool(key))
    assert diff_models(TINY_LLAMA / "model.safetensors", copy / "model.safetensors").same
