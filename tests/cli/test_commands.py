import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from q8codec import decode, encode, open_gguf, write_gguf
from q8codec.files import tensor
from support import MODELS, Q8, TINY, TINY_Q8, block_bytes, normal, raw_safetensors, symlink


@pytest.mark.parametrize("shape", [(5, 64), (40, 45), (2, 3, 333), (1000,), (0, 40)])
@pytest.mark.parametrize("dtype", ["f4", ">f2", "i2", ml_dtypes.bfloat16])
@pytest.mark.parametrize("order", "CF")
def test_encode_and_decode(q8, monkeypatch, shape, dtype, order):
    monkeypatch.setattr(tensor, "PIECE_VALUES", 160)
    x = (normal(*shape) * 9).astype(dtype, order=order)
    np.save("x.npy", x)
    assert q8("encode", "x.npy", "x.q8", "--pad", "--json").json["shape"] == list(shape)
    assert Path("x.q8").read_bytes() == encode(x, pad=True).tobytes()
    assert q8("decode", "x.q8", "y.npy", "--shape", ",".join(map(str, shape))).status == 0
    np.testing.assert_array_equal(np.load("y.npy"), decode(encode(x, pad=True), shape), strict=True)


def test_encode_refined(q8):
    np.save("x.npy", normal(64))
    q8("encode", "x.npy", "x.q8", "--method", "refined")
    assert Path("x.q8").read_bytes() == encode(normal(64), method="refined").tobytes()


@pytest.mark.parametrize("shape", ["256,64", "256x64", "(256, 64)", "[256 64]"])
@pytest.mark.parametrize(("name", "dtype"), [("f16", "f2"), ("BF16", ml_dtypes.bfloat16)])
def test_decode_from_inside_a_gguf(q8, shape, name, dtype):
    offset = q8("inspect", TINY_Q8, "--tensor", "output.weight", "--json").json["offset"]
    q8("decode", TINY_Q8, "y.npy", "--offset", offset, "--shape", shape, "--dtype", name)
    with open_gguf(TINY_Q8) as f:
        np.testing.assert_array_equal(
            np.load("y.npy").view(dtype), f.tensors["output.weight"].decode(dtype)
        )


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("encode odd.npy out", "--pad"),
        ("encode nan.npy out --pad", "NaN at index (1, 0)"),
        ("encode bytes.npy out", "uint8"),
        ("encode absent.npy out", "cannot read absent.npy: No such file"),
        ("encode tiny out", "is GGUF, not npy"),
        ("decode blocks out --shape 3,32", "needs 102 bytes"),
        ("decode blocks out --shape two", "not a shape"),
        ("decode blocks out --offset 1", "left over"),
        ("decode blocks out --offset 99", "past the end"),
        ("decode blocks out", "block 1"),
        ("decode odd.npy out", "is npy, not bare blocks"),
        ("decode empty.safetensors out", "is safetensors, not bare blocks"),
        ("quantize tiny out Q8_0 99999999", "from 1 to 65,536"),
        ("quantize tiny tiny --dry-run", "is the input"),
        ("quantize tiny absent/out --dry-run", "No such file"),
        ("quantize tiny out/", "names a folder"),
        ("quantize tiny out.safetensors", "name it .gguf"),
        ("quantize tiny", "Name the file to write"),
        ("quantize tiny out IQ2_L", "must be one of"),
        ("quantize tiny out --threads 0", "threads must be"),
        ("quantize tiny out Q8_0 many", "thread count"),
        ("quantize tiny absent/out", "out: No such file"),
        ("quantize tiny . --force", "a folder"),
        ("quantize odd.npy out --keep-split", "only a GGUF"),
        ("dequantize tiny out.gguf --tensor nope", "no tensor is named 'nope'"),
        ("inspect tiny --tensor output.weight --block 0", "is F16"),
        ("inspect tiny --block 0", "needs --tensor"),
        ("inspect tiny --key general.architectur", "did you mean"),
        ("verify tiny --require-exact", "needs --source"),
        ("verify odd.npy", "not GGUF"),
        ("nonsense", "No such command"),
    ],
)
def test_errors_exit_2_with_the_cause_and_no_output(q8, command, words):
    np.save("odd.npy", normal(2, 33))
    np.save("nan.npy", [[0.0], [np.nan]])
    np.save("bytes.npy", np.zeros(32, "u1"))
    block_bytes([0, 0x7C00], 0).tofile("blocks")
    raw_safetensors(Path("empty.safetensors"), b"{}".ljust(26))
    shutil.copy(TINY, "tiny")
    before, ran = set(os.listdir()), q8(*command.split())
    assert (ran.status, ran.out, set(os.listdir())) == (2, "", before)
    assert words in ran.err


