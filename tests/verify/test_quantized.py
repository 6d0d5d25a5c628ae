"""Whole files of the types that we encode: their routes, their importances, and the report."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from changed_weights import write_imatrix
from q8codec import DataError, blocks, encode, quantize_model, verify_model, write_gguf
from q8codec.formats.registry import ENCODED_FORMATS, takes_importances
from support import TINY, TINY_Q8, f32, normal, raw_gguf

NAMES = [f"blk.0.m{n}.weight" for n in range(4)]
WEIGHTS = {name: normal(64, 512, seed=n) * np.float32(0.02) for n, name in enumerate(NAMES)}
IMPORTANCE = np.exp(2 * normal(512, seed=9))
CLAIM = {"quantize.imatrix.entries_count": np.uint32(4)}
ROUTES = {"F16": np.float16, "BF16": bfloat16}


@pytest.fixture(autouse=True)
def files(q8):
    """`source` and `imatrix`, in the folder that the commands run in."""
    write_gguf("source", WEIGHTS)
    write_imatrix("imatrix", dict.fromkeys(NAMES, IMPORTANCE))


def encoded(kind, weighted=False, change=lambda x: x):
    importance = IMPORTANCE if weighted else None
    return {n: encode(change(x), type=kind, importance=importance) for n, x in WEIGHTS.items()}


def verified(tensors, metadata=(), **options):
    write_gguf("model", tensors, metadata)
    return verify_model("model", "source", **options)


def results(report):
    return {(tensor.status, tensor.through) for tensor in report.tensors}


COMMAND = "verify", "model", "--source", "source"


def test_without_the_recorded_imatrix_there_is_no_verdict_unless_less_is_asked_for(q8):
    quantize_model("source", "model", type="Q4_0", imatrix="imatrix")
    ran = q8(*COMMAND)
    assert (ran.status, ran.out.splitlines()[-1]) == (2, "NO VERDICT")
    assert "that the file records as 'imatrix'. Give it as --imatrix" in ran.out
    ran = q8(*COMMAND, "--unknown-imatrix")
    assert (ran.status, "without the importance matrix" in ran.out.splitlines()[-1]) == (0, True)
    report = verify_model("model", "source", unknown_imatrix=True)
    assert (report.ok, report.exact, results(report)) == (True, False, {("plausible", None)})
    assert q8(*COMMAND, "--unknown-imatrix", "--require-exact").status == 1
    assert q8(*COMMAND, "--imatrix", "imatrix", "--require-exact").status == 0
    assert q8(*COMMAND, "--imatrix", "imatrix", "--unknown-imatrix").status == 2


def test_q8_0_needs_its_imatrix_only_to_be_exact(q8):
    quantize_model("source", "model", imatrix="imatrix")
    report = verify_model("model", "source")
    assert (report.ok, report.limits, results(report)) == (True, [], {("within bound", None)})
    ran = q8(*COMMAND, "--require-exact")
    assert (ran.status, "give that file as --imatrix" in ran.out) == (1, True)
    assert q8(*COMMAND, "--require-exact", "--imatrix", "imatrix").status == 0


def test_the_refined_method_is_exact_and_is_not_called_llama_cpps(q8):
    quantize_model("source", "model", method="refined")
    ran = q8(*COMMAND, "--require-exact")
    assert (ran.status, "llama.cpp's reference" in ran.out) == (0, False)
    assert {tensor.method for tensor in verify_model("model", "source").tensors} == {"refined"}
    mixed = encoded("Q8_0") | {NAMES[0]: encode(WEIGHTS[NAMES[0]], method="refined")}
    assert [tensor.method for tensor in verified(mixed).tensors] == ["refined"] + ["reference"] * 3


def test_what_used_no_importances_is_exact_whatever_is_recorded_or_given():
    for options in [{}, {"imatrix": "imatrix"}, {"unknown_imatrix": True}]:
        report = verified(encoded("Q4_K"), CLAIM, **options)
        assert (report.exact, report.limits) == (True, [])


def test_importances_that_are_not_recorded_fail_with_advice():
    report = verified(encoded("Q4_K", True))
    assert (report.verdict, "--unknown-imatrix" in report.summary[0]) == ("failed", True)
    assert verify_model("model", "source", unknown_imatrix=True)
    assert verify_model("model", "source", imatrix="imatrix").exact


def without_a_block(x):
    return np.where(np.arange(x.size).reshape(x.shape) // 256 == 9, 0, x)


@pytest.mark.parametrize("kind", [name for name in ENCODED_FORMATS if takes_importances(name)][1:])
def test_gross_damage_fails_though_the_importances_are_unknown(kind):
    x = WEIGHTS[NAMES[0]][:16]
    changed = [x, x / 2, x * 1e-4, x * 2, x[::-1], without_a_block(x)]
    names = [f"t{n}" for n in range(len(changed))]
    write_gguf("source", dict.fromkeys(names, x))
    tensors = [encode(y, type=kind, importance=IMPORTANCE) for y in changed]
    report = verified(dict(zip(names, tensors, strict=True)), CLAIM)
    assert [tensor.status for tensor in report.tensors] == ["plausible"] + ["failed"] * 5


@pytest.mark.parametrize(("kind", "columns"), [("Q4_0", 32), ("Q6_K", 16), ("Q4_K", 256)])
def test_weights_that_idle_columns_wiped_never_pass(kind, columns):
    idle = np.where(np.arange(512) < columns, 0, IMPORTANCE)
    write_imatrix("imatrix", dict.fromkeys(NAMES, idle))
    wiped = {n: encode(x * (idle > 0), type=kind, importance=idle) for n, x in WEIGHTS.items()}
    for options in [{}, {"imatrix": "imatrix"}, {"unknown_imatrix": True}]:
        assert results(verified(wiped, CLAIM, **options)) == {("failed", None)}


def test_q8_0_in_a_mix_is_the_references_even_with_an_imatrix():
    assert verified(encoded("Q8_0"), imatrix="imatrix").exact


def test_another_models_imatrix_gives_no_verdict():
    with pytest.raises(DataError, match="for another model"):
        verify_model(TINY_Q8, TINY, imatrix="imatrix")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K"])
def test_a_source_that_was_rounded_on_the_way_is_sound(route, kind):
    def rounded(x):
        return x.astype(ROUTES[route]).astype("f4")

    report = verified(encoded(kind, change=rounded), require_exact=True)
    assert (report.ok, results(report)) == (True, {("exact", route)})
    assert f"rounded to {route} on the way" in report.notes[0]
    weighted = encoded(kind, True, rounded)
    assert verified(weighted, unknown_imatrix=True)
    assert results(verified(weighted, imatrix="imatrix")) == {("exact", route)}


def test_each_tensor_may_have_its_own_route_and_floats_have_one_too():
    a, b, c, d = WEIGHTS.values()
    tensors = [
        encode(a.astype("f2"), type="Q4_K"),
        encode(b, type="Q4_K"),
        c.astype(bfloat16).astype("f2"),
        d.astype("f2").astype("f4"),
    ]
    report = verified(dict(zip(NAMES, tensors, strict=True)))
    assert (report.exact, [t.through for t in report.tensors]) == (
        True,
        ["F16", None, "BF16", "F16"],
    )


def test_a_route_that_shows_in_one_late_block_is_found():
    x = normal(1100, 512).astype(bfloat16)
    x[1090, :32] *= bfloat16(1e-6)  # F16 holds all the others
    write_gguf("source", {"t": x})
    report = verified({"t": encode(x.astype("f4").astype("f2"), type="Q4_0")})
    assert results(report) == {("exact", "F16")}


def test_a_route_excuses_no_damage_elsewhere():
    tensors = encoded("Q4_K", change=lambda x: x.astype(bfloat16))
    blocks(tensors[NAMES[2]])["scale"][60, 1] /= 16
    (failure,) = verified(tensors).failures
    assert f"{NAMES[2]!r}: 1 of its 128 blocks is too far from the source" in failure
    assert "block 121, which starts at index (60, 256)" in failure


def test_values_too_large_for_f16_do_not_hide_the_real_failure():
    write_gguf("source", {"t": normal(4, 64) * np.float32(1e5)})
    assert (
        "rounded from other values"
        in verified({"t": encode(normal(4, 64), type="Q4_0")}).failures[0]
    )


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_1", "Q4_K"])
def test_without_a_source_a_flipped_bit_in_a_scale_gets_a_note(kind):
    tensors = encoded(kind)
    write_gguf("model", tensors)
    assert verify_model("model").notes == []
    blocks(tensors[NAMES[1]])["scale"].view("u2")[3, 0] ^= 1 << 14
    write_gguf("model", tensors)
    report = verify_model("model")
    (note,) = report.notes
    assert report.ok
    assert note.startswith(f"tensor {NAMES[1]!r}: the scale at index (3, 0) is ")


def test_a_type_that_is_only_decoded_gives_no_verdict(tmp_path):
    write_gguf("source", {"t": normal(1, 256)})
    model = raw_gguf(tmp_path / "m", [("t", (1, 256), 15, bytes(292))])
    assert verify_model(model, "source", tensors_only=True).verdict == "no verdict"


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q2_K"])
def test_a_base_model_fails_once_with_the_cause_and_a_command(q8, kind):
    change = normal(64, 4) @ normal(4, 512, seed=1) * np.float32(1e-4)
    report = verified(encoded(kind, change=lambda x: x - change))
    (line,) = report.summary
    assert len(report.failures) == 4
    assert line.startswith("4 tensors do not hold the source's values.")
    for words in ["likely the file was made from other weights", "q8 diff source model"]:
        assert words in line
    assert q8("verify", "model", "--source", "source").out.startswith(f"failure: {line}\n")


def test_unrelated_values_are_put_down_to_another_model_and_one_tensor_to_damage():
    wrong = encoded("Q4_0", change=lambda x: x[::-1])
    assert "it is another model" in verified(wrong).summary[0]
    one = encoded("Q4_0") | {NAMES[1]: wrong[NAMES[1]]}
    assert "lost or misplaced: download or quantize it again" in verified(one).summary[0]


def test_the_report_fits_a_screen_and_all_gives_the_rest(q8):
    names = [f"t{n}" for n in range(200)]
    write_gguf("source", dict.fromkeys([*names, "a", "b", "c"], normal(2, 64)))
    write_gguf("model", dict.fromkeys(names, encode(normal(2, 64, seed=1))))
    command = "verify", "model", "--source", "source"
    lines = q8(*command).out.splitlines()
    assert (len(lines) < 12, lines[-1]) == (True, "FAILED")
    assert lines[0].startswith("failure: 3 tensors only in the source: 'a', 'b' and 1 more.")
    assert q8(*command, "--all").out.count("t199") == 2  # in the table, and as a failure
    assert len(q8(*command, "--json").json["failures"]) == 203


def test_tensors_only_asks_for_less_and_says_so(q8):
    write_gguf("model", WEIGHTS, {"llama.context_length": np.uint32(5)})
    assert q8("verify", "model", "--source", "source").status == 1
    ran = q8("verify", "model", "--source", "source", "--tensors-only")
    assert (ran.status, ran.out.splitlines()[-1][:24]) == (0, "OK, for the tensors only")


@pytest.mark.parametrize(
    "options", [["--tensors-only"], ["--unknown-imatrix"], ["--imatrix", "imatrix"]]
)
def test_options_that_need_a_source_are_refused_without_one(q8, options):
    assert q8("verify", "source", *options).status == 2


def test_a_container_is_sound_but_not_runnable(q8):
    assert q8("verify", "source").status == 0
    ran = q8("verify", "source", "--require-runnable")
    assert (ran.status, ran.out.count("general.architecture")) == (1, 1)


def test_a_tensor_that_cannot_be_decoded_gives_no_verdict_unless_another_fails(q8, tmp_path):
    odd = ("odd", (2, 64), 99, bytes(range(144)))
    ran = q8("verify", raw_gguf(tmp_path / "m", [odd]))
    assert (ran.status, ran.out.splitlines()[-1]) == (2, "NO VERDICT")
    assert q8("verify", raw_gguf(tmp_path / "m", [f32("t", normal(4) * np.nan), odd])).status == 1
