"""Files that disagree with themselves, which fail with no source."""

import re
from pathlib import Path

import numpy as np
import pytest

import q8codec
from checkpoints import TINY_LLAMA, TINY_LLAMA_Q8, rewritten
from family_goldens import GOLDENS, small_model
from q8codec import verify_model
from q8codec.files.opening import open_model
from q8codec.files.source import Tensors
from q8codec.transforms import derived
from q8codec.verify.structure.contradictions import contradictions
from support import TINY_Q8, normal

# llama.cpp runs a model without these, so only a source shows that one is lost.
MAY_BE_ABSENT = ("output.", "rope_", "token_types.", "cls.", "dense_")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama") / "m.gguf"
    return Path(q8codec.convert_model(TINY_LLAMA, path).outputs[0])


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"llama.block_count": 3}, "is 3, but the tensors are those of 2 layers"),
        ({"llama.block_count": 1}, "mended.gguf --set llama.block_count=2"),
        ({"llama.block_count": 2**32 - 1}, "those of 2 layers"),
        ({"llama.block_count": None}, "is missing"),
        ({"tokenizer.ggml.eos_token_id": 320}, "is 320, but the vocabulary has 320 tokens"),
        ({"tokenizer.ggml.eot_token_id": -1}, "is -1, but the vocabulary"),
        ({"tokenizer.ggml.token_type": [1] * 319}, "has 319 items, but the vocabulary has 320"),
        ({"tokenizer.ggml.scores": [0.0] * 321}, "has 321 items"),
        (
            {
                "tokenizer.ggml.tokens": [str(id) for id in range(300)],
                "tokenizer.ggml.token_type": None,
            },
            "'token_embd.weight' is (320, 64) in place of (300, 64)",
        ),
        ({"llama.attention.head_count_kv": 4}, "'blk.0.attn_k.weight' is (32, 64) in place of"),
        ({"llama.attention.head_count": None}, "head_count' is missing"),
        ({"llama.attention.head_count": "four"}, "head_count' is 'four'"),
        ({"llama.attention.layer_norm_rms_epsilon": None}, "epsilon' is missing"),
        ({"llama.feed_forward_length": [96] * 3}, "has 3 items, but the model has 2 layers"),
        ({"llama.expert_used_count": 2}, "the model has 0 experts"),
    ],
)
def test_a_key_that_does_not_fit(llama, keys, words):
    (failure,) = verify_model(rewritten(llama, keys)).failures
    assert words in failure


def test_a_source_with_the_same_fault_does_not_excuse_it(llama):
    path = rewritten(llama, {"llama.block_count": 3})
    assert not verify_model(path, path)


def test_experts_that_no_key_calls_for(tmp_path):
    q8codec.convert_model(small_model("mixtral", tmp_path), tmp_path / "m.gguf")
    keys = {"llama.expert_count": None, "llama.expert_used_count": None}
    assert "do not call for" in verify_model(rewritten(tmp_path / "m.gguf", keys)).failures[1]


def test_experts_that_the_file_does_not_have(llama):
    path = rewritten(llama, {"llama.expert_count": 4, "llama.expert_used_count": 2})
    lacking, further = verify_model(path).failures
    assert ("ffn_gate_inp" in lacking, "blk.0.ffn_gate.weight" in further) == (True, True)


@pytest.mark.parametrize(
    ("name", "is_sound"),
    [
        ("blk.0.attn_q_norm.weight", False),
        ("stray.weight", False),
        ("blk.0.attn_q.bias", True),
        ("blk.0.attn_q.scale", True),
    ],
)
def test_a_further_tensor(llama, name, is_sound):
    assert verify_model(rewritten(llama, tensors={name: normal(64)})).ok == is_sound


@pytest.mark.parametrize(("rows", "is_sound"), [(128, True), (192, False)])
def test_a_layer_may_join_its_queries_keys_and_values(llama, rows, is_sound):
    parts = [f"blk.1.attn_{x}.weight" for x in "qkv"]
    path = rewritten(llama, without=parts, tensors={"blk.1.attn_qkv.weight": normal(rows, 64)})
    assert verify_model(path).ok == is_sound


