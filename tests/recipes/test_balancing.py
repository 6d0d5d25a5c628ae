"""`--balance`: the tensors that spec/balancing.md states, the record, and what is refused."""

import hashlib
import subprocess

import gguf
import numpy as np
import pytest

from checkpoints import rewritten
from family_goldens import small_model
from fuzz_imatrix import dat_bytes
from gguf_contents import tensors_of
from importances import uneven_sums, write_imatrix
from q8codec import (
    DataError,
    convert_model,
    diff_models,
    encode,
    open_gguf,
    quantize_model,
    verify_model,
    write_gguf,
)
from support import Q8, normal

RECORD = "quantize.balance.exponent"
KEYS = {
    "general.architecture": "llama",
    "llama.block_count": np.uint32(1),
    "llama.context_length": np.uint32(64),
    "llama.embedding_length": np.uint32(256),
    "llama.feed_forward_length": np.uint32(768),
    "llama.expert_count": np.uint32(3),
    "llama.expert_used_count": np.uint32(2),
    "llama.attention.layer_norm_rms_epsilon": np.float32(1e-5),
    "llama.attention.head_count": np.uint32(4),
    "llama.attention.head_count_kv": np.uint32(2),
}
SHAPES = {
    "attn_norm.weight": (256,),
    "attn_q.weight": (256, 256),
    "attn_k.weight": (128, 256),
    "attn_v.weight": (128, 256),
    "attn_v.bias": (128,),
    "attn_output.weight": (256, 256),
    "ffn_norm.weight": (256,),
    "ffn_gate_inp.weight": (3, 256),
    "ffn_gate_exps.weight": (3, 768, 256),
    "ffn_up_exps.weight": (3, 768, 256),
    "ffn_down_exps.weight": (3, 256, 768),  # two pieces, which meet within an expert
}
TENSORS = {
    "token_embd.weight": normal(40, 256),
    "output_norm.weight": normal(256, seed=1),
    **{f"blk.0.{name}": normal(*SHAPES[name], seed=seed) for seed, name in enumerate(SHAPES, 2)},
}


@pytest.fixture
def model(tmp_path):
    write_gguf(tmp_path / "plain.gguf", TENSORS, KEYS)
    return tmp_path / "plain.gguf"


@pytest.fixture
def matrix(model):
    return write_imatrix(model.with_name("imatrix.gguf"), uneven_sums(model))


def balance(model, matrix, kind="F32", **options):
    """The output, and its notes as one text."""
    path = matrix.with_name("even.gguf")
    options |= {"imatrix": matrix, "balance": True, "force": True}
    return path, " ".join(quantize_model(model, path, type=kind, **options).notes)


def values_in(path):
    with open_gguf(path) as file:
        return {name.removeprefix("blk.0."): t[:] for name, t in file.tensors.items()}


def by_the_spec(sums, exponent):
    """The tensors and the importances, with `pow` for the square roots."""

    def factors(m):
        median = np.sort(m.ravel())[m.size // 2]
        return np.clip((m.astype(float) / median) ** exponent, 1, 8)

    m = {name.split(".")[2]: values for name, values in sums.items()}
    attention, mixed = factors(m["attn_q"]), factors(m["ffn_gate_inp"])
    heads = factors(m["attn_output"].reshape(2, 2, 64).sum(axis=1))
    wide = np.array([factors(row) for row in m["ffn_down_exps"]])
    columns = dict.fromkeys(["attn_q", "attn_k", "attn_v"], attention)
    columns |= {"attn_output": heads[[0, 0, 1, 1]].ravel(), "ffn_down_exps": wide[:, None]}
    columns |= dict.fromkeys(["ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps"], mixed)
    tensors = {name.removeprefix("blk.0."): x.astype(float) for name, x in TENSORS.items()}
    for name, each in columns.items():
        tensors[f"{name}.weight"] *= each
    tensors["attn_norm.weight"] /= attention
    tensors["ffn_norm.weight"] /= mixed
    tensors["attn_v.weight"] /= heads.reshape(-1, 1)
    tensors["attn_v.bias"] /= heads.ravel()
    tensors["ffn_up_exps.weight"] /= wide[..., None]
    return tensors, {name: m[name] / each.squeeze() ** 2 for name, each in columns.items()}


def test_the_tensors_are_those_of_the_spec(model, matrix):
    found, (expected, _) = (
        values_in(balance(model, matrix)[0]),
        by_the_spec(uneven_sums(model), 0.25),
    )
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=4e-7, err_msg=name)


