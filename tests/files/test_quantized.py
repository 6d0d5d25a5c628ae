"""Checkpoints that another tool has quantized, known by their tensors or by their config."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from q8codec import DataError, quantize_model
from q8codec.transforms.weights import open_weights
from support import TINY, normal, symlink

FP8 = ml_dtypes.float8_e4m3fn


def checkpoint(folder, layer, config=None):
    tensors = {f"layers.0.mlp.{name}": np.ones((4, 32), dtype) for name, dtype in layer.items()}
    save_file({"embed.weight": normal(4, 32), **tensors}, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config), "utf-16")
    return folder


@pytest.mark.parametrize(
    ("scheme", "layer"),
    [
        ("packed integers", {"qweight": "i4", "qzeros": "i4", "scales": "f2", "g_idx": "i4"}),
        ("packed integers", {"qweight": "i2", "scales": "f2", "scaled_zeros": "f2"}),
        ("packed integers", {"qweight": "i1", "wscales": "f2"}),
        ("integers with scales", {"q_weight": "i4", "q_scale": "i4", "q_invperm": "i4"}),
        ("packed integers", {"trellis": "i2", "suh": "f2", "svh": "f2"}),
        ("bitsandbytes", {"weight": "u1", "weight.absmax": "f4"}),
        ("bitsandbytes", {"weight": "f2", "weight.absmax": "u1"}),
        ("bitsandbytes", {"weight": "i1", "SCB": "f4"}),
        ("packed integers", {"weight_packed": "i4", "weight_scale": "f2"}),
        ("compressed-tensors", {"compressed": "f2", "bitmask": "u1"}),
        ("HQQ", {"W_q": "u1", "scale": "f2", "zero": "f2"}),
        ("HQQ", {"W_q": "f2", "scale": "f2"}),
        ("MXFP4", {"down_proj_blocks": "u1", "down_proj_scales": "u1"}),
        ("MXFP4", {"mlp1_weight.blocks": "u1", "mlp1_weight.scales": "u1"}),
        ("integers with scales", {"weight": "u4", "scales": "f2", "biases": "f2"}),
        ("integers with scales", {"weight": "u1", "weight_scale": FP8, "weight_scale_2": "f4"}),
        ("AQLM", {"codes": "i2", "codebooks": "f2", "scales": "f2"}),
        ("Quanto", {"weight._data": FP8, "weight._scale": "f2"}),
        ("Quanto", {"weight._data._data": "u1", "weight._scale": "f2"}),
        ("torchao", {"_weight_qdata": FP8, "_weight_scale": "f4"}),
        ("Marlin", {"B": "i4", "s": "f2"}),
        ("integers with scales", {"weight": "i1", "weight_scale": "f4"}),
        ("integers with scales", {"weight": "i1", "scale": "u1"}),
        ("integers with scales", {"weight": "u1", "weight_quant_step_scale": "f4"}),
        ("packed integers", {"qweight": "i4"}),
    ],
)
def test_tensors_show_the_scheme(tmp_path, scheme, layer):
    with pytest.raises(DataError, match=rf"already quantized \({scheme}\), as 'layers.0.mlp"):
        open_weights(checkpoint(tmp_path, layer))


def quantization(**settings):
    return {"quantization_config": settings}


def compressed(*weights, **settings):
    groups = {f"group_{number}": {"weights": each} for number, each in enumerate(weights)}
    return quantization(quant_method="compressed-tensors", config_groups=groups, **settings)


def quark(dtype):
    return quantization(quant_method="quark", global_quant_config={"weight": {"dtype": dtype}})


FLOAT8, FLOAT4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}


@pytest.mark.parametrize(
    ("scheme", "config"),
    [
        ("AWQ", quantization(quant_method="awq", bits=4)),
        ("something-new", quantization(quant_method="something-new")),
        ("an unnamed scheme", quantization(bits=4)),
        ("GPTQ", {"text_config": quantization(quant_method="gptq")}),
        ("MLX", {"quantization": {"bits": 4, "group_size": 64}, **quantization(bits=4)}),
        ("NVFP4", quantization(quant_algo="NVFP4")),
        ("modelopt", quantization(quant_method="modelopt", quant_algo="NVFP4")),
        ("compressed-tensors", compressed({"type": "int", "num_bits": 8})),
        ("compressed-tensors", compressed(FLOAT8, FLOAT4)),
        ("compressed-tensors", compressed(format="pack-quantized")),
        ("compressed-tensors", {"compression_config": compressed(FLOAT4)["quantization_config"]}),
        ("quark", quark("int4")),
    ],
)
def test_the_config_names_the_scheme(tmp_path, scheme, config):
    for source in (checkpoint(tmp_path, {}, config), tmp_path / "model.safetensors"):
        with pytest.raises(DataError, match=rf"already quantized \({scheme}\).*config\.json"):
            open_weights(source)


@pytest.mark.parametrize(
    ("layer", "config"),
    [
        ({"weight": FP8, "weight_scale_inv": "f4"}, quantization(quant_method="fp8")),
        ({"weight": FP8, "weight_scale": "f4"}, quantization(quant_method="fbgemm_fp8")),
        ({"weight": FP8, "weight_scale": "f4"}, compressed(FLOAT8)),
        ({}, quantization(quant_method="modelopt", quant_algo="FP8")),
        ({}, quark("fp8_e4m3")),
        ({}, compressed(None)),
        ({"weight": "f2"}, quantization(quant_method="bitsandbytes", load_in_4bit=True)),  # stale
        ({"weight": "f2"}, quantization(load_in_8bit=True)),
        ({}, compressed(kv_cache_scheme=FLOAT8)),
        (
            {},
            {
                "quantization_config": None,
                "quantization": {"note": 1},
                "text_config": quantization(),
            },
        ),
        ({}, ["not", "an", "object"]),
        ({"q_weight": "f4", "q_scale": "f4", "weight": "f2", "scales": "f2"}, None),
        ({"relative_position_index": "i4", "logit_scale": "f4", "weight": "i1"}, None),
    ],
)
def test_float_weights_pass(tmp_path, layer, config):
    with open_weights(checkpoint(tmp_path, layer, config)) as model:
        assert len(model.tensors) == sum("weight_scale" not in name for name in layer) + 1


def test_a_config_says_nothing_of_a_gguf_beside_it(tmp_path):
    checkpoint(tmp_path, {}, quantization(quant_method="awq"))
    symlink(TINY, tmp_path / "m.gguf")
    assert quantize_model(tmp_path / "m.gguf", tmp_path / "out.gguf").outputs


def test_mlx_as_npz(tmp_path):
    np.savez(tmp_path / "weights.npz", **{"a.weight": np.ones(4, "u4"), "a.scales": np.ones(1)})
    with pytest.raises(DataError, match="integers with scales"):
        open_weights(tmp_path)


def test_only_inspect_takes_one(q8, tmp_path):
    source = checkpoint(tmp_path, {"qweight": "i4", "g_idx": "i4"})
    assert q8("inspect", source).status == 0
    refused = q8("quantize", source, "out.gguf")
    assert refused.status == 2
    assert "already quantized (packed integers)" in refused.err
    assert not (tmp_path / "out.gguf").exists()
