"""Every block type, through the public calls. test_kernels.py runs them on other CPUs."""

import os
import re

import gguf
import ml_dtypes
import numpy as np
import pytest

import block_types
import codebooks
import llama_cpp
from q8codec import DataError, blocks, decode, dequantize_model, open_gguf
from q8codec.codec.runs import require_finite_blocks
from q8codec.files.opening import open_model
from q8codec.files.values import values_of
from q8codec.formats.codebooks import codebook
from q8codec.formats.registry import FORMAT_IDS, format_named
from support import ROOT, TINY, TINY_Q8, entry, normal, python, raw_gguf, raw_safetensors
from type_goldens import golden_blocks

each_type = pytest.mark.parametrize("name", block_types.NAMES)


def fields_text(dtype):
    def text(name):
        base, shape = dtype[name].base, dtype[name].shape
        kind = f"({fields_text(base)})" if base.names else base.name
        count = f"{shape[0]} " if shape else ""
        return f"`{name}` {count}{'' if shape and kind == 'uint8' else kind}".strip()

    return ", ".join(map(text, dtype.names))


def layout_row(name):
    f = format_named(name)
    return f"| {name} | {f.id} | {f.block_values} | {f.block_bytes} | {fields_text(f.dtype)} |"


@pytest.mark.parametrize("name", FORMAT_IDS)
def test_the_registry_the_schema_and_the_spec_agree(name):
    assert format_named(name).name == name
    assert format_named(name).schema.sizeof() == format_named(name).block_bytes
    assert layout_row(name) in (ROOT / "spec/types.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("command", "compiles"),
    [
        (["inspect", TINY_Q8], False),
        (["edit", TINY_Q8, "out.gguf", "--set", "llama.context_length=9"], False),
        (["quantize", TINY, "out.gguf", "--dry-run"], False),
        (["quantize", TINY, "out.gguf"], True),
    ],
)
def test_llvm_is_loaded_only_to_compile(tmp_path, command, compiles):
    code = "import sys, q8codec.cli.app as a; assert not a.run(sys.argv[1:]); print(*sys.modules)"
    assert ("llvmlite.binding" in python(code, *command, cwd=tmp_path)) == compiles


def test_a_type_that_is_not_used_is_not_imported():
    loaded = python(
        "import sys, q8codec; q8codec.decode(bytes(144), type='q4_k'); print(*sys.modules)"
    )
    assert "formats.k_quants" in loaded
    assert not re.search(r"formats\.(iq|codebooks|ternary|minifloats|simple)", loaded)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Q4_K_M", "mix of types"),
        ("iq2_m", "mix of types"),
        ("Q8_1", "one of Q8_0"),
        (2, "not '2'"),
    ],
)
def test_other_names_are_refused(name, words):
    with pytest.raises(DataError, match=words):
        decode(bytes(144), type=name)


@each_type
def test_shapes_strides_threads_and_records(name):
    packed, values = golden_blocks(name)
    count = 600_000 // values.shape[1]  # enough for several pieces
    packed, values = (np.resize(a, (count, a.shape[1])) for a in (packed, values))
    assert decode(packed, type=name, threads=2).tobytes() == values.tobytes()
    assert decode(packed[::-2], type=name).tobytes() == values[::-2].tobytes()
    assert decode(blocks(packed, type=name), -1, type=name).tobytes() == values.tobytes()
    if values.shape[1] > 1:
        trimmed = decode(packed, (count, values.shape[1] - 3), type=name)
        assert trimmed.tobytes() == values[:, :-3].tobytes()
        with pytest.raises(DataError, match=f"multiple of a block's {packed.shape[1]}"):
            decode(packed.ravel()[1:], type=name)


@pytest.mark.parametrize("name", sorted(set(block_types.NAMES) - {"NVFP4"}))  # it has no NaN
def test_the_first_block_that_is_not_finite_is_named(name):
    packed, _ = golden_blocks(name)
    packed = np.resize(packed, (300, packed.shape[1]))
    require_finite_blocks(format_named(name), packed, 0)
    packed[[133, 140, 299]] = 0xFF
    message = rf"block 133 \(at byte {133 * packed.shape[1]}\) .* not {name}"
    with pytest.raises(DataError, match=message):
        decode(packed, type=name)
    with pytest.raises(DataError, match=message):
        require_finite_blocks(format_named(name), packed[100:], 100)


@pytest.mark.parametrize(("name", "field"), [("Q4_1", "minimum"), ("Q4_K", "minimum_scale")])
def test_a_minimum_that_is_not_finite_is_named(name, field):
    records = np.zeros(3, format_named(name).dtype)
    records[field][2] = -np.inf
    with pytest.raises(DataError, match=f"block 2 .* the {field} -inf"):
        decode(records, type=name)


