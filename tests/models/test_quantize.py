import struct

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from q8codec import DataError, encode, open_gguf, quantize_model, verify_model, write_gguf
from support import MODELS, TINY, TINY_Q8, entry, f32, normal, raw_gguf, raw_safetensors, string

X = normal(2, 64)
FIRST_SHARD = MODELS / "split-00001-of-00003.gguf"


@pytest.fixture
def quantized(tmp_path):
    """Quantizes tensors or a file. Gives the open result, and the reasons for what was kept."""
    opened = []

    def run(source, metadata=(), **options):
        if isinstance(source, dict):
            write_gguf(tmp_path / "in", source, metadata)
            source = tmp_path / "in"
        summary = quantize_model(source, tmp_path / "out", **options)
        assert verify_model(tmp_path / "out", source).ok
        assert summary.bytes == (tmp_path / "out").stat().st_size
        opened.append(open_gguf(tmp_path / "out"))
        return opened[-1], {t.name: t.kept for t in summary.tensors if t.kept}, summary.notes

    yield run
    for model in opened:
        model.close()


@pytest.mark.parametrize(
    ("source", "golden", "options"),
    [
        (TINY, "tiny-q8.gguf", {}),
        (TINY, "tiny-q8.gguf", {"threads": 3}),
        (MODELS / "rules.gguf", "rules-q8.gguf", {}),
        (MODELS / "rules.gguf", "rules-q8-output-left.gguf", {"leave_output_tensor": True}),
        (MODELS / "rules.gguf", "rules-q8-output-left.gguf", {"keep": "outp*"}),
        (FIRST_SHARD, "rules-q8.gguf", {}),
        (TINY_Q8, "tiny-q8.gguf", {}),
    ],
)
def test_the_bytes_are_llama_quantizes(tmp_path, source, golden, options):
    quantize_model(source, tmp_path / "out", **options)
    assert (tmp_path / "out").read_bytes() == (MODELS / golden).read_bytes()


def test_keep_split_writes_llama_quantizes_shards(tmp_path):
    outputs = quantize_model(FIRST_SHARD, tmp_path / "split-q8.gguf", keep_split=True).outputs
    assert sorted(tmp_path.iterdir()) == outputs
    assert [path.read_bytes() for path in outputs] == [
        p.read_bytes() for p in sorted(MODELS.glob("split-q8-*"))
    ]


def test_what_is_kept_and_why(quantized):
    tensors = {
        "odd.weight": normal(64, 172), "ints.weight": X.astype("i4"), "none.weight": X[:0],
        "done.weight": encode(X), "five5": X, "row.weight": X[:1], "a.conv_dw.weight": X,
        "4d.weight": normal(2, 2, 2, 32), "f64.weight": X.astype("f8"), "hc_a.weight": X,
    }  # fmt: skip
    model, kept, _ = quantized(tensors, {"general.architecture": "flux"})
    assert kept == {
        "odd.weight": "rows are not a multiple of 32",
        "ints.weight": "not floating-point",
        "none.weight": "empty",
        "done.weight": "already quantized",
        "five5": "name does not end in 'weight'",
        "row.weight": "a single row",
        "a.conv_dw.weight": "llama.cpp leaves this name alone",
    }
    for name, values in tensors.items():
        assert (
            model.tensors[name].raw.tobytes()
            == (values if name in kept else encode(values)).tobytes()
        )
    assert model.tensors["row.weight"].shape == (1, 64)


def test_names_left_alone_in_one_architecture(quantized):
    names = ["cont_a.weight", "a.cont_b.weight", "blk.0.hc_a.weight"]
    _, kept, _ = quantized(dict.fromkeys(names, X), {"general.architecture": "metis16"})
    assert set(kept) == {"cont_a.weight", "blk.0.hc_a.weight"}


def test_metadata_and_alignment_are_kept_exactly(quantized, tmp_path):
    pairs = [
        ("text", struct.pack("<I", 8) + string(b"a\0\xff")),
        ("nested", struct.pack("<IIQIQ", 9, 9, 1, 6, 0)),
    ]
    model, _, notes = quantized(
        raw_gguf(tmp_path / "in", [f32("a.weight", X)], pairs, alignment=256)
    )
    assert b"".join(string(key) + value for key, value in pairs) in (tmp_path / "out").read_bytes()
    assert model.tensors["a.weight"].raw.ctypes.data % 256 == 0
    assert notes == ["stock ggml will not load this file: a nested array ('nested')"]


