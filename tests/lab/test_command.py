import itertools
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from q8codec import check, decode, encode, write_gguf
from q8codec.files.types import block_type
from q8codec.lab import compare, render_page
from support import TINY, entry, f32, normal, raw_gguf, raw_safetensors, symlink


def test_a_tensors_table(q8):
    x = normal(8, 64, dtype="f2")
    write_gguf("m", {"a": x, "b": -x})
    rows = q8("lab", "m", "--tensor", "a", "--json").json["results"]
    expected = compare(x, types=["Q4_0", "Q4_1"])
    assert [(row["name"], row["rmse"]) for row in rows] == [(r.name, r.rmse) for r in expected]


@pytest.mark.parametrize(
    ("options", "width", "types"),
    [
        ("", 256, "Q4_0 Q4_1 Q4_K Q6_K"),
        ("", 40, ""),
        ("--bits 8", 256, ""),
        ("--bits 4 --bits 3", 256, "Q3_K Q4_0 Q4_1 Q4_K IQ4_NL IQ4_XS"),
        ("--type all", 96, "Q4_0 Q4_1 IQ4_NL Q5_0 Q5_1"),
        ("--bits 4 --type q6_k --type Q8_0 --type Q6_K", 256, "Q6_K"),
    ],
)
def test_which_ggml_types_are_shown(q8, options, width, types):
    np.save("x.npy", normal(2, width))
    ran = q8("lab", "x.npy", *options.split(), "--json")
    shown = [result["name"] for result in ran.json["results"] if result["scheme"] is None]
    assert shown == [*types.split(), "Q8_0"]
    assert ("not whole blocks of 256" in ran.err) == (width != 256)


def test_a_type_that_overflows_is_left_out_unless_it_was_named(q8):
    ran = q8("lab", "--outlier-size", 6e5)
    assert (ran.status, "Q4_0" in ran.out, "left out Q4_0: cannot" in ran.err) == (0, False, True)
    assert q8("lab", "--outlier-size", 6e5, "--type", "Q4_0").status == 2


def test_a_model_is_ranked_worst_first(q8):
    spiky = normal(8, 50)
    spiky[:, 0] = 99
    write_gguf(
        "m", {"calm": normal(8, 64), "spiky": spiky, "norm": normal(64), "ids": np.arange(3)}
    )
    ranking = q8("lab", "m", "--json").json["ranking"]
    assert [tensor["name"] for tensor in ranking] == ["spiky", "calm"]
    assert ranking[0]["rmse"] == check(spiky, encode(spiky, pad=True)).rmse
    assert q8("lab", "m", "--json", "-o", "page.html").json["tensor"] == "spiky"


@pytest.mark.parametrize(
    ("demo", "shape"), [("matrix", [16, 96]), ("points", [100]), ("cluster", [100])]
)
def test_demonstrations_are_seeded(q8, demo, shape):
    first, again, other = (q8("lab", "--demo", demo, "--seed", n, "--json").json for n in (1, 1, 2))
    assert first == again != other
    assert first["shape"] == shape


def test_outliers_cost_the_tensor_scale_most(q8):
    calm, wild = (
        q8("lab", "--outliers", n, "--outlier-size", 50, "--json").json["results"] for n in (0, 1)
    )
    assert wild[0]["rmse"] > 10 * calm[0]["rmse"]
    assert wild[-1]["rmse"] < wild[0]["rmse"] / 3


def test_the_default_demonstration_shows_what_blocks_do(q8):
    rmse = {result["name"]: result["rmse"] for result in q8("lab", "--json").json["results"]}
    assert rmse["8-bit symmetric per block of 32"] < 0.8 * rmse["8-bit symmetric per row"]


@pytest.mark.parametrize(("kind", "type_id"), [("Q4_K", 12), ("Q6_K", 14)])
def test_quantized_tensors_are_ranked_and_studied_as_they_decode(q8, kind, type_id):
    data = np.random.default_rng(0).integers(0, 48, 4 * block_type(kind).bytes_in(256), np.uint8)
    x = decode(data, (4, 256), type=kind)
    raw_gguf(Path("m"), [("a", x.shape, type_id, data), f32("norm", normal(32))])
    ran = q8("lab", "m", "--json", "--bits", 8)
    assert [result["rmse"] for result in ran.json["results"]] == [r.rmse for r in compare(x)]
    assert [tensor["rmse"] for tensor in ran.json["ranking"]] == [compare(x)[-1].rmse]
    assert f"is {kind} already" in ran.err


def test_q8_0_tensors_are_studied_but_not_ranked(q8):
    x = normal(8, 64)
    write_gguf("packed", {"a": encode(x), "norm": normal(64)})
    assert "Rank its source" in q8("lab", "packed", "--json").out
    results = q8("lab", "packed", "--tensor", "a", "--json").json["results"]
    assert results[0]["rmse"] == compare(decode(encode(x)))[0].rmse

    write_gguf("mixed", {"a": encode(x), "b": x})
    ran = q8("lab", "mixed", "--json")
    assert [tensor["name"] for tensor in ran.json["ranking"]] == ["b"]
    assert "leaves out 1 tensor of Q8_0" in ran.err


