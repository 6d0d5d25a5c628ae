"""FP8 weights times their scales, against ml_dtypes."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import q8codec
from checkpoints import TINY_LLAMA, configure, editing_weights
from gguf_contents import tensors_of
from q8codec import DataError
from support import normal

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
W, ONE = normal(160, 288).astype(E4M3), np.ones(1, np.float32)


def saved(folder, tensors, config=None):
    save_file(tensors, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def scales(*shape, dtype=np.float32):
    return np.random.default_rng(1).uniform(0.01, 0.1, shape).astype(dtype)


def spread(scale, tile, shape):
    for axis, side in enumerate(tile):
        scale = scale.repeat(side, axis)
    return scale[tuple(map(slice, shape))].astype(np.float32)


def tiles(*size):
    return {"quant_method": "fp8", "weight_block_size": size}


@pytest.mark.parametrize("kind", [E4M3, E5M2])
@pytest.mark.parametrize(
    ("shape", "stored", "tile", "config"),
    [
        ((160, 288), (), (160, 288), None),
        ((160, 288), (1,), (160, 288), tiles(128, 128)),
        ((160, 288), (160,), (1, 288), None),
        ((160, 288), (160, 1), (1, 288), None),
        ((160, 288), (2, 3), (128, 128), None),
        ((160, 288), (2, 1, 3, 1), (128, 128), None),
        ((160, 288), (2, 3), (96, 96), tiles(96, 96)),
        ((160, 288), (160, 9), (1, 32), tiles(1, 32)),
        ((160, 96), (2, 1), (128, 128), tiles(128, 128)),
        ((3, 160, 288), (3,), (1, 160, 288), None),
        ((3, 160, 288), (3, 2, 3), (1, 128, 128), None),
        ((2000, 288), (16, 3), (128, 128), None),  # more than one piece
    ],
)
def test_scales_are_applied(tmp_path, kind, shape, stored, tile, config):
    weight, scale = normal(*shape).astype(kind), scales(*stored, dtype=ml_dtypes.bfloat16)
    grid = [-(-size // side) for size, side in zip(shape, tile, strict=True)]
    expected = weight.astype(np.float32) * spread(scale.reshape(grid), tile, shape)
    saved(tmp_path, {"a.weight": weight, "a.weight_scale_inv": scale}, config)
    q8codec.quantize_model(tmp_path, tmp_path / "out")
    assert {name: data.tobytes() for name, (_, data) in tensors_of(tmp_path / "out").items()} == {
        "a.weight": q8codec.encode(expected).tobytes()
    }


@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_inv", "scale_weight"])
def test_verify_applies_them_too(tmp_path, name):
    tensors = {"a.weight": W, f"a.{name}": ONE / 3, "a.input_scale": ONE}
    source = saved(tmp_path, tensors) / "model.safetensors"
    notes = q8codec.quantize_model(source, tmp_path / "out").notes
    assert "'a.input_scale'" in notes[0]
    assert q8codec.verify_model(tmp_path / "out", source, require_exact=True).ok
    saved(tmp_path, tensors | {f"a.{name}": ONE / 2})
    assert not q8codec.verify_model(tmp_path / "out", source).ok


@pytest.mark.parametrize(
    ("others", "config", "words"),
    [
        ({}, None, "has no scale, such as 'a.weight_scale_inv'"),
        ({"a.weight_scale": ONE, "a.weight_scale_inv": ONE}, None, "two scales"),
        ({"a.weight_scale": scales(5, 9)}, None, r"shape \(5, 9\).*128 x 128"),
        ({"a.weight_scale": scales(2, 3)}, tiles(64, 64), "64 x 64"),
        ({"a.weight_scale": scales(2, 3)}, tiles(0, 64), "weight_block_size"),
        ({"a.weight_scale": scales(288)}, None, r"shape \(288,\)"),
        ({"a.weight_scale": np.ones(1, np.uint8)}, None, "is U8"),
        ({"a.weight_scale": ONE, "a.weight_zero_point": ONE}, None, "zero_point"),
        ({"a.weight_scale": ONE * np.nan}, None, "NaN"),
        ({"a.weight_scale": ONE * 3e38}, None, "overflows"),
    ],
)
def test_scales_that_do_not_fit_are_refused(tmp_path, others, config, words):
    with pytest.raises(DataError, match=words):
        q8codec.quantize_model(saved(tmp_path, {"a.weight": W} | others, config), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_convert_scales_before_it_reorders_rows(tmp_path):
    narrow, wide = (shutil.copytree(TINY_LLAMA, tmp_path / name / "model") for name in "ab")
    configure(narrow, {"quantization_config": tiles(8, 32)})
    with editing_weights(narrow) as codes, editing_weights(wide) as values:
        for name in [name for name in codes if "proj" in name]:
            shape = codes[name].shape
            codes[name] = (codes[name] * 20).astype(E4M3)
            codes[f"{name}_scale_inv"] = scale = scales(shape[0] // 8, shape[1] // 32)
            values[name] = codes[name].astype(np.float32) * spread(scale, (8, 32), shape)
        for end in ("k_proj.output_scale", "prob_output_scale"):  # as Quark saves the cache's
            codes[f"model.layers.0.self_attn.{end}"] = scales(1)
    for folder in (narrow, wide):
        q8codec.convert_model(folder, folder / "out")
    assert (narrow / "out").read_bytes() == (wide / "out").read_bytes()
    assert q8codec.verify_model(wide / "out", narrow, require_exact=True).ok
