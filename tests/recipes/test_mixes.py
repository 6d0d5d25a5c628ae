"""llama-quantize's mixes and flags, and the types of another file."""

import filecmp
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import llama_cpp
import mixes
import smollm
from q8codec import (
    DataError,
    convert_model,
    encode,
    open_gguf,
    quantize_model,
    verify_model,
    write_gguf,
)
from q8codec.formats.registry import ENCODED_FORMATS
from support import MODELS, TINY_LLAMA, normal

DIGESTS = json.loads((MODELS / "mixes.json").read_text())


def types_in(path):
    with open_gguf(path) as model:
        return {name: tensor.type for name, tensor in model.tensors.items()}


@pytest.fixture
def dense(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mixes.write_inputs(tmp_path, "dense")
    return "in.gguf"


@pytest.mark.parametrize("model", mixes.MODELS)
def test_every_run_gives_llama_quantizes_file(q8, tmp_path, model):
    mixes.write_inputs(tmp_path, model)
    found = {}
    for words in (words for name, words in mixes.RUNS if name == model):
        ran = q8("quantize", "--force", *mixes.arguments(words))
        found[words] = mixes.digest("out.gguf") if ran.status == 0 else ran.err
    for words in (words for name, words in mixes.PLANS if name == model):
        tensors = q8("quantize", "--dry-run", "--force", "--json", *mixes.arguments(words)).json[
            "tensors"
        ]
        types = {tensor["name"]: tensor["type"] for tensor in tensors if tensor["type"] != "F32"}
        found[f"--dry-run {words}"] = mixes.digest_of_types(types)
    assert found == DIGESTS[model]


def test_rows_that_suit_no_block_become_f16_in_a_mix(tmp_path):
    tensors = {"a.weight": normal(9, 256), "b.weight": normal(2, 96), "c.weight": normal(2, 40)}
    write_gguf(tmp_path / "in", tensors)
    summary = quantize_model(tmp_path / "in", tmp_path / "out", type="Q4_K_M")
    assert [tensor.type for tensor in summary.tensors] == ["Q4_K", "Q5_0", "F16"]
    assert "Q4_K throughout, as with --pure" in summary.notes[0]
    assert "the rows of 1 tensor are no multiple of 256" in summary.notes[1]


@pytest.mark.parametrize("method", [None, "refined"])
def test_q8_0_in_a_mix_is_refined_only_if_asked(tmp_path, method):
    mixes.write_inputs(tmp_path, "eight-experts")
    source, out, name = tmp_path / "in.gguf", tmp_path / "out", "blk.0.attn_k.weight"
    quantize_model(source, out, type="Q4_K_M", imatrix=tmp_path / "imatrix.gguf", method=method)
    with open_gguf(source) as before, open_gguf(out) as after:
        is_reference = np.array_equal(after.tensors[name].raw, encode(before.tensors[name]))
    assert is_reference == (method is None)


@pytest.mark.parametrize("mix", ["Q2_K_S", "IQ3_XS", *mixes.SLOW_MIXES])
def test_the_smallest_mixes_need_importances(dense, mix):
    with pytest.raises(DataError, match=r"'blk\.0\.attn_k.* needs an importance matrix: give"):
        quantize_model(dense, "out", type=mix)
    assert not Path("out").exists()


def test_a_tensor_that_the_matrix_lacks_is_refused_if_its_type_needs_importances(dense):
    with pytest.raises(DataError, match=r"'token_embd.weight' would be IQ2_XS.* has no entry"):
        quantize_model(dense, "out", type="IQ2_XS", pure=True, imatrix="imatrix.gguf")


def test_mxfp4_moe_without_experts_is_remarked_on(dense):
    notes = quantize_model(dense, "out", type="MXFP4_MOE").notes
    assert notes == ["MXFP4_MOE gives no tensor of this model its main type, MXFP4"]


def test_types_for_trained_levels_are_remarked_on(dense):
    (note,) = quantize_model(dense, "out", type="TQ2_0").notes
    assert note.startswith("TQ2_0 is only for models that were trained for it")


def test_q1_0_falls_back_where_llama_quantize_gives_up(tmp_path):
    write_gguf(tmp_path / "in", {"a.weight": normal(2, 128), "b.weight": normal(2, 96)})
    summary = quantize_model(tmp_path / "in", tmp_path / "out", type="Q1_0")
    assert [tensor.type for tensor in summary.tensors] == ["Q1_0", "Q4_0"]
    assert "no multiple of 128" in summary.notes[-1]


def test_a_mix_is_not_made_of_quantized_tensors_unasked(dense):
    quantize_model(dense, "q8", keep="token_embd.weight")
    with pytest.raises(DataError, match=r"would not be Q4_K_M.*--allow-requantize"):
        quantize_model("q8", "out", type="Q4_K_M")
    quantize_model("q8", "out", type="Q4_K_M", allow_requantize=True)
    quantize_model(dense, "direct", type="Q4_K_M")
    assert types_in("out") == types_in("direct")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("Q4_K_XL", "must be one of Q8_0, Q6_K"),
        ("Q4_K_M --output-tensor-type q8_k", "the output layer would be Q8_K"),
        ("Q4_K_M --tensor-type attn_v=q4_k_m", "'attn_v' would be Q4_K_M"),
        ("Q4_K_M --tensor-type attn_v", "not a pattern and a type"),
        ("Q4_K_M --tensor-type (=q8_0", "no regular expression"),
        ("Q4_K_M --override-kv llama.block_count=3", "is not KEY=TYPE:VALUE"),
        ("Q4_K_M --override-kv llama.block_count=int:-3", "does not fit"),
        ("Q4_K_M --override-kv llama.block_count=str:3", "it is U32"),
        ("Q4_K_M --like in.gguf", "give no TYPE"),
        ("--like imatrix.gguf", "cannot give this model its types: it lacks"),
        ("F16 --imatrix imatrix.gguf", "is for quantized types"),
    ],
)
def test_refusals(q8, dense, words, message):
    ran = q8("quantize", dense, "out", *words.split())
    assert (ran.status, message in ran.err) == (2, True), ran.err