@pytest.mark.parametrize("shape", [(50, 200), (3, 5, 40), (300,), (9, 512)])
@pytest.mark.parametrize("order", "CF")
def test_sorting_in_place_changes_neither_the_page_nor_the_file(q8, shape, order):
    x = np.asarray(normal(*shape), order=order)
    np.save("x.npy", x)
    types = ["Q4_0", "Q4_K"] if shape[-1] == 512 else ["Q8_0"]
    options = "-o", "page.html", "--trace", "0.5", *(f"--type={name}" for name in types)
    title = q8("lab", "x.npy", *options, "--json").json["tensor"]
    expected = render_page(x, types=types, title=title, trace="0.5")
    same_page = Path("page.html").read_bytes() == expected.encode()
    assert same_page
    np.testing.assert_array_equal(np.load("x.npy"), x)


def test_fp8_weights_are_studied_with_their_scales(q8):
    codes = normal(4, 32).astype(ml_dtypes.float8_e4m3fn)
    header = {
        "a.weight": entry("F8_E4M3", [4, 32], 0, 128),
        "a.weight_scale": entry("F32", [1], 128, 132),
    }
    raw_safetensors(Path("m.safetensors"), header, codes.tobytes() + np.float32(0.25).tobytes())
    results = q8("lab", "m.safetensors", "--json").json["results"]
    assert results[0]["rmse"] == compare(codes.astype("f4") / 4)[0].rmse


def test_a_page_replaces_no_file_unasked_and_no_link(q8):
    Path("old.html").write_text("old")
    symlink("old.html", Path("link.html"))
    assert "exists" in q8("lab", "-o", "old.html").err
    assert "symbolic link" in q8("lab", "-o", "link.html", "--force").err
    assert Path("old.html").read_text() == "old"


def test_trace_and_collisions(q8):
    options = "--bits 4 --mapping zero-point --ties up --range -0.15 0.15 --trace 0.053"
    ran = q8("lab", *options.split(), "--collisions")
    assert "0.02 2.65 3 8 11 11 0.06 +0.007 0.05 <= x < 0.07" in " ".join(ran.out.split())
    assert "on code 15" in ran.out


@pytest.mark.parametrize(
    "values", [np.zeros((3, 40)), np.ones(1), np.float32(2), np.full((2, 1), 1e-40)]
)
def test_degenerate_tensors_get_a_page(q8, values):
    np.save("x.npy", values)
    assert q8("lab", "x.npy", "-o", "page.html", "--trace", 1, "--collisions").status == 0


@pytest.mark.parametrize("bits", [[8], [4, 8], [2, 3, 4, 5, 6, 7, 8, 16]])
def test_the_page_is_under_10_mb(q8, bits):
    np.save("x.npy", normal(400, 512))
    assert (
        q8(
            "lab", "x.npy", "-o", "page.html", *itertools.chain(*(("--bits", b) for b in bits))
        ).status
        == 0
    )
    assert Path("page.html").stat().st_size < 10e6


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("m --tensor nan", "tensor 'nan': NaN at index (1, 2)"),
        ("m --tensor empty", "no values"),
        ("m", "tensor 'nan'"),
        ("--range 2 1", "must be below"),
        ("--demo points --between 2 1", "must be below"),
        ("--type Q4_K", "Q4_K cannot hold these values: rows of 96 values"),
        ("--type Q4_K_M", "its types are Q8_0, Q2_K"),
        ("--block-size 0", "block size"),
        ("--trace 0,5", "decimal number"),
        ("--trace 1e7", "cannot trace 1e7"),
        ("ids", "no matrix"),
        ("--scale-bits " + "9" * 400, "scale bits must be at most 64"),
        ("-o folder/", "names a folder"),
        ("m --trace x", "decimal number"),
        ("--outliers 9999", "room for"),
        ("--outlier-size nan", "NaN"),
        ("m --seed 1", "cannot be used with"),
        ("m -o m --force", "is the input"),
        (f"{TINY.name} --tensor blk.0.attn_qq.weight", "did you mean 'blk.0.attn_q.weight'"),
    ],
)
def test_bad_input(q8, command, words):
    x = normal(2, 32)
    x[1, 2] = np.nan
    write_gguf("m", {"nan": x, "empty": x[:0]})
    write_gguf("ids", {"a": np.ones((2, 32), "i4"), "norm": normal(32)})
    Path(TINY.name).write_bytes(TINY.read_bytes())
    ran = q8("lab", *command.split())
    assert ran.status == 2
    assert words in ran.err
