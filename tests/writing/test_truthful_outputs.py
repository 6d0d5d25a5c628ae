"""An output says what it is, and whatever is written can be read."""

import os

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import llama_cpp
from q8codec import (
    DamagedFileError,
    DataError,
    blocks,
    check,
    decode,
    dequantize_model,
    encode,
    error_bound,
    open_gguf,
    quantize_model,
    write_gguf,
)
from q8codec.codec.labels import byte_dtype
from q8codec.files import limits
from support import TINY, f32, normal, raw_gguf, u32

X = normal(4, 64)
Q4_0 = np.tile(np.frombuffer(np.float16(0.5).tobytes() + bytes(range(16)), np.uint8), (16, 2))
Q4_0_TENSOR = "a.weight", (16, 64), 2, Q4_0.tobytes()
Q8_0_TENSOR = "b.weight", X.shape, 8, encode(X).tobytes()


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def file_type(path="out.gguf"):
    with open_gguf(path) as model:
        return model.metadata.get("general.file_type")


def types(summary):
    return {tensor.name: tensor.type for tensor in summary.tensors}


@pytest.mark.parametrize(("claimed", "stamped"), [(2, 2), (7, None), (1, None), (None, None)])
def test_a_model_that_stays_q4_0_is_not_stamped_q8_0(tmp_path, claimed, stamped):
    pairs = [] if claimed is None else [("general.file_type", u32(claimed))]
    source = raw_gguf(tmp_path / "in.gguf", [Q4_0_TENSOR, f32("b.weight", X)], pairs)
    (note,) = quantize_model(source, "out.gguf").notes
    assert file_type() == stamped
    assert note.startswith("only 20% of the values are Q8_0: tensor 'a.weight', of Q4_0")
    assert "--allow-requantize" in note


def test_a_q8_0_tensor_that_was_there_already_does_not_count(tmp_path):
    source = raw_gguf(tmp_path / "in.gguf", [Q4_0_TENSOR, Q8_0_TENSOR])
    with pytest.raises(DataError, match=r"would not be Q8_0: tensor 'a.weight'.*-requantize"):
        quantize_model(source, "out.gguf")


def test_requantizing_and_dequantizing_q4_0(tmp_path):
    source = raw_gguf(tmp_path / "in.gguf", [Q4_0_TENSOR], [("general.file_type", u32(2))])
    values = decode(Q4_0, type="Q4_0")
    with pytest.raises(DataError, match=r"no tensor would be Q8_0.*--allow-requantize"):
        quantize_model(source, "out.gguf")
    assert quantize_model(source, "out.gguf", allow_requantize=True).notes == []
    dequantize_model(source, "f16.gguf", dtype="f16")
    with open_gguf("out.gguf") as packed, open_gguf("f16.gguf") as plain:
        assert check(values, packed.tensors["a.weight"].raw).exact
        assert np.array_equal(plain.tensors["a.weight"].decode(), values)
    assert (file_type(), file_type("f16.gguf")) == (7, 1)


def test_floats_that_are_kept_decide_the_stamp():
    dequantize_model(TINY, "same.gguf", dtype="f32")
    quantize_model(TINY, "out.gguf", keep=["blk.*", "output.weight"])
    assert (file_type("same.gguf"), file_type()) == (1, 1)


@pytest.mark.parametrize("name", ["position_embd.weight", "long_row.weight"])
def test_what_llama_cpp_never_packs_does_not_decide_the_stamp(name):
    large = normal(512) if name == "long_row.weight" else normal(8, 64)
    write_gguf("in.gguf", {"a.weight": X[None], name: large, "b.weight": X[:2, :40]})
    quantize_model("in.gguf", "out.gguf")
    assert file_type() == 7