def test_a_pattern_that_matches_nothing_is_remarked_on(dense):
    summary = quantize_model(dense, "out", type="Q4_0", tensor_types={"ffn_dwon": "q8_0"})
    assert summary.notes == ["no tensor matches the pattern 'ffn_dwon'"]


def test_a_pattern_holds_with_pure_too(dense):
    quantize_model(dense, "out", type="Q4_0", pure=True, tensor_types={"attn_v": "q8_0"})
    assert set(types_in("out").values()) == {"Q4_0", "Q8_0", "F32"}


@pytest.mark.parametrize("imatrix", [None, "imatrix.gguf"])
def test_like_gives_the_same_file_again(dense, imatrix):
    special = {r"blk\.3\.": "q8_0", r"blk\.4\.attn": "f16", "ffn_up": "iq4_nl"}
    quantize_model(dense, "published", type="Q3_K_L", tensor_types=special, imatrix=imatrix)
    quantize_model(dense, "out", like="published", imatrix=imatrix)
    assert filecmp.cmp("out", "published", shallow=False)
    notes = quantize_model(dense, "plain", like="published").notes
    assert any("made with an importance matrix" in note for note in notes) == bool(imatrix)


def test_like_a_file_whose_output_layer_is_tied(dense):
    quantize_model(dense, "whole", type="Q4_K_M", token_embedding_type="q5_1")
    with open_gguf("whole") as model:
        tied = [tensor for tensor in model.tensors.values() if tensor.name != "output.weight"]
        write_gguf("tied", tied, model.metadata)
    quantize_model(dense, "out", like="tied")
    assert types_in("out") == types_in("whole") | {"output.weight": "Q5_1"}
    quantize_model("tied", "tied again", like="whole", allow_requantize=True)
    assert types_in("tied again")["token_embd.weight"] == "Q6_K"


@pytest.mark.parametrize(
    ("example", "words"), [("narrow", "has the shape"), ("dense", "17 layers, and this model 9")]
)
def test_like_another_model(tmp_path, example, words):
    mixes.write_inputs(tmp_path, example)
    like = (tmp_path / "in.gguf").rename(tmp_path / "like.gguf")
    mixes.write_inputs(tmp_path, "tied")
    with pytest.raises(DataError, match=words):
        quantize_model(tmp_path / "in.gguf", tmp_path / "out", like=like)


def test_importances_refine_q8_0_beside_other_types(dense):
    quantize_model(dense, "plain", imatrix="imatrix.gguf")
    keys = {"quantize.imatrix.dataset": "mine"}
    quantize_model(dense, "out", imatrix="imatrix.gguf", output_tensor_type="f16", set=keys)
    with open_gguf("plain") as plain, open_gguf("out") as out:
        assert np.array_equal(*(model.tensors["blk.0.ffn_up.weight"].raw for model in (plain, out)))
        assert out.metadata["quantize.imatrix.dataset"] == "mine"
    notes = quantize_model(dense, "like", imatrix="imatrix.gguf", like="plain").notes
    assert "the importances changed nothing" in notes[-1]