def test_a_finite_scale_can_still_overflow():
    records = np.zeros(2, format_named("Q8_K").dtype)
    records["scale"], records["codes"][:, 9] = 3.4e38, [1, 2]
    assert decode(records[:1], type="Q8_K")[9] == np.float32(3.4e38)
    with pytest.raises(DataError, match=r"block 1 .* not finite"):
        decode(records, type="Q8_K")
    with pytest.raises(DataError, match=r"block 0 holds 3.39\d*e\+38, .* too large for bfloat16"):
        decode(records, type="Q8_K", dtype="bf16")


@pytest.mark.parametrize("name", ["Q6_K", "IQ4_XS"])  # whose values outgrow their scales the most
def test_float16_overflow_is_found_at_every_scale(name):
    record = np.zeros(1, format_named(name).dtype)
    record["group_scales"] = -128 if name == "Q6_K" else 0
    for scale in np.arange(7, 17, 0.125):
        record["scale"] = scale
        if np.abs(decode(record, type=name)).max() < 65520:
            assert np.isfinite(decode(record, type=name, dtype="f16")).all()
        else:
            with pytest.raises(DataError, match="too large for float16"):
                decode(record, type=name, dtype="f16")


@each_type
@pytest.mark.parametrize("order", "<>")
def test_tensors_rows_and_inspect(q8, tmp_path, name, order):
    packed, values = golden_blocks(name)
    records = blocks(packed, type=name)
    stored = records.astype(records.dtype.newbyteorder(order)).tobytes()
    path = raw_gguf(tmp_path / "m", [("t", values.shape, FORMAT_IDS[name], stored)], order=order)
    with open_gguf(path) as model:
        assert model.tensors["t"].decode().tobytes() == values.tobytes()
        assert model.tensors["t"][[3, 1]].tobytes() == values[[3, 1]].tobytes()
    block = q8("inspect", path, "--tensor", "t", "--block", 1, "--json").json["block"]
    assert block["values"] == values[1].tolist()
    first_field = records.dtype.names[0]
    assert block[first_field] == records[1, 0][first_field].tolist()
    assert first_field in q8("inspect", path, "--tensor", "t", "--block", 1).out
    assert q8("inspect", path, "--tensor", "t").status == 0


def test_inspect_shows_a_damaged_block(q8, tmp_path):
    path = raw_gguf(tmp_path / "m", [("t", (64,), 2, bytes(18) + b"\xff" * 18)])
    out = q8("inspect", path, "--tensor", "t", "--block", 1).out
    assert re.search(r"codes +255.*fault +block 1 .* the scale nan", out, re.S)


def test_a_model_of_every_type_is_dequantized(tmp_path):
    goldens = {name: golden_blocks(name) for name in block_types.NAMES}
    tensors = [(n, x.shape, FORMAT_IDS[n], data.tobytes()) for n, (data, x) in goldens.items()]
    dequantize_model(raw_gguf(tmp_path / "m", tensors), tmp_path / "out.gguf", dtype="f32")
    read = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "out.gguf").tensors}
    for name, (_, values) in goldens.items():
        assert read[name].tobytes() == values.tobytes()


def test_safetensors_f8_e4m3_is_the_same_format(tmp_path):
    data = bytes(code for code in range(256) if code & 127 != 127)
    path = raw_safetensors(tmp_path / "m", {"t": entry("F8_E4M3", [254], 0, 254)}, data)
    expected = np.frombuffer(data, ml_dtypes.float8_e4m3fn).astype(np.float32)
    with open_model(path) as model:
        assert values_of(model.tensors["t"]).tobytes() == expected.tobytes()


@pytest.mark.llama
@each_type
def test_against_both_builds_of_ggml(name):
    """The newer build is compiled for this CPU, so its compiler may fuse products and sums."""
    kind, format = llama_cpp.block_type(name), format_named(name)
    assert kind[:3] == (format.id, format.block_values, format.block_bytes)
    arbitrary = block_types.finite_only(block_types.random_blocks(name, 1 << 16), name)
    for packed in (arbitrary, llama_cpp.quantize_as(normal(16, 1024), name)):
        ours = decode(packed, type=name).tobytes()
        for newer in (False, True):
            assert ours == llama_cpp.dequantize(packed, name, newer).tobytes()


@pytest.mark.llama
@pytest.mark.parametrize("name", codebooks.PROBES)
def test_the_codebooks_are_the_librarys(name):
    np.testing.assert_array_equal(codebook(name.lower()), codebooks.recover(name), strict=True)


FORK_DURING_AN_IMPORT = """
import os, signal, sys, threading, time, warnings
from q8codec import decode
warnings.simplefilter("ignore")  # Python's own warning about forking with threads
importing = threading.Event()
def pause(event, arguments):
    if event == "exec" and "ternary" in arguments[0].co_filename and not importing.is_set():
        importing.set()
        time.sleep(0.2)
sys.addaudithook(pause)
threading.Thread(target=lambda: decode(bytes(66), type="TQ2_0")).start()
importing.wait()
if not (child := os.fork()):
    signal.alarm(30)
    os._exit(decode(bytes(66), type="TQ2_0").size != 256)
print(os.waitpid(child, 0)[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_a_type_is_imported_can_use_it():
    assert python(FORK_DURING_AN_IMPORT).strip() == "0"