@pytest.mark.parametrize(("kind", "exponent"), [("Q8_0", 0.25), ("Q6_K", 0.1875), ("Q4_K", 0.125)])
def test_blocks_are_weighted_by_the_balanced_importances(model, matrix, kind, exponent):
    path, _ = balance(model, matrix, kind, pure=True)
    tensors, importances = by_the_spec(uneven_sums(model), exponent)
    with open_gguf(path) as file:
        assert file.metadata[RECORD] == exponent
        for name in ("attn_v", "ffn_up_exps", "ffn_down_exps"):
            x, m = tensors[f"{name}.weight"].astype("f4"), importances[name].astype("f4")
            expected = encode(x, type=kind, importance=m).view(np.uint8)
            # A last bit of these values may differ, and move a few codes.
            assert (
                file.tensors[f"blk.0.{name}.weight"].raw.view(np.uint8) == expected
            ).mean() > 0.99


def test_a_type_that_would_lose_by_it_keeps_its_channels(model, matrix):
    path, notes = balance(model, matrix, "IQ1_S")
    assert "no channel is changed" in notes
    assert np.array_equal(values_in(path)["ffn_norm.weight"], TENSORS["blk.0.ffn_norm.weight"])
    assert verify_model(path, model, imatrix=matrix).exact


def test_every_cpu_gives_the_same_bytes(tmp_path):
    """The digest only holds other CPUs to this one. The test above shows that it is right."""
    model = tmp_path / "plain.gguf"
    convert_model(small_model("mixtral", tmp_path), model, dtype="f32")
    sums = {
        name: np.square(np.arange(m.size) * 37 % 1009).astype("f4").reshape(m.shape)
        for name, m in uneven_sums(model).items()
    }
    path, _ = balance(model, write_imatrix(tmp_path / "imatrix.gguf", sums))
    data = b"".join(values.tobytes() for _, (_, values) in sorted(tensors_of(path).items()))
    assert hashlib.sha256(data).hexdigest()[:16] == "6f9cafc8e427d0db"


@pytest.mark.parametrize("kind", ["Q8_0", "Q6_K", "Q4_K", "F16"])
def test_wild_importances_overflow_nothing_and_lose_no_row(tmp_path, kind):
    """No maker grows, so no activation does, and an F16 cache holds what it held before."""
    model, small = tmp_path / "plain.gguf", {name: x * 0.02 for name, x in TENSORS.items()}
    write_gguf(model, small, KEYS)
    sums = {name: np.minimum(m.astype(float) ** 9, 3e38) for name, m in uneven_sums(model).items()}
    matrix = write_imatrix(
        tmp_path / "m.gguf", {n: np.minimum(m, 1e25).astype("f4") for n, m in sums.items()}
    )
    exact, plain = values_in(balance(model, matrix)[0]), values_in(model)
    for name in ("attn_norm.weight", "attn_v.bias", "ffn_norm.weight"):
        shrunk = plain[name] / exact[name]
        assert (shrunk.min(), shrunk.max()) == (1, 8)
    found = values_in(balance(model, matrix, kind, pure=True)[0])
    for name in ("attn_v.weight", "ffn_up_exps.weight"):
        x, y = found[name], exact[name]
        cosines = (x * y).sum(-1) / np.linalg.norm(x, axis=-1) / np.linalg.norm(y, axis=-1)
        assert cosines.min() > 0.8


def test_the_older_format_of_matrix_and_any_threads_give_the_same_tensors(model, matrix):
    expected = values_in(balance(model, matrix, threads=1)[0])
    matrix.write_bytes(dat_bytes(uneven_sums(model)))
    np.testing.assert_equal(values_in(balance(model, matrix, threads=3)[0]), expected)


