import numpy as np
import pytest
from ml_dtypes import bfloat16

from q8codec import DataError, Q8Error, blocks, check, decode, encode, error_bound
from q8codec.formats.floats import FLOAT32
from q8codec.formats.q8_0.check import TOTALS, check_blocks
from q8codec.judging import checking
from support import ROOT, block_bytes, normal


@pytest.mark.parametrize("size", [1, 1e-30, 1e-38])
def test_the_figures_are_numpys(size):
    x = normal(5000, 300) * np.float32(size)
    packed = encode(x, pad=True)
    errors, report = decode(packed, x.shape) - x.astype(float), check(x, packed)
    row, column = np.unravel_index(np.abs(errors).argmax(), x.shape)
    assert report.worst_block == row * 10 + column // 32
    assert report.max_error == np.abs(errors).max()
    assert report.rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-9, abs=0)
    assert report.snr_db == pytest.approx(
        10 * np.log10(np.sum(x.astype(float) ** 2) / np.sum(errors**2))
    )
    assert report == check(x, packed, threads=3)


def test_damage_is_counted_and_placed():
    x = normal(70_000, 32)
    packed = encode(x)
    codes = blocks(packed)["codes"][:, 0]
    codes[40_001, :2] ^= 4
    codes[69_999, 31] ^= 64
    report = check(x, packed)
    assert not report
    assert (report.violations, report.first_violation, report.worst_block) == (3, 40_001, 69_999)
    assert (report.exact, report.differing_blocks, report.first_difference) == (False, 2, 40_001)


def test_other_rounding_is_ok_but_not_exact():
    x = np.array([127, 2.5] + [0] * 30, "f4")
    report = check(x, block_bytes([0x3C00], np.rint(x)))
    assert (report.ok, report.exact, report.max_error) == (True, False, 0.5)


def test_a_different_scale_alone_is_not_exact():
    assert not check(np.zeros(32), block_bytes([1], 0)).exact


@pytest.mark.parametrize("scale", [0x7C00, 0x7E00, 0xFFFF])
def test_a_scale_that_is_not_finite_fails(scale):
    packed = block_bytes([0, scale], 0)
    report = check(np.zeros((2, 32)), packed)
    assert (report.ok, report.violations, report.worst_block, report.rmse) == (False, 32, 1, np.inf)
    with pytest.raises(DataError, match="block 1"):
        error_bound(packed)


def test_check_refuses_what_encode_does():
    with pytest.raises(DataError, match="NaN at index 0"):
        check(np.full(32, np.nan), bytes(34))
    with pytest.raises(DataError, match="needs 68 bytes"):
        check(np.zeros(64), bytes(34))


def test_the_bound_is_the_specs_formula():
    scales = np.arange(0x7BFF, dtype="u2").view("f2")
    s, u = scales.astype(float), np.spacing(scales).astype(float)
    for sign in (0, 0x8000):
        bounds = error_bound(block_bytes(scales.view("u2") | sign, 0))[:, 0]
        np.testing.assert_allclose(bounds, s / 2 + 63.75 * u + s * 2**-15, rtol=2e-7)


@pytest.mark.parametrize("step", [1 + 2**-11 + 2**-20, 100.5001 * 2**-24, 0.4999 * 2**-24])
def test_the_bound_is_nearly_reached(step):
    x = np.array([127, 126.5001] + [0] * 30) * step
    packed = encode(x)
    assert 0.99 < check(x, packed).max_error / error_bound(packed)[0] <= 1


def test_refined_cuts_the_error_of_real_weights_by_a_tenth():
    x = np.fromfile(ROOT / "fixtures/codec/smollm2.input", bfloat16)
    refined = check(x, encode(x, method="refined", threads=2))
    assert (refined.ok, refined.exact) == (True, False)
    assert refined.rmse < 0.9 * check(x, encode(x)).rmse


def test_a_coarse_scale_does_not_excuse_its_own_error():
    x = normal(40, 32)
    report = check(x, block_bytes(np.full(40, 100, "f2").view("u2"), 0))
    assert (report.ok, report.first_violation) == (False, 0)
    assert report.violations > 0.9 * x.size


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("least", [1.0, 1.5, 2.0**-9, 300.0])
def test_scales_pass_up_to_twice_the_least(least, sign):
    def nearest_codes(scale):
        x = np.array([127.49, 1.0001, 1.2501, 1.5001] + [0] * 28, "f4") * np.float32(least)
        scale = np.float16(sign * scale * least)
        return check(x, block_bytes(scale.view("u2"), np.rint(x / np.float32(scale))))

    assert [nearest_codes(scale).ok for scale in (1, 1.5, 2, 2.5, 3)] == [True] * 3 + [False] * 2


