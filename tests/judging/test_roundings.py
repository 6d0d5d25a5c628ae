"""`check` for the types beside Q8_0: sound bytes pass, and each kind of damage fails."""

import functools

import numpy as np
import pytest

import llama_cpp
from q8codec import DataError, blocks, check, decode, encode
from q8codec.formats.judge import GRIDS
from q8codec.formats.registry import ENCODED_FORMATS, format_named
from q8codec.judging.selftest import Goldens
from support import normal

TYPES = [name for name in ENCODED_FORMATS if name != "Q8_0"]
X = (np.random.default_rng(0).standard_t(5, (96, 1024)) * 0.02).astype("f4")
IMPORTANCE = np.exp(2 * normal(1024, seed=1))
every_type = pytest.mark.parametrize("name", TYPES)
with_and_without = pytest.mark.parametrize("weighted", [False, True])


@functools.cache
def _encoded(name, weighted):
    return encode(X, type=name, importance=IMPORTANCE if weighted else None)


def records(name, weighted):
    """A copy of X's blocks, to damage."""
    return blocks(_encoded(name, weighted).copy(), type=name).reshape(-1)


def test_the_rule_covers_every_type_that_is_encoded():
    assert list(GRIDS) == TYPES


@every_type
def test_llama_cpps_bytes_are_exact_given_what_they_were_made_with(name):
    goldens = Goldens()
    x, importance = goldens.encoder_input()
    plain, weighted = (goldens.read(f"{name}.{ending}") for ending in ("encoded", "weighted"))
    assert check(x, plain, type=name).exact
    assert check(x, weighted, type=name, importance=importance).exact
    assert not check(x, weighted, type=name).exact


@every_type
def test_unknown_importances_give_a_rounding_with_true_figures(name):
    data = _encoded(name, True)
    report, errors = check(X, data), decode(data).astype(float) - X
    assert (report.ok, report.exact, report.violations) == (True, False, 0)
    assert report.rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert report.max_error == pytest.approx(np.abs(errors).max())
    by_block = (errors**2).reshape(-1, format_named(name).block_values).sum(axis=1)
    assert report.worst_block == by_block.argmax()
    assert report.explain().startswith("a rounding; blocks unlike the reference's: ")
    assert check(X, _encoded(name, False), importance=IMPORTANCE).ok


@every_type
@pytest.mark.parametrize("size", [1e-9, 1e-6, 1e-3, 1e4])
def test_values_of_any_size_pass_among_zeros_and_constants(name, size):
    x = X[:32] * np.float32(size)
    x[::2], x[1, :512], x[3, :512] = 0, size, -size
    assert check(x, encode(x, type=name, importance=IMPORTANCE)).ok


@every_type
def test_a_column_that_outweighs_its_group_a_millionfold_passes(name):
    importance = np.where(np.arange(1024) % 256, 1, 1e6)
    assert check(X, encode(X, type=name, importance=importance)).ok


@every_type
@with_and_without
@pytest.mark.parametrize("factor", [0.85, 0.95, 1.1])
def test_every_scale_off_by_a_little_fails(name, weighted, factor):
    damaged = records(name, weighted)
    damaged["scale"] *= factor
    assert not check(X, damaged)


@every_type
@with_and_without
@pytest.mark.parametrize("factor", [0, 1 / 16, 4, -1, np.nan])
def test_one_wrong_scale_fails_with_its_place(name, weighted, factor):
    damaged, block = records(name, weighted), np.abs(X).argmax() // format_named(name).block_values
    damaged["scale"][block] *= factor
    report = check(X, damaged)
    assert (report.ok, report.violations, report.first_violation) == (False, 1, block)
    assert f"no rounding of the source; in block {block}, which starts at" in report.explain()


@every_type
@with_and_without
@pytest.mark.parametrize("damage", ["zeroed", "swapped", "codes cleared", "one code"])
def test_one_damaged_block_fails(name, weighted, damage):
    damaged = records(name, weighted)
    if damage == "zeroed":
        damaged[7:8].view("u1")[:] = 0
    elif damage == "swapped":
        damaged[[7, 8]] = damaged[[8, 7]]
    elif damage == "codes cleared":
        damaged["codes"][7] = 0
    else:
        damaged["codes"][7, 3] ^= 2 if name in ("Q2_K", "Q3_K") else 8
    assert check(X, damaged).first_violation == 7


@pytest.mark.parametrize(("name", "weighted"), [("Q2_K", False), ("Q4_K", True), ("Q6_K", True)])
def test_one_lost_group_fails(name, weighted):
    damaged = records(name, weighted)
    damaged["group_scales"][7, 0] = 0
    assert "the values of a group are lost" in check(X, damaged).explain()