def test_long_names_and_rank_5_are_written_whole_with_a_note(quantized):
    tensors = {"a" * 69 + "1": X, "a" * 69 + "2": -X, "conv.weight": normal(2, 1, 2, 1, 32)}
    model, _, notes = quantized(tensors)
    assert {name: t.shape for name, t in model.tensors.items()} == {
        k: v.shape for k, v in tensors.items()
    }
    assert "over 63 bytes" in notes[-2]
    assert "rank over 4" in notes[-1]


def test_a_big_endian_model_stays_big_endian(quantized, tmp_path):
    tensors = [
        f32("a.weight", X.astype(">f4")),
        f32("b", X.astype(">f4")),
        ("c", (32,), 2, range(18)),
    ]
    model, _, _ = quantized(raw_gguf(tmp_path / "in", tensors, order=">"))
    swapped = encode(X).reshape(-1, 34)[:, [1, 0, *range(2, 34)]]
    assert model.tensors["a.weight"].raw.tobytes() == swapped.tobytes()
    np.testing.assert_array_equal(model.tensors["b"].decode(), X)
    assert model.metadata["general.file_type"] == 7


def test_from_safetensors_only_the_weight_is_packed(quantized, tmp_path):
    blob, weight = np.arange(256, dtype="u1").reshape(4, 64), X.astype(ml_dtypes.bfloat16)
    arrays = {"norm.weight": X[0], "fc.weight": weight, "blob.weight": blob, "mask": X > 0}
    save_file(arrays, tmp_path / "in", {"licence": "MIT"})
    model, kept, notes = quantized(tmp_path / "in")
    assert set(arrays) - set(kept) == {"fc.weight"}
    assert model.tensors["fc.weight"].raw.tobytes() == encode(weight).tobytes()
    for name in kept:
        np.testing.assert_array_equal(model.tensors[name].decode(), arrays[name])
    assert "general.architecture" not in model.metadata
    assert model.metadata["safetensors.metadata.licence"] == "MIT"
    assert "q8 convert" in notes[0]


@pytest.mark.parametrize(
    ("arrays", "packed"),
    [
        ({"embeddings": X}, ["embeddings"]),
        ({"table": X, "ids": np.arange(4)}, ["table"]),
        ({"table": X, "fc.weight": X}, ["fc.weight"]),
    ],
)
def test_from_numpy_files(quantized, tmp_path, arrays, packed):
    if len(arrays) == 1:
        np.save(path := tmp_path / "embeddings.npy", X)
    else:
        np.savez_compressed(path := tmp_path / "in.npz", **arrays)
    model, _, _ = quantized(path)
    assert [t.name for t in model.tensors.values() if t.type == "Q8_0"] == packed


@pytest.mark.parametrize(
    ("dtype", "words"),
    [
        ("F8_E8M0", "'fc.weight' is F8_E8M0"),
        ("U64", "'fc.weight' is U64"),
        ("NEW", "UNKNOWN_NEW"),
    ],
)
def test_dtypes_that_gguf_cannot_hold_are_refused_by_name(tmp_path, dtype, words):
    shape = [1, 8] if dtype == "U64" else [2, 32]
    header = {
        "fc.weight": entry(dtype, shape, 0, 64),
        "fc.weight_scale_inv": entry("F32", [1], 64, 68),
    }
    with pytest.raises(DataError, match=words):
        quantize_model(raw_safetensors(tmp_path / "in", header, bytes(68)), tmp_path / "out")


@pytest.mark.parametrize("name", ["deep.weight", "kept.bias"])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "f2", "f4", "f8"])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_one_bad_value_deep_in_a_model_leaves_no_output(tmp_path, name, dtype, value):
    x = np.ones((1100, 512), dtype)
    x[1050, 7] = value
    write_gguf(tmp_path / "in", {"a.weight": X, name: x})
    with pytest.raises(DataError, match=rf"tensor '{name}': .*(infinity|NaN) at index \(1050, 7\)"):
        quantize_model(tmp_path / "in", tmp_path / "out", threads=2)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_refined_models_are_exact_by_their_method(tmp_path):
    quantize_model(TINY, tmp_path / "out", method="refined")
    report = verify_model(tmp_path / "out", TINY)
    assert (report.ok, report.exact, report.ggml_loads) == (True, True, True)
    assert report.tensors[0].method == "refined"


def test_a_keep_pattern_that_matches_nothing_is_an_error(tmp_path):
    with pytest.raises(DataError, match=r"did you mean 'token_embd\.weight'"):
        quantize_model(TINY, tmp_path / "out", keep=["token_embd"])


def test_progress_rises_to_the_total(tmp_path):
    calls = []
    summary = quantize_model(
        TINY, tmp_path / "out", threads=2, progress=lambda *call: calls.append(call)
    )
    assert calls == sorted(set(calls))
    assert calls[-1] == (sum(t.source_bytes for t in summary.tensors),) * 2
