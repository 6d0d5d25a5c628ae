"""Importances of zero for a whole group, under which ggml loses the values."""

import numpy as np
import pytest

import llama_cpp
from fuzz_imatrix import dat_bytes
from q8codec import check, decode, encode, open_gguf, quantize_model, verify_model, write_gguf
from q8codec.formats.registry import ENCODED_FORMATS, format_named, takes_importances
from support import normal

TYPES = [name for name in ENCODED_FORMATS if name != "Q8_0" and takes_importances(name)]
VALUES = normal(32, 512) / 50


def zeros_for(columns, zero=0):
    importance = np.exp(normal(512, seed=1) / 4)
    importance[256 : 256 + columns] = zero
    return importance


def error(decoded, columns):
    return np.linalg.norm((decoded - VALUES)[:, 256 : 256 + columns])


@pytest.mark.parametrize("zero", [0, 1e-43, 1e-25])
@pytest.mark.parametrize("kind", TYPES)
def test_the_values_are_kept(kind, zero):
    if (kind, zero) == ("IQ3_S", 1e-43):
        pytest.skip("IQ3_S loses values only under subnormal importances, and keeps ggml's bytes")
    group = format_named(kind).lost_group or 256
    packed = encode(VALUES, type=kind, importance=zeros_for(group, zero))
    usual = encode(VALUES, type=kind, importance=zeros_for(0))
    assert error(decode(packed), group) < 1.3 * error(decode(usual), group)
    assert check(VALUES, packed, importance=zeros_for(group, zero)).exact


@pytest.mark.llama
@pytest.mark.parametrize("kind", TYPES)
def test_we_depart_from_ggml_just_where_it_loses_them(kind):
    group = format_named(kind).lost_group
    fewer = zeros_for(group - 1 if group else 256)
    ours = encode(VALUES, type=kind, importance=fewer)
    assert ours.tobytes() == llama_cpp.encode(VALUES, kind, fewer).tobytes()
    if group:
        theirs = llama_cpp.encode(VALUES, kind, zeros_for(group))
        lost = error(llama_cpp.dequantize(theirs, kind), group)
        assert lost > 0.6 * error(0, group)
        assert not check(VALUES, theirs, type=kind, importance=zeros_for(group)).ok


@pytest.mark.parametrize(("kind", "columns"), [("Q4_0", 32), ("Q6_K", 16), ("Q4_K", 256)])
def test_a_file_has_the_arrays_bytes_and_a_note(tmp_path, kind, columns):
    name, source, matrix = "blk.0.ffn_up.weight", tmp_path / "in.gguf", tmp_path / "imatrix.dat"
    write_gguf(source, {name: VALUES}, {"general.architecture": "test"})
    for importance in (zeros_for(columns - 1), zeros_for(columns)):
        matrix.write_bytes(dat_bytes({name: importance}))
        options = {"type": kind, "pure": True, "imatrix": matrix, "force": True}
        summary = quantize_model(source, tmp_path / "o.gguf", **options)
        is_noted = any("no importance" in note for note in summary.notes)
        assert is_noted == (not importance[255 + columns])
        assert verify_model(tmp_path / "o.gguf", source, imatrix=matrix).exact
        with open_gguf(tmp_path / "o.gguf") as model:
            packed = encode(VALUES, type=kind, importance=importance / 10)  # the file has 10 calls
            assert model.tensors[name].raw.tobytes() == packed.tobytes()