@pytest.mark.parametrize(
    "words", [["out"], ["out", "Q8_0"], ["out", "q8_0", "2"], ["out", "7"], ["Q8_0"]]
)
def test_quantize_takes_llama_quantizes_arguments(q8, words):
    ran = q8("quantize", shutil.copy(TINY, "in"), *words)
    assert (
        Path("out" if words[0] == "out" else "ggml-model-Q8_0.gguf").read_bytes()
        == TINY_Q8.read_bytes()
    )
    assert "packed  14 tensors" in ran.out
    assert "a single row" in ran.out


def test_a_dry_run_gives_totals_and_writes_nothing(q8):
    totals, listed = (q8("quantize", TINY, "--dry-run", *more).out for more in ([], ["--all"]))
    assert "in all  19 tensors  197.9 kB -> 105.7 kB  8.58 bits a weight" in totals
    assert listed.endswith(totals)
    assert [text.count("blk.1.") for text in (totals, listed)] == [0, 8]
    assert "asked to keep" in q8("quantize", TINY, "out", "--dry-run", "--keep", "blk.1.*").out
    assert q8("quantize", TINY, "--dry-run", "--json").json["bytes"] == TINY_Q8.stat().st_size
    assert not os.listdir()


def test_an_existing_output_needs_force(q8):
    Path("out").write_text("earlier")
    assert "--force" in q8("quantize", TINY, "out").err
    assert Path("out").read_text() == "earlier"
    assert q8("quantize", TINY, "out", "--force").status == 0
    assert Path("out").read_bytes() == TINY_Q8.read_bytes()


@pytest.mark.parametrize("link", [os.link, symlink])
@pytest.mark.parametrize("command", ["quantize", "dequantize"])
def test_no_input_is_an_output_even_through_a_link(q8, link, command):
    first, second, _ = (shutil.copy(shard, ".") for shard in sorted(MODELS.glob("split-0*")))
    link(second, "link.gguf")
    for dest in (first, second, "link.gguf"):
        assert "is the input" in q8(command, first, dest, "--force").err
    assert Path(second).read_bytes() == (MODELS / second).read_bytes()


def test_verify_exit_statuses(q8):
    q8("quantize", TINY, "refined", "--method", "refined")
    ran = q8("verify", "refined", "--source", TINY)
    assert ran.status == 0
    assert "made by the refined method" in ran.out
    assert q8("verify", "refined", "--source", TINY, "--require-exact").status == 0
    assert q8("verify", TINY_Q8, "--source", TINY, "--require-exact", "--require-ggml").status == 0
    write_gguf("long", {"n" * 64: np.ones((2, 32), "f4")})
    assert [q8("verify", "long", *more).status for more in ([], ["--require-ggml"])] == [0, 1]
    Path("cut").write_bytes(TINY_Q8.read_bytes()[:-40])
    ran = q8("verify", "cut", "--json")
    assert (ran.status, ran.json["ok"]) == (1, False)
    assert "truncated" in ran.json["failures"][0]


def test_json_has_null_for_an_infinite_snr(q8):
    write_gguf("in", {"a.weight": np.zeros((2, 32), "f4")})
    q8("quantize", "in", "out")
    assert (
        q8("verify", "out", "--source", "in", "--json").json["tensors"][0]["check"]["snr_db"]
        is None
    )