@pytest.mark.parametrize(("scale", "judged_as"), [(1, 1), (1.5, 1.5), (2, 2), (64, 2)])
def test_the_verdict_turns_at_the_bound(scale, judged_as):
    bound = error_bound(block_bytes(np.float16(judged_as).view("u2"), 0)).item()
    packed = block_bytes(np.float16(scale).view("u2"), [round(127 / scale)] + [0] * 31)
    for error, violations in [(bound, 0), (np.nextafter(np.float32(bound), np.float32(9)), 1)]:
        assert check(np.array([127.49, error] + [0] * 30, "f4"), packed).violations == violations


@pytest.mark.parametrize("change", [lambda t: t[:-1], lambda t: t[1:], lambda t: [t[0]] * len(t)])
def test_no_verdict_if_the_runner_passes_over_a_piece(monkeypatch, change):
    x = np.ones(1 << 20, "f4")
    run_tasks = checking.run_tasks
    monkeypatch.setattr(
        checking, "run_tasks", lambda work, tasks, *rest: run_tasks(work, change(tasks), *rest)
    )
    with pytest.raises(Q8Error, match="there is no verdict"):
        check(x, encode(x))


def test_a_report_explains_itself_after_its_arrays_have_changed():
    x = normal(20_000, 32, dtype=bfloat16).astype("f4")
    assert check(x, encode(x)).explain() == "the bytes are those of llama.cpp's reference"
    packed = encode(x)
    step = np.abs(x).max(axis=1, keepdims=True) / np.float32(127)
    blocks(packed)["codes"][:, 0] = np.rint(x * (1 / step))
    report = check(x, packed, threads=2)
    x[...], packed[...] = 0, 0
    verdict, block, diagnosis = report.explain().splitlines()
    assert verdict == f"within the bound; blocks unlike the reference's: {report.differing_blocks}"
    assert block.startswith(f"block {report.first_difference}: ")
    assert diagnosis.startswith("one known variant")
    assert diagnosis.endswith("halves to even")


def test_damage_after_much_other_rounding_is_not_blamed_on_the_rounding():
    x = normal(70_000, 32)
    packed = encode(x, method="refined")
    assert check(x, packed).explain().endswith("all 256 blocks examined: the refined method")
    packed[69_000, 5] ^= 64
    verdict, block, diagnosis = check(x, packed).explain().splitlines()
    assert (verdict, block[:12]) == ("FAILED; values beyond the bound: 1", "block 69000:")
    assert diagnosis.startswith("no known variant")


def test_a_small_array_is_sampled_with_blocks_that_agree():
    x = normal(100, 32)
    packed = encode(x)
    packed[[50, 70], 5] ^= 1
    assert check(x, packed).explain().endswith("all 18 blocks examined")


def test_either_array_may_be_strided():
    x = normal(8, 64)
    packed = encode(x)
    assert check(np.asfortranarray(x), packed).exact
    assert check(x, np.asfortranarray(packed)).exact


@pytest.mark.parametrize("packed", [np.zeros(67, "u1"), np.zeros(136, "u1")[::2]])
def test_wrong_blocks_never_reach_the_kernel(packed):
    with pytest.raises(ValueError, match="2 contiguous blocks"):
        checking.check_run(normal(64), FLOAT32, packed, 0, (64,))


def test_the_rmse_of_one_value_leaves_out_its_padding():
    assert check([3.0], bytes(34)).rmse == 3


def test_of_equal_errors_the_first_is_the_worst():
    x = np.zeros((40, 32), "f4")
    assert (check(x, encode(x)).max_error, check(x, encode(x)).worst_block) == (0, 0)
    x[[3, 20], 0] = 1
    assert check(x, np.zeros((40, 34), "u1")).worst_block == 3


def test_a_value_at_the_bound_is_not_counted_with_one_beyond_it():
    packed = block_bytes([0x3C00] * 2, [127] + [0] * 31)
    x = decode(packed)
    x[:, 1], x[1, 2] = error_bound(packed)[:, 0], 5
    report = check(x, packed)
    assert (report.violations, report.first_violation) == (1, 1)


def test_the_list_of_differing_blocks_stays_inside_its_record():
    records = np.zeros(2, TOTALS)
    check_blocks.variant(form=FLOAT32)(normal(200, 32), np.zeros(200 * 34, "u1"), records, 200)
    assert records[0]["differences"].tolist() == [*range(63), 199]
    assert not any(records[1].tobytes())