@pytest.mark.parametrize("name", ["layers.0.mlp.experts.gate_up_proj", "q.lora_A", "altup.weight"])
def test_a_run_that_would_pack_nothing_is_refused(q8, name):
    save_file({name: X, "bias": X[0]}, "in.safetensors")
    for dry_run in ([], ["--dry-run"]):
        ran = q8("quantize", "in.safetensors", "out.gguf", *dry_run)
        assert (ran.status, os.listdir()) == (2, ["in.safetensors"])
        assert all(words in ran.err for words in ("no tensor would be", name, "--pack PATTERN"))
    tensors = q8("quantize", "in.safetensors", "out.gguf", "--pack", "*", "--json").json["tensors"]
    assert {t["name"]: t["kept"] for t in tensors} == {name: None, "bias": "a single row"}


def test_pack_overrides_names_and_nothing_else():
    write_gguf("in.gguf", {"a": X, "b": X, "narrow": X[:, :40], "c.weight": X})
    summary = quantize_model("in.gguf", "out.gguf", pack=iter(["[ab]"]), keep="b")
    assert types(summary) == {"a": "Q8_0", "b": "F32", "narrow": "F32", "c.weight": "Q8_0"}
    for pattern, words in [
        ("narrow", "would pack nothing.*multiple of 32"),
        ("z*", "no tensor is"),
    ]:
        with pytest.raises(DataError, match=words):
            quantize_model("in.gguf", "other.gguf", pack=pattern)


def test_a_model_with_no_tensors_is_refused():
    write_gguf("in.gguf", {})
    with pytest.raises(DataError, match="has no tensors"):
        quantize_model("in.gguf", "out.gguf")


def test_comfyuis_shapes_are_restored():
    x = normal(256, 64)
    key, stored = "comfy.gguf.orig_shape.w", {"w": encode(x.reshape(64, 256))}
    write_gguf("in.gguf", stored, {key: [256, 64]})
    dequantize_model("in.gguf", "out.safetensors")
    with safe_open("out.safetensors", "np") as file:
        assert np.array_equal(file.get_tensor("w"), decode(encode(x)))
    for wrong in ([256, 65], [-256, -64], "256", [256.0, 64.0], [1] * 20 + [256, 64]):
        write_gguf("in.gguf", stored, {key: wrong})
        with pytest.raises(DamagedFileError, match="orig_shape"):
            dequantize_model("in.gguf", "other.safetensors")


@pytest.mark.parametrize("metadata", [{"note": "x"}, {"format": "flax"}])
def test_safetensors_has_a_format_key(metadata):
    save_file({"a.weight": X}, "in.safetensors", metadata)
    quantize_model("in.safetensors", "out.gguf")
    dequantize_model("out.gguf", "back.safetensors")
    with safe_open("back.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt"} | metadata


RAW = [
    ("mxfp4", (3, 64), 39, bytes(range(102))),
    ("f16", (2, 17), 1, bytes(range(68))),
    ("q8_1", (2, 32 * 17), 9, bytes(2 * 36 * 17)),
    Q8_0_TENSOR,
]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("handled", [lambda raw: raw, np.array, lambda raw: raw[::-1].copy()[::-1]])
def test_raw_bytes_keep_their_type(tmp_path, order, handled):
    source = raw_gguf(tmp_path / "in.gguf", RAW, [("n", u32(1, order))], order=order)
    with open_gguf(source) as model:
        raws = {name: handled(tensor.raw) for name, tensor in model.tensors.items()}
        write_gguf("out.gguf", raws, model.metadata)
        assert (tmp_path / "out.gguf").read_bytes() == source.read_bytes()
        write_gguf("little.gguf", {"b": raws["b.weight"]})
        with open_gguf("little.gguf") as little:
            expected = model.tensors["b.weight"].raw.view(np.uint8).reshape(-1, 34)
            scales = little.tensors["b"].raw.reshape(-1, 34)[:, :2]
            assert np.array_equal(scales, expected[:, :2][:, :: -1 if order == ">" else 1])
    for name in ["mxfp4", "f16"] + ["b.weight"] * (order == ">"):
        with pytest.raises(DataError, match="not Q8_0; "):
            decode(raws[name], type="Q8_0")