def test_inspect(q8):
    packed = block_bytes([0x3C00, 0, 1, 0xC000, 0x7C00], np.arange(32))
    write_gguf("m", {"t": packed, "f": np.zeros(3, "f2")}, {"words": list("abcdefghij"), "n": 3})
    facts = q8("inspect", "m", "--json").json
    assert facts["metadata"]["words"] == {
        "type": "STRING[]",
        "length": 10,
        "value": list("abcdefgh"),
    }
    assert [(t["type"], t["bits_per_weight"]) for t in facts["tensors"]] == [
        ("Q8_0", 8.5),
        ("F16", 16),
    ]
    assert q8("inspect", "m", "--key", "words").json == list("abcdefghij")
    assert q8("inspect", "m", "--tensor", "t", "--json").json["scales"] == {
        "blocks": 5, "not_finite": 1, "zero": 1, "subnormal": 1, "negative": 1,
        "min": -2, "median": 0, "max": 1, "mean": (2**-24 - 1) / 4,
    }  # fmt: skip
    block = q8("inspect", "m", "--tensor", "t", "--block", 3, "--json").json["block"]
    assert (block["bytes"][:11], block["scale"], block["values"][2]) == ("00 c0 00 01", -2, -4)
    assert "STRING[10]" in q8("inspect", "m").out
    assert "subnormal" in q8("inspect", "m", "--tensor", "t").out
    assert "-62" in q8("inspect", "m", "--tensor", "t", "--block", 3).out
    assert "no block 5" in q8("inspect", "m", "--tensor", "t", "--block", 5).err


@pytest.mark.parametrize(
    "command",
    [
        "inspect in",
        "quantize in x --dry-run --all",
        "verify out --source in --all",
        "lab in --trace 1",
        "inspect in --tensor red",
    ],
)
def test_text_from_files_cannot_steer_the_terminal(q8, command):
    name = "\x1b[31mred\n\u202e\x9b\udcff.weight"
    write_gguf("in", {name: normal(2, 32), "b": normal(2, 32)}, {name: name})
    q8("quantize", "in", "out")
    ran = q8(*command.split())
    assert r"\x1b[31mred\n\u202e\x9b\udcff" in ran.out + ran.err
    assert (ran.out + ran.err).replace("\n", "").isprintable()


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "cp437"])
def test_consoles_that_are_not_utf_8(tmp_path, encoding):
    write_gguf(tmp_path / "m", {"模型": normal(32)})
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    out = subprocess.check_output([*Q8, "inspect", tmp_path / "m"], env=environment)
    assert rb"\u6a21\u578b" in out


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar_and_stdout_only_the_result(tmp_path):
    screen, terminal = os.openpty()
    command, environment = [*Q8, "quantize", TINY, tmp_path / "out"], os.environ | {"TERM": "xterm"}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment)
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # how Linux ends a terminal's output
        while more := os.read(screen, 4096):
            shown += more
    os.close(screen)
    assert b"quantizing" in shown
    assert process.communicate()[0].startswith(b"packed")


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        (["inspect", "absent.gguf", "--json"], "FileError", "absent.gguf"),
        (["inspect", "--json", "--nonsense"], "NoSuchOption", "--nonsense"),
        (["quantize", "--json"], "MissingParameter", "SOURCE"),
    ],
)
def test_with_json_an_error_is_json(q8, arguments, kind, words):
    ran = q8(*arguments)
    assert (ran.status, ran.json["ok"], ran.json["error_type"]) == (2, False, kind)
    assert words in ran.json["error"]
    assert words in ran.err
    assert q8(*(word for word in arguments if word != "--json")).out == ""


def test_an_argument_cannot_steer_the_terminal(q8):
    assert "(\\x1b]0;x)" in q8("inspect", "a", "\x1b]0;x").err
    assert "\nCommands:\n" in q8().err