def test_heads_listed_by_layer_and_a_big_endian_source(model, matrix, tmp_path):
    expected = values_in(balance(model, matrix)[0])
    listed = rewritten(model, {"llama.attention.head_count_kv": np.array([2], np.int32)})
    np.testing.assert_equal(values_in(balance(listed, matrix)[0]), expected)

    writer = gguf.GGUFWriter(tmp_path / "big.gguf", "llama", endianess=gguf.GGUFEndian.BIG)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    for name, values in TENSORS.items():
        writer.add_tensor(name, values.copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path, _ = balance(tmp_path / "big.gguf", matrix)
    np.testing.assert_equal(values_in(path), expected)
    report = verify_model(path, tmp_path / "big.gguf", imatrix=matrix)
    assert {tensor.status for tensor in report.tensors} <= {"exact", "equal"}


def test_each_of_several_types_has_the_bytes_of_its_own_run(model, matrix, tmp_path):
    options = {"imatrix": matrix, "balance": True}
    summary = quantize_model(model, tmp_path / "{FTYPE}.gguf", type="Q8_0,Q4_K_M,F16", **options)
    for kind in ("Q8_0", "Q4_K_M"):
        alone, _ = balance(model, matrix, kind)
        assert (tmp_path / f"{kind}.gguf").read_bytes() == alone.read_bytes()
    with open_gguf(summary.by_type["F16"].outputs[0]) as floats:
        assert RECORD not in floats.metadata


def test_in_a_mix_the_output_layer_gets_the_estimate(model, matrix, tmp_path):
    path, notes = balance(model, matrix, "Q4_K_M")
    quantize_model(model, tmp_path / "other.gguf", type="Q4_K_M", imatrix=matrix)
    assert "weighted from the final norm: token_embd.weight" in notes
    name, gains = "token_embd.weight", TENSORS["output_norm.weight"]
    ours, theirs = (values_in(p)[name] - TENSORS[name] for p in (path, tmp_path / "other.gguf"))
    m = (
        uneven_sums(model)["blk.0.ffn_gate_inp.weight"]
        * (gains / TENSORS["blk.0.ffn_norm.weight"]) ** 2
    )
    assert (ours**2 @ m).sum() < 0.8 * (theirs**2 @ m).sum()


def test_places_that_cannot_be_balanced_are_left_and_named(model, matrix, tmp_path):
    sums = uneven_sums(model)
    del sums["blk.0.attn_output.weight"]
    source = rewritten(model, without=["blk.0.ffn_gate_exps.weight"])
    del sums["blk.0.ffn_gate_exps.weight"]
    path, notes = balance(source, write_imatrix(matrix.with_name("less.gguf"), sums))
    assert "has nothing for it: blk.0.attn_output.weight" in notes
    assert "an activation comes just before: blk.0.ffn_down_exps.weight" in notes
    for name in ("attn_output.weight", "attn_v.bias", "ffn_down_exps.weight"):
        assert np.array_equal(values_in(path)[name], TENSORS[f"blk.0.{name}"])


def test_tensors_that_came_quantized_leave_their_places_alone(model, matrix, tmp_path):
    quantize_model(model, tmp_path / "half.gguf", keep="*attn*")
    path, notes = balance(tmp_path / "half.gguf", matrix, "Q8_0")
    assert "copied as it was quantized" in notes
    assert np.array_equal(values_in(path)["ffn_norm.weight"], TENSORS["blk.0.ffn_norm.weight"])
    assert verify_model(path, tmp_path / "half.gguf", imatrix=matrix).exact


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"general.architecture": "bert"}}, "cannot balance the architecture 'bert'"),
        ({"keys": {"general.architecture": None}}, "cannot balance the architecture"),
        ({"keys": {"llama.attention.head_count_kv": np.uint32(4)}}, "do not fit together"),
        ({"keys": {"llama.attention.head_count": None}}, "gives no heads for layer 0"),
        ({"keys": {RECORD: np.float32(0.25)}}, "balanced already"),
        ({"tensors": {"blk.0.attn_gate.weight": normal(4, 256)}}, "'blk.0.attn_gate.weight'"),
        ({"tensors": {"blk.0.attn_q.scale": normal(1)}}, "'blk.0.attn_q.scale'"),
        ({"tensors": {"blk.0.attn_norm.weight": normal(128)}}, "do not fit together"),
    ],
)
def test_a_model_that_the_table_does_not_describe_is_refused(model, matrix, changes, message):
    with pytest.raises(DataError, match=message):
        balance(rewritten(model, **changes), matrix, "Q8_0")
    assert not matrix.with_name("even.gguf").exists()


