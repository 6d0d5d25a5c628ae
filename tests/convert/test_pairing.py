"""`verify` and `diff`, between a converted file and its Hugging Face source."""

import pytest

import q8codec
from checkpoints import TINY_LLAMA, TINY_LLAMA_Q8, configure, editing_weights, rewritten
from q8codec import DataError, verify_model


@pytest.fixture
def converted(tmp_path):
    return q8codec.convert_model(TINY_LLAMA, tmp_path / "out.gguf").outputs[0]


def test_every_tensor_is_proved(q8, converted):
    report = q8("verify", converted, "--source", TINY_LLAMA, "--require-exact", "--json")
    assert (report.status, len(report.json["tensors"]), report.json["notes"]) == (0, 21, [])


def test_the_tensors_and_hyperparameters_of_llama_cpps_converter_pass():
    report = verify_model(TINY_LLAMA_Q8, TINY_LLAMA)
    assert sum(tensor.status == "exact" for tensor in report.tensors) == 15
    # That file was made without a tokenizer.
    assert {failure.split(".")[0] for failure in report.failures} == {"key 'tokenizer"}


def test_rows_in_the_checkpoints_order_fail(folder, converted):
    with editing_weights(folder) as weights:
        name = "model.layers.1.self_attn.k_proj.weight"
        weights[name] = weights[name].reshape(2, 8, 2, 64).swapaxes(1, 2).reshape(32, 64)
    (failure,) = verify_model(converted, folder).failures
    assert "blk.1.attn_k.weight" in failure


@pytest.mark.parametrize("name", ["rope_freqs.weight", "blk.1.ffn_up.weight"])
def test_a_lost_tensor_fails(converted, name):
    failures = verify_model(rewritten(converted, without=[name]), TINY_LLAMA).failures
    assert failures
    assert all(name in failure for failure in failures)


def test_other_rope_settings_fail(folder, converted):
    rope = {"rope_type": "llama3", "factor": 8.01, "low_freq_factor": 1, "high_freq_factor": 4}
    configure(folder, {"rope_scaling": rope | {"original_max_position_embeddings": 64}})
    (failure,) = verify_model(converted, folder).failures
    assert "rope_freqs.weight" in failure


def test_an_unknown_family_is_named(folder, converted):
    configure(folder, {"model_type": "olmo"})
    with pytest.raises(DataError, match="olmo"):
        verify_model(converted, folder)


def test_diff(tmp_path, converted):
    wide = q8codec.convert_model(TINY_LLAMA, tmp_path / "bf16.gguf", dtype="bf16").outputs[0]
    for pair in [(TINY_LLAMA, converted), (converted, TINY_LLAMA)]:
        report = q8codec.diff_models(*pair)
        assert (report.metadata, report.only_in_a, report.only_in_b) == ([], [], [])
        assert 40 < report.total.snr_db < 50
    assert q8codec.diff_models(TINY_LLAMA, wide).total.max_error == 0