def test_importances_of_zero_do_not_erase_a_tensor(tmp_path):
    values, sums = normal(2, 4, 256), np.ones((2, 256), "f4")
    sums[1] = 0
    write_gguf(tmp_path / "in", {"a.weight": values})
    write_gguf(tmp_path / "m", {"a.weight.in_sum2": sums, "a.weight.counts": sums[:, :1] + 5})
    quantize_model(tmp_path / "in", tmp_path / "out", type="Q4_K_S", imatrix=tmp_path / "m")
    with open_gguf(tmp_path / "out") as model:
        assert np.abs(model.tensors["a.weight"].decode() - values).max() < 0.3


def test_like_a_file_with_a_type_that_we_do_not_write(tmp_path):
    source, like, out = tmp_path / "in", tmp_path / "like", tmp_path / "out"
    write_gguf(source, {"a.weight": normal(2, 256), "b.weight": normal(2, 256)})
    q8_k = np.zeros((2, 292), [("Q8_K", "u1")])
    write_gguf(like, {"a.weight": q8_k, "b.weight": encode(normal(2, 256), type="Q4_1")})
    with pytest.raises(DataError, match=r"a\.weight would be Q8_K"):
        quantize_model(source, out, like=like)
    quantize_model(source, out, like=like, tensor_types={"^a": "q4_0"})
    assert types_in(out) == {"a.weight": "Q4_0", "b.weight": "Q4_1"}


@pytest.mark.parametrize("name", ENCODED_FORMATS)
def test_a_pattern_and_an_example_give_every_type(tmp_path, name):
    mixes.write_inputs(tmp_path, "tied")
    options = {"imatrix": tmp_path / "imatrix.gguf"}
    source, first, second = (tmp_path / file for file in ("in.gguf", "first", "second"))
    quantize_model(source, first, type="Q4_0", tensor_types={"ffn_up": name}, **options)
    quantize_model(source, second, like=first, **options)
    assert types_in(first)["blk.3.ffn_up.weight"] == name
    assert filecmp.cmp(first, second, shallow=False)


@pytest.mark.parametrize("mix", ["q4_k_m", "q5_0", "iq4_xs"])
def test_converting_to_a_mix_is_converting_and_then_quantizing(tmp_path, mix):
    convert_model(TINY_LLAMA, tmp_path / "f32", dtype="f32")
    quantize_model(tmp_path / "f32", tmp_path / "two steps", type=mix)
    convert_model(TINY_LLAMA, tmp_path / "one step", dtype=mix)
    convert_model(TINY_LLAMA, tmp_path / "alike", like=tmp_path / "one step")
    for name in ("one step", "alike"):
        assert filecmp.cmp(tmp_path / name, tmp_path / "two steps", shallow=False)


@pytest.mark.llama
@pytest.mark.download
@pytest.mark.parametrize("mix", ["Q4_K_M", "Q3_K_L"])
def test_smollm2_from_hugging_face_is_llama_quantizes_file(tmp_path, smollm_gguf, mix):
    theirs, ours = tmp_path / "theirs.gguf", tmp_path / "ours.gguf"
    llama_cpp.run("llama-quantize", smollm_gguf, theirs, mix)
    convert_model(smollm.folder(), ours, dtype=mix)
    assert filecmp.cmp(ours, theirs, shallow=False)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("mix", ["Q8_0", "Q4_K_M"])
def test_verify_finds_our_own_file_exact_given_its_importances(dense, mix):
    """The embedding has no entry, so Q8_0 refines it without weights."""
    quantize_model(dense, "out", type=mix, imatrix="imatrix.gguf")
    options = {"tensors_only": True, "require_exact": True}
    statuses = {
        t.status for t in verify_model("out", dense, imatrix="imatrix.gguf", **options).tensors
    }
    assert statuses == {"exact", "equal"}


def test_bare_blocks_of_another_type(q8):
    np.save("x.npy", normal(3, 300))
    np.save("importance.npy", np.arange(300.0) + 1)
    assert q8("encode", "x.npy", "x.bin", "--type", "q4_k", "--pad").status == 0
    assert "give it as --type" in q8("verify", "x.bin", "--source", "x.npy").out
    assert (
        q8("verify", "x.bin", "--source", "x.npy", "--type", "q4_k", "--require-exact").status == 0
    )
    q8("encode", "x.npy", "w.bin", "--type", "q4_k", "--pad", "--importance", "importance.npy")
    expected = encode(normal(3, 300), type="Q4_K", pad=True, importance=np.arange(300.0) + 1)
    assert Path("w.bin").read_bytes() == expected.tobytes() != Path("x.bin").read_bytes()