@pytest.mark.parametrize(
    "join",
    [
        np.concatenate,
        np.stack,
        np.vstack,
        np.hstack,
        lambda parts: np.append(*parts, axis=0),
        lambda parts: np.concatenate([np.asarray(part) for part in parts]),
        lambda parts: np.where(np.arange(len(parts[0]))[:, None] % 2, *parts),
        lambda parts: np.block([[part] for part in parts]),
        lambda parts: np.stack(arrays=[np.concatenate(parts)] * 2),
    ],
)
def test_raw_bytes_keep_their_type_when_joined(tmp_path, join):
    with open_gguf(raw_gguf(tmp_path / "in.gguf", RAW)) as model:
        raw, values = model.tensors["mxfp4"].raw, model.tensors["mxfp4"].decode()
        write_gguf("out.gguf", {"x": join([raw, raw[::-1]])})
        for other in (raw.view(np.uint8), raw.view(byte_dtype("IQ4_NL"))):
            with pytest.raises(TypeError):
                join([raw, other])
    with open_gguf("out.gguf") as joined:
        assert joined.tensors["x"].type == "MXFP4"
        assert np.array_equal(joined.tensors["x"].decode(), join([values, values[::-1]]))


def test_no_cast_drops_a_label():
    data = encode(normal(4, 256), type="IQ4_XS")  # whose rows are as long as four Q8_0 blocks
    plain = np.empty(data.shape, np.uint8)
    for cast in [
        lambda: np.copyto(plain, data, casting="unsafe"),
        lambda: plain.__setitem__(..., data),
        lambda: np.asarray(data, np.uint8),
        lambda: np.insert(plain, 0, data[0], axis=0),
    ]:
        with pytest.raises(TypeError, match=r"use \.view\(np\.uint8\)"):
            cast()
    assert encode(normal(4, 256), type="IQ4_XS", out=plain).dtype == data.dtype


def test_saved_bytes_and_records_keep_their_type(tmp_path):
    records = blocks(bytes(17 * 18), type="IQ4_NL")  # Q4_0's have the same fields
    np.save("records.npy", records)
    write_gguf("out.gguf", {"x": np.load("records.npy")})
    with open_gguf("out.gguf") as model:
        np.save("raw.npy", model.tensors["x"].raw)
        values = model.tensors["x"].decode()
    for data in (records, np.load("raw.npy")):
        assert np.array_equal(decode(data), values)
        with pytest.raises(DataError, match="is IQ4_NL, not Q4_0"):
            decode(data, type="Q4_0")


def test_array_calls_take_a_tensor(tmp_path):
    values = normal(2, 64)
    write_gguf("out.gguf", {"x": encode(values)})
    with open_gguf("out.gguf") as model:
        tensor = model.tensors["x"]
        assert np.array_equal(decode(tensor), tensor.decode())
        assert check(values, tensor).exact
        assert blocks(tensor).shape == error_bound(tensor).shape == (2, 2)
        assert np.array_equal(decode(tensor, out=np.empty((2, 64), "f2")), tensor.decode("f16"))
        with pytest.raises(DataError, match="is Q8_0, not IQ4_XS"):
            decode(tensor, type="IQ4_XS")


def test_raw_bytes_of_an_unknown_type_are_refused(tmp_path):
    with (
        open_gguf(raw_gguf(tmp_path / "in.gguf", [("x", (32,), 99, bytes(34 * 16))])) as model,
        pytest.raises(DataError, match="pass the Tensor itself"),
    ):
        write_gguf("out.gguf", {"x": model.tensors["x"].raw})


@pytest.mark.parametrize(
    ("tensors", "metadata", "words"),
    [
        ({}, {"a": ["x"] * 6, "b": ["x"] * 5}, "number of strings"),
        ({}, {"a": [[1]] * 11}, "nested arrays"),
        ({"\xe9": X, "\udcc3\udca9": X}, {}, "UTF-8"),
        ({}, {"\udcc3\udca9": 1}, "UTF-8"),
        ({}, {"split.count": np.uint16(3), "split.no": np.uint16(0)}, "but its name does not"),
    ],
)
def test_what_could_not_be_read_is_not_written(monkeypatch, tensors, metadata, words):
    monkeypatch.setattr(limits, "STRINGS", 10)
    monkeypatch.setattr(limits, "NESTED_ARRAYS", 10)
    with pytest.raises(DataError, match=words):
        write_gguf("out.gguf", tensors, metadata)
    assert os.listdir() == []


