import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from q8codec import (
    DataError,
    decode,
    dequantize_model,
    encode,
    open_gguf,
    quantize_model,
    write_gguf,
)
from support import MODELS, TINY_Q8, f32, normal, raw_gguf

DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
X = normal(2, 64)


def values_by_gguf_py(path):
    return {
        t.name: t.data
        if t.tensor_type.name in ("I32", "F64")
        else gguf.quants.dequantize(t.data, t.tensor_type)
        for t in gguf.GGUFReader(path).tensors
    }


@pytest.mark.parametrize("dtype", DTYPES)
def test_safetensors_reads_what_we_write(tmp_path, dtype):
    dequantize_model(MODELS / "rules-q8.gguf", tmp_path / "m.safetensors", dtype=dtype)
    found, expected = (
        load_file(tmp_path / "m.safetensors"),
        values_by_gguf_py(MODELS / "rules-q8.gguf"),
    )
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        wanted = values.astype(DTYPES[dtype]) if values.dtype == "f4" else np.asarray(values)
        np.testing.assert_array_equal(found[name], wanted, strict=True)


@pytest.mark.parametrize(("dtype", "file_type"), [("f32", 0), ("f16", 1), ("bf16", 32)])
def test_to_gguf_norms_stay_f32(tmp_path, dtype, file_type):
    dequantize_model(TINY_Q8, tmp_path / "m.gguf", dtype=DTYPES[dtype])
    found = values_by_gguf_py(tmp_path / "m.gguf")
    for name, values in values_by_gguf_py(TINY_Q8).items():
        np.testing.assert_array_equal(
            found[name], values.astype(DTYPES[dtype] if values.ndim > 1 else "f4")
        )
    with open_gguf(tmp_path / "m.gguf") as f:
        assert f.metadata["general.file_type"] == file_type


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["blk.0.ffn_down.weight", "output_norm.weight"])
def test_one_tensor_to_npy(q8, name, dtype):
    assert q8("dequantize", TINY_Q8, "one.npy", "--tensor", name, "--dtype", dtype).status == 0
    expected = values_by_gguf_py(TINY_Q8)[name].astype(DTYPES[dtype])
    np.testing.assert_array_equal(np.load("one.npy").view(DTYPES[dtype]), expected, strict=True)


def test_npy_takes_one_tensor_that_can_be_decoded(q8, tmp_path):
    integers = np.arange(6, dtype=">i4").reshape(2, 3)
    tensors = [("q", (32,), 9, range(36)), ("i", (2, 3), 26, integers.tobytes())]
    source = raw_gguf(tmp_path / "in", tensors, order=">")
    assert "not 2 ('q', 'i'): choose one with --tensor" in q8("dequantize", source, "x.npy").err
    assert "'q' is Q8_1" in q8("dequantize", source, "x.npy", "--tensor", "q").err
    assert q8("dequantize", source, "x.npy", "--tensor", "i").status == 0
    np.testing.assert_array_equal(np.load("x.npy"), integers.astype("<i4"), strict=True)


def test_quantizing_again_gives_the_same_file(tmp_path):
    dequantize_model(TINY_Q8, tmp_path / "back", format="gguf")
    quantize_model(tmp_path / "back", tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == TINY_Q8.read_bytes()


def test_a_type_that_cannot_be_decoded_blocks_only_itself(tmp_path):
    source = raw_gguf(tmp_path / "in", [("q", (32,), 9, range(36)), f32("[f]", X)])
    with pytest.raises(DataError, match="'q' is Q8_1"):
        dequantize_model(source, tmp_path / "m.safetensors")
    dequantize_model(source, tmp_path / "m.safetensors", tensors=["[f]"])
    assert list(load_file(tmp_path / "m.safetensors")) == ["[f]"]
    assert (
        dequantize_model(source, tmp_path / "m.gguf").tensors[0].kept
        == "a type that cannot be decoded"
    )


def test_big_endian_to_safetensors(tmp_path):
    swapped = encode(X).reshape(-1, 34)[:, [1, 0, *range(2, 34)]]
    source = raw_gguf(
        tmp_path / "in",
        [("q", (2, 64), 8, swapped.tobytes()), f32("f", X.astype(">f4"))],
        order=">",
    )
    dequantize_model(source, tmp_path / "m.safetensors")
    found = load_file(tmp_path / "m.safetensors")
    np.testing.assert_array_equal([found["q"], found["f"]], [decode(encode(X)), X])


@pytest.mark.parametrize(
    ("store", "place"), [(encode, "block 3"), (np.float32, r"index \(1, 40\)")]
)
def test_a_value_too_large_for_the_dtype(tmp_path, store, place):
    x = X.copy()
    x[1, 40] = 1e5
    write_gguf(tmp_path / "in", {"t": store(x)})
    with pytest.raises(DataError, match=f"tensor 't': .*{place}.*too large for float16"):
        dequantize_model(tmp_path / "in", tmp_path / "m.safetensors", dtype="f16")


@pytest.mark.parametrize(
    "contents", [({"\udcff": X}, {}), ({}, {"safetensors.metadata.k": b"\xff"})]
)
def test_text_that_safetensors_cannot_hold(tmp_path, contents):
    write_gguf(tmp_path / "in", *contents)
    with pytest.raises(DataError, match="safetensors"):
        dequantize_model(tmp_path / "in", tmp_path / "m.safetensors")


def test_the_format_is_never_guessed(tmp_path):
    with pytest.raises(DataError, match=r"m\.bin: the output must be \.safetensors"):
        dequantize_model(TINY_Q8, tmp_path / "m.bin")


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("dtype", "overflow", "largest"),
    [("float16", 65520.0, 65504.0), ("bfloat16", 2.0**128 - 2.0**119, 2.0**128 - 2.0**120)],
)
def test_the_least_magnitude_that_would_become_infinity(tmp_path, dtype, overflow, largest, sign):
    edge = np.float32(sign * overflow)
    tensors = {"at": [0, edge], "below": [np.nextafter(edge, np.float32(0)), np.inf, np.nan]}
    write_gguf(tmp_path / "in", {name: np.array(x, "f4") for name, x in tensors.items()})
    with open_gguf(tmp_path / "in") as model:
        below = model.tensors["below"].decode(dtype).astype("f8")
        np.testing.assert_array_equal(below, [sign * largest, np.inf, np.nan])
        with pytest.raises(DataError, match=f"at index 1 is too large for {dtype}"):
            model.tensors["at"].decode(dtype)


@pytest.mark.torch
@pytest.mark.download
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "google-t5/t5-small", "google/vit-base-patch16-224"]
)
def test_transformers_loads_models_whose_tensors_it_ties_or_renames(tmp_path, name):
    import torch
    from transformers import AutoConfig, AutoModel

    quantize_model(f"hf://{name}", tmp_path / "model.gguf")
    AutoConfig.from_pretrained(name).save_pretrained(tmp_path)
    dequantize_model(tmp_path / "model.gguf", tmp_path / "model.safetensors")
    inputs = {"input_ids": torch.arange(1000, 1012)[None]}
    if "t5" in name:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    if "vit" in name:
        inputs = {"pixel_values": torch.linspace(-1, 1, 3 * 224 * 224).reshape(1, 3, 224, 224)}
    with torch.no_grad():
        models = map(AutoModel.from_pretrained, (name, tmp_path))
        a, b = (model(**inputs).last_hidden_state for model in models)
    assert 0 < (a - b).norm() / a.norm() < 0.05