def test_it_needs_a_matrix_and_a_type(model, matrix):
    with pytest.raises(DataError, match="--balance needs --imatrix"):
        quantize_model(model, model.with_name("out.gguf"), balance=True)
    with pytest.raises(DataError, match="COPY changes no tensor"):
        balance(model, matrix, "COPY")


def test_the_record_outlives_requantizing(model, matrix, tmp_path):
    path, again = balance(model, matrix)[0].replace(tmp_path / "f.gguf"), tmp_path / "again.gguf"
    assert "must have been measured on it" in str(quantize_model(path, again, imatrix=matrix).notes)
    assert verify_model(again, path, imatrix=matrix).exact
    with pytest.raises(DataError, match="balanced already"):
        balance(again, matrix, "Q4_0", allow_requantize=True)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M", "Q4_0", "BF16"])
@pytest.mark.parametrize("family", ["llama-biases", "qwen3.5-moe"])
def test_verify_proves_it_exact_with_the_matrix_and_gives_no_verdict_without(
    family, kind, tmp_path
):
    folder, plain, path = small_model(family, tmp_path), tmp_path / "a.gguf", tmp_path / "b.gguf"
    convert_model(folder, plain, dtype="bf16")
    matrix = write_imatrix(tmp_path / "imatrix.gguf", uneven_sums(plain))
    summary = convert_model(folder, path, dtype=kind, imatrix=matrix, balance=True)
    assert {t.source_type for t in summary.tensors if t.name.endswith("q.weight")} == {"BF16"}
    for source in (folder, plain):
        assert verify_model(path, source, imatrix=matrix, require_exact=True).failures == []
    for options in ({}, {"tensors_only": True}):
        with pytest.raises(DataError, match=r"balanced by the importance matrix 'imatrix\.gguf'"):
            verify_model(path, folder, **options)


def test_verify_follows_a_source_that_was_rounded_before_it_was_balanced(model, matrix, tmp_path):
    quantize_model(model, tmp_path / "half.gguf", type="BF16")
    path, _ = balance(tmp_path / "half.gguf", matrix, "Q4_K_M")
    assert verify_model(path, model, imatrix=matrix, require_exact=True).failures == []


def test_verify_fails_what_is_not_balanced_as_recorded(model, matrix):
    path, _ = balance(model, matrix, "Q8_0")
    assert verify_model(path, model, imatrix=matrix).ok
    norm = "blk.0.attn_norm.weight"
    for changes in (
        {"tensors": {norm: TENSORS[norm]}},
        {"keys": {RECORD: np.float32(0.125)}},
        {"keys": {RECORD: None}},
    ):
        other = rewritten(path, **changes)
        assert not verify_model(other, model, imatrix=matrix).ok
        other.unlink()
    other = write_imatrix(matrix.with_name("another.gguf"), uneven_sums(model, spread=2))
    assert not verify_model(path, model, imatrix=other).ok
    with pytest.raises(DataError, match="never writes this value"):
        verify_model(rewritten(path, {RECORD: "much"}), model, imatrix=matrix)


def test_diff_says_why_the_file_differs(model, matrix):
    path, _ = balance(model, matrix)
    assert f"{path} is balanced" in diff_models(model, path).notes[0]
    assert diff_models(path, path).notes == []


def test_the_commands(model, matrix, tmp_path):
    def q8(*arguments):
        return subprocess.run([*Q8, *map(str, arguments)], capture_output=True, text=True)

    path = tmp_path / "out.gguf"
    assert (
        "balanced the inputs of 8"
        in q8("quantize", model, path, "--imatrix", matrix, "--balance").stderr
    )
    assert "measured on text.txt, balanced" in q8("inspect", path).stdout
    for more in ([], ["--unknown-imatrix"]):
        done = q8("verify", path, "--source", model, *more)
        assert (done.returncode, "was balanced by" in done.stderr) == (2, True)