def test_a_safetensors_header_that_could_not_be_read_is_not_written(monkeypatch):
    monkeypatch.setattr(limits, "JSON_ITEMS", 10)
    with pytest.raises(DataError, match="could not be read again"):
        dequantize_model(TINY, "out.safetensors")


@pytest.mark.parametrize(
    ("word", "name"), [("MXFP4_MOE", "MXFP4_MOE"), ("2", "Q4_0"), ("tq2_0", "TQ2_0")]
)
def test_llama_quantizes_types_are_not_file_names(q8, word, name):
    for words in ([word], [word, "4"]):
        (output,) = q8("quantize", TINY, *words, "--dry-run", "--json").json["outputs"]
        assert output == str(TINY.with_name(f"ggml-model-{name}.gguf"))
    assert "must be one of Q8_0" in q8("quantize", TINY, "Q4_0_4_4").err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("quantize x.npy y.NPZ", "would be GGUF, not NPZ; name it .gguf"),
        ("edit in.gguf m-00001-of-00002.gguf --force", "would hold the whole model"),
        ("quantize in.gguf m-00002-of-00002.gguf --force", "would hold the whole model"),
        ("quantize in.gguf n-00003-of-00002.gguf", "number is impossible"),
        ("dequantize in.gguf n-00001-of-00002.safetensors", "would hold the whole model"),
    ],
)
def test_a_name_that_would_mislead_is_refused(q8, tmp_path, arguments, words):
    np.save("x.npy", X)
    write_gguf("in.gguf", {"a.weight": X, "b.weight": X})
    assert q8("edit", "in.gguf", "m.gguf", "--split-size", "2K").status == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    ran = q8(*arguments.split())
    assert (ran.status, words in ran.err) == (2, True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_shards_can_be_dequantized_one_at_a_time():
    write_gguf("in.gguf", {"a.weight": X, "b.weight": X})
    for number, name in enumerate(["a.weight", "b.weight"], 1):
        dequantize_model("in.gguf", f"m-{number}-of-2.safetensors", tensors=name)
    assert len(quantize_model("m-1-of-2.safetensors", "alone-1-of-2.gguf").tensors) == 2


def test_llama_quantizes_number_for_q8_0(q8):
    write_gguf("in.gguf", {"a.weight": X})
    assert q8("quantize", "in.gguf", "7").status == 0
    assert sorted(os.listdir()) == ["ggml-model-Q8_0.gguf", "in.gguf"]


@pytest.mark.parametrize("width", [64, 50])
def test_decoding_bare_blocks_of_another_type(q8, width):
    Q4_0.tofile("x.bin")
    assert q8("decode", "x.bin", "x.npy", "--type", "q4_0", "--shape", f"-1,{width}").status == 0
    assert np.array_equal(np.load("x.npy"), decode(Q4_0, type="Q4_0")[:, :width])


@pytest.mark.llama
@pytest.mark.download
@pytest.mark.parametrize("mix", ["Q4_K_M", "IQ4_XS"])
def test_requantizing_gives_llama_quantizes_bytes(tmp_path, smollm_gguf, mix):
    llama_cpp.run("llama-quantize", smollm_gguf, "mix.gguf", mix)
    llama_cpp.run("llama-quantize", "--allow-requantize", "mix.gguf", "theirs.gguf", "Q8_0")
    quantize_model("mix.gguf", "ours.gguf", allow_requantize=True)
    assert (tmp_path / "ours.gguf").read_bytes() == (tmp_path / "theirs.gguf").read_bytes()
    for large in tmp_path.iterdir():
        large.unlink()