@every_type
@with_and_without
@pytest.mark.parametrize("steps", [1, 3, 20])
def test_one_scale_that_is_almost_zero_fails(name, weighted, steps):
    damaged = records(name, weighted)
    damaged["scale"][7] = np.copysign(steps * 2.0**-24, damaged["scale"][7])
    assert check(X, damaged).first_violation == 7


@pytest.mark.parametrize("name", ["Q4_1", "Q5_1"])
@with_and_without
@pytest.mark.parametrize("field", ["scale", "minimum"])
@pytest.mark.parametrize("bit", [11, 12, 13, 14])
def test_no_block_survives_a_flipped_bit_in_an_exponent(name, weighted, field, bit):
    damaged = records(name, weighted)
    damaged[field][::2] = (damaged[field][::2].view("u2") ^ 1 << bit).view("f2")
    assert check(X, damaged).violations >= damaged.size / 2


@pytest.mark.parametrize(("blocks", "groups"), [(slice(7, 8), 15), (slice(0, None, 4), 1)])
def test_importances_excuse_only_a_few_lost_groups(blocks, groups):
    damaged = records("Q2_K", True)
    damaged["group_scales"][blocks, :groups] = 0
    assert "lost, as if its scale were zero" in check(X, damaged).explain()


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1"])
def test_among_plain_blocks_one_scale_a_little_off_has_no_excuse(name):
    damaged = records(name, False)
    damaged["scale"][7] *= 0.95
    assert "a code is not the nearest under the stored scale" in check(X, damaged).explain()


@pytest.mark.parametrize("name", [*TYPES, "Q8_0"])
@with_and_without
def test_the_blocks_of_a_base_model_are_no_rounding_of_its_fine_tune(name, weighted):
    change = normal(96, 4, seed=2) @ normal(4, 1024, seed=3)
    tuned = X + change * (X.std() / change.std() * 10 ** (-45 / 20))
    assert not check(tuned, _encoded(name, weighted))


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0"])
def test_without_importances_a_few_rows_show_a_slight_fine_tune(name):
    assert not check(X[:4] + normal(4, 1024, seed=4) * X.std() / 1000, _encoded(name, False)[:4])


@pytest.mark.parametrize("rows", [96, 4])
def test_a_true_rounding_fails_if_it_is_coarse(rows):
    coarse, x = records("Q4_0", False), X.reshape(-1, 32)
    some = slice(rows * 32)
    coarse["scale"][some] *= 2
    codes = (np.rint(x[some] / coarse["scale"][some, None].astype("f4")) + 8).astype("u1")
    coarse["codes"][some] = codes[:, :16] | codes[:, 16:] << 4
    report = check(X, coarse)
    assert (report.ok, report.violations) == (False, rows * 32)
    assert "times its squared error" in report.explain()


def test_padding_memory_order_and_threads_change_nothing():
    x, importance = np.tile(X, (4, 1))[:, :1000], IMPORTANCE[:1000]
    data = encode(x, type="Q4_0", pad=True, importance=importance)
    report = check(np.asfortranarray(x), data, importance=importance, threads=3)
    assert report.exact
    assert report.rmse == pytest.approx(np.sqrt(np.mean((decode(data, x.shape) - x) ** 2)), 1e-3)
    assert check(x, data, threads=1) == check(x, data, threads=3)
    assert check(X[:0], encode(X[:0], type="Q4_K")).exact


def test_q8_0_is_exact_with_the_importances_that_refined_it():
    data = encode(X, importance=IMPORTANCE)
    assert (check(X, data).exact, check(X, data, importance=IMPORTANCE).exact) == (False, True)
    assert not check(X, data, importance=IMPORTANCE[::-1]).exact


def test_what_cannot_be_checked_is_refused():
    with pytest.raises(DataError, match="decodes MXFP4, but it encodes only"):
        check(X[0, :32], bytes(17), type="MXFP4")
    with pytest.raises(DataError, match="NaN at index 3"):
        check(np.where(np.arange(32) == 3, np.nan, 1), bytes(18), type="Q4_0")
    with pytest.raises(DataError, match="needs 18 bytes"):
        check(X[0, :32], bytes(36), type="Q4_0")


@pytest.mark.llama
@every_type
@with_and_without
def test_the_bytes_of_a_fused_build_pass(name, weighted):
    importance = IMPORTANCE if weighted else None
    data = llama_cpp.encode(X, name, importance, newer=True)
    assert check(X, data, type=name, importance=importance)
    assert check(X, data, type=name)