@pytest.mark.parametrize(("rows", "is_sound"), [(2, False), (3, True), (4, True)])
def test_an_unknown_architecture_needs_a_row_for_each_token(tmp_path, rows, is_sound):
    keys = {"general.architecture": "olmo", "tokenizer.ggml.tokens": list("abc")}
    q8codec.write_gguf(tmp_path / "m", {"token_embd.weight": normal(rows, 32)}, keys)
    assert verify_model(tmp_path / "m").ok == is_sound


def test_files_that_are_not_whole_models_are_sound(llama):
    assert verify_model(TINY_Q8)
    assert verify_model(TINY_LLAMA_Q8)
    adapter = {"blk.1.attn_q.weight.lora_a": np.ones((4, 64), np.float32)}
    assert verify_model(rewritten(llama, {"general.type": "adapter"}, tensors=adapter))


@pytest.mark.parametrize("family", GOLDENS)
def test_each_family_is_sound_until_it_loses_or_reshapes_a_tensor(tmp_path, family):
    q8codec.convert_model(small_model(family, tmp_path), tmp_path / "m.gguf", dtype="bf16")
    with open_model(tmp_path / "m.gguf") as model:
        assert contradictions(model) == []
        one_of_each = {re.sub(r"^blk\.\d+", "", name): name for name in reversed(model.tensors)}
        for name in one_of_each.values():
            if name.startswith(MAY_BE_ABSENT) or (family == "llama-biases" and "bias" in name):
                continue
            rest = Tensors({other: t for other, t in model.tensors.items() if other != name})
            assert name in contradictions(model.changed(tensors=rest))[0]
            rest[name] = derived.constant(name, np.ones((7, 3)))
            assert name in contradictions(model.changed(tensors=rest))[0]


def retyped(path, name, dtype):
    with q8codec.open_gguf(path) as model:
        shape = model.tensors[name].shape
    return rewritten(path, tensors={name: np.ones(shape, dtype)})


@pytest.mark.parametrize(
    ("name", "dtype", "words"),
    [
        ("output_norm.weight", "f2", "needs F32 in place of F16"),
        ("rope_freqs.weight", "f2", "needs F32 in place of F16"),
        ("blk.0.ffn_up.weight", "f8", "cannot compute with F64"),
    ],
)
def test_a_type_that_crashes_llama_cpp(llama, tmp_path, name, dtype, words):
    sound = retyped(llama, name, "f4").replace(tmp_path / "sound.gguf")
    spoiled = retyped(llama, name, dtype)
    assert verify_model(sound, require_runnable=True).ok
    assert verify_model(spoiled, spoiled).ok
    for options in ({"require_runnable": True}, {"source": sound}):
        (failure,) = verify_model(spoiled, **options).failures
        assert f"{words} ({name!r})" in failure
    assert words in "".join(verify_model(spoiled, TINY_LLAMA).failures)


@pytest.mark.parametrize("keys", [{"general.architecture": "clip"}, {"general.type": "adapter"}])
def test_the_types_of_a_projector_or_an_adapter_are_not_judged(llama, keys):
    other = rewritten(llama, keys, tensors={"output_norm.weight": np.ones(64, "f2")})
    assert verify_model(other, require_runnable=True).ok


@pytest.mark.parametrize(("number", "is_a_lie"), [(0, True), (1, True), (7, True), (15, False)])
def test_a_file_type_that_promises_more_bits(q8, tmp_path, number, is_a_lie):
    path = tmp_path / "m.gguf"
    q8codec.convert_model(TINY_LLAMA, path, dtype="q4_0", pure=True)
    stamped = rewritten(path, {"general.file_type": number})
    for source in (None, TINY_LLAMA):
        failures = verify_model(stamped, source).failures
        assert ["no matrix has that type" in failure for failure in failures] == [True] * is_a_lie


def test_our_own_file_has_no_false_stamp_and_the_report_names_its_types(q8):
    assert q8("convert", TINY_LLAMA, "m.gguf", "--tensor-type", ".*=q4_0").status == 0
    ran = q8("verify", "m.gguf")
    assert (ran.status, "types of the matrices: 15 Q4_0\n" in ran.out) == (0, True)
