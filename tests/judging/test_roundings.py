"""`check` for the types beside Q8_0: sound bytes pass, and each kind of damage fails."""

import functools

import numpy as np
import pytest

import llama_cpp
from changed_weights import SOURCES, changed
from q8codec import DataError, blocks, check, decode, encode
from q8codec.formats.registry import (
    ENCODED_FORMATS,
    format_named,
    needs_importances,
    takes_importances,
)
from support import normal

TYPES = [name for name in ENCODED_FORMATS if name != "Q8_0"]
X = (np.random.default_rng(0).standard_t(5, (24, 1024)) * 0.02).astype("f4")
IMPORTANCE = np.exp(2 * normal(1024, seed=1))
ENCODERS = [(name, False) for name in TYPES if not needs_importances(name)]
ENCODERS += [(name, True) for name in TYPES if takes_importances(name)]
every_encoder = pytest.mark.parametrize(("name", "weighted"), ENCODERS)


def options(name, weighted):
    return {"type": name, "importance": IMPORTANCE if weighted else None}


@functools.cache
def _encoded(name, weighted):
    return encode(X, **options(name, weighted))


def rows_of_bytes(name, weighted):
    """A copy of X's blocks, to damage, in rows of 256 values."""
    return np.array(_encoded(name, weighted)).view("u1").reshape(X.size // 256, -1)


@every_encoder
def test_our_bytes_are_exact_with_true_figures(name, weighted):
    data = _encoded(name, weighted)
    report, errors = check(X, data, **options(name, weighted)), decode(data) - X
    assert report.exact
    assert report.max_error == np.abs(errors).max()
    assert report.rmse == pytest.approx(np.sqrt(np.mean(errors**2)), 1e-4)
    if (size := format_named(name).block_values) > 1:
        assert report.worst_block == (errors.reshape(-1, size) ** 2).sum(axis=1).argmax()


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K"])
def test_other_importances_fail(name):
    for made, given in [(True, None), (False, IMPORTANCE), (True, IMPORTANCE[::-1])]:
        report = check(X, _encoded(name, made), importance=given)
        assert not report
        assert "or with other importances" in report.explain()


PLAIN_TO_SEE = [
    ("clipped at sigmas", 4),
    *(("times", factor) for factor in (1e-4, 0.5, 1.01)),
    ("one row times", 2),
    ("share pruned", 0.5),
    ("noise", 0.03),
    *(("an adapter at strength", strength) for strength in (0, 0.5)),
]


@every_encoder
def test_a_change_before_encoding_fails(name, weighted):
    given = options(name, weighted)
    made = {change: encode(changed(X, *change), **given) for change in PLAIN_TO_SEE}
    sound = encode(X, **given).tobytes()  # a ternary type prunes half of the values by itself
    made = {change: data for change, data in made.items() if data.tobytes() != sound}
    assert len(made) >= len(PLAIN_TO_SEE) - 1
    assert [change for change, data in made.items() if check(X, data, **given)] == []


@every_encoder
def test_one_large_weight_that_was_halved_fails_with_its_place(name, weighted):
    if name == "Q1_0":
        pytest.skip("it keeps only a weight's sign")
    given = options(name, weighted)
    x, halved, column = X * np.float32(10), X * np.float32(10), IMPORTANCE.argmax()
    x[3, column], halved[3, column] = 6, 3
    report, size = check(x, encode(halved, **given), **given), format_named(name).block_values
    assert not report.ok
    assert report.first_violation * size // 1024 == 3  # some encoders weigh by the whole row
    assert f"is block {report.first_violation}, which starts at index (3, " in report.explain()


@every_encoder
def test_damage_to_a_few_bytes_fails(name, weighted):
    zeroed, swapped, ones = (rows_of_bytes(name, weighted) for _ in range(3))
    zeroed[7], swapped[[7, 8]], ones[7] = 0, swapped[[8, 7]], 255
    for damaged in (zeroed, swapped, ones):
        report = check(X, damaged.reshape(len(X), -1), **options(name, weighted))
        assert report.first_violation == 7 * 256 // format_named(name).block_values


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q2_K", "Q6_K", "IQ4_XS"])
@pytest.mark.parametrize("weighted", [False, True])
def test_one_wrong_scale_fails(name, weighted):
    for factor in [0, 1 / 16, 0.7, 4, -1, np.nan]:
        damaged = blocks(_encoded(name, weighted).copy()).reshape(-1)
        damaged["scale"][7] *= factor
        report = check(X, damaged, **options(name, weighted))
        assert (report.violations, report.first_violation) == (1, 7)


@pytest.mark.parametrize("name", ["Q4_1", "Q2_K", "Q5_K"])
def test_values_that_differ_in_their_last_bits_pass_even_in_a_stack(name):
    """On a grid many choices are ties, which last bits decide, as another build's sums would."""
    x = decode(encode(X, type="Q4_0")).reshape(3, 8, 1024)
    nudged = x * (1 + np.sign(normal(*x.shape)) * np.float32(2**-22))
    for importance in (None, np.stack([IMPORTANCE, IMPORTANCE[::-1], IMPORTANCE**0])):
        report = check(x, encode(nudged, type=name, importance=importance), importance=importance)
        assert (report.ok, report.exact) == (True, False)
        assert report.explain().startswith("rounded as another build would; blocks unlike")


def test_padding_memory_order_and_threads_change_nothing():
    x, importance = np.tile(X, (24, 1))[:, :1000], IMPORTANCE[:1000]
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
    with pytest.raises(DataError, match="Q8_K"):
        check(X[0, :256], bytes(292), type="Q8_K")
    with pytest.raises(DataError, match="NaN at index 3"):
        check(np.where(np.arange(32) == 3, np.nan, 1), bytes(18), type="Q4_0")
    with pytest.raises(DataError, match="needs 18 bytes"):
        check(X[0, :32], bytes(36), type="Q4_0")


@pytest.mark.llama
@every_encoder
def test_the_bytes_of_a_fused_build_pass(name, weighted):
    given, failing = options(name, weighted), []
    for what, make in SOURCES.items():
        x = llama_cpp.without_lost_groups(make(X), name)
        fused = llama_cpp.encode(x, name, given["importance"], newer=True)
        failing += [] if check(x, fused, **given) else [what]
    # There ggml's own result is far worse than zeros, and llama-quantize refuses to make it.
    is_ruined = (name, weighted) == ("IQ1_M", False)
    assert set(failing) <= ({"nine tenths pruned"} if is_ruined else set())
