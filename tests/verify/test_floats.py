"""Tensors of plain floats pass only as their source's values, or a true rounding of them."""

from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from adapter_folders import write_adapter
from checkpoints import editing_weights, rewritten
from family_goldens import small_model
from q8codec import convert_model, open_gguf, verify_model
from support import TINY_LLAMA, normal

QUERY = "blk.0.attn_q.weight"


def in_float32(source, folder):
    return Path(convert_model(source, folder / "f32.gguf", dtype="f32").outputs[0])


def status_after(change, name, model, source):
    with open_gguf(model) as file:
        values = change(np.array(file.tensors[name])).astype("f4")
    report = verify_model(rewritten(model, tensors={name: values}), source, tensors_only=True)
    return next(tensor.status for tensor in report.tensors if tensor.name == name)


def in_bfloat16(x):
    return x.astype(bfloat16).astype("f4")


def summed_otherwise(x):
    return x + np.abs(x).max() * np.float32(2**-22)


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (summed_otherwise, "close"),
        (lambda x: in_bfloat16(summed_otherwise(x * np.float32(1 + 2**-23))), "close"),
        (lambda x: x * 1.007, "failed"),
        (lambda x: x * 1.0001, "failed"),
        (lambda x: in_bfloat16(x * 1.003), "failed"),
    ],
)
def test_a_merge_may_differ_only_by_its_order_of_sums(tmp_path, change, status):
    adapter = write_adapter(tmp_path / "adapter", TINY_LLAMA)
    assert status_after(change, QUERY, in_float32(adapter, tmp_path), adapter) == status


def test_rope_factors_never_pass_through_16_bits(tmp_path):
    model = in_float32(TINY_LLAMA, tmp_path)
    for source in (TINY_LLAMA, model):
        assert status_after(in_bfloat16, "rope_freqs.weight", model, source) == "failed"


def test_nor_does_a_norm_to_which_the_converter_adds_one(tmp_path):
    folder = small_model("gemma3-vision", tmp_path)
    with editing_weights(folder) as weights:
        weights.update({n: (normal(*w.shape) / 9).astype(bfloat16) for n, w in weights.items()})
    model = in_float32(folder, tmp_path)
    assert status_after(np.copy, "output_norm.weight", model, folder) == "equal"
    assert status_after(in_bfloat16, "output_norm.weight", model, folder) == "failed"
