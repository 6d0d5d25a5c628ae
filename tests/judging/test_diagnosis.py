"""The search, on arrays. tests/conform/ plants every mistake in a program."""

import random
from itertools import islice

import ml_dtypes
import numpy as np
import pytest

from q8codec import DataError, blocks, encode
from q8codec.conform.seeded import seeded_values
from q8codec.formats.q8_0 import readable
from q8codec.judging import variants
from q8codec.judging.diagnosis import describe_difference, diagnose
from support import block_bytes, normal

WEIGHTS = normal(5000, 32, dtype=ml_dtypes.bfloat16).astype("f4")


def away(x):
    return np.trunc(x.astype(float) + np.copysign(0.5, x))


def encoded(x, scaled=lambda x, m, d: x * (1 / d), rounded=away, divisor=127):
    m = np.abs(x).max(axis=1, keepdims=True)
    d = m / np.float32(divisor)
    return block_bytes(d.astype("f2").view("u2"), rounded(scaled(x, m, d)).clip(-128, 127))


def block(*start):
    return np.pad(np.array([start], "f4"), [(0, 0), (0, 32 - len(start))])


@pytest.mark.parametrize(
    ("changes", "names"),
    [
        ({"rounded": np.rint}, ["halves to even"]),
        ({"rounded": np.trunc}, ["truncated codes"]),
        ({"divisor": 128}, ["dividing by 128"]),
        ({"scaled": lambda x, m, d: x / d}, ["x / d"]),
        ({"scaled": lambda x, m, d: x * (127 / m)}, ["x * (127 / m)"]),
        (
            {"scaled": lambda x, m, d: x * (1 / d.astype("f2").astype("f4"))},
            ["reciprocal of the stored scale"],
        ),
        (
            {"scaled": lambda x, m, d: x / d, "rounded": np.rint},
            ["x / d", "halves to even"],
        ),
        ({"rounded": np.ceil}, []),
        ({"divisor": 126}, []),
    ],
)
def test_mistakes_are_named_from_ordinary_weights(changes, names):
    assert list(diagnose(WEIGHTS, encoded(WEIGHTS, **changes)).names) == names


def test_swapped_fields_and_bytes_combine_with_arithmetic():
    packed = encoded(WEIGHTS, rounded=np.trunc)[:, [*range(2, 34), 1, 0]]
    names = "truncated codes", "swapped fields", "swapped byte order"
    assert diagnose(WEIGHTS, packed).names == names


def test_one_block_that_a_variant_misses_rules_it_out():
    packed = encoded(WEIGHTS, rounded=np.rint)
    packed[-1, -1] ^= 1
    diagnosis = diagnose(WEIGHTS, packed)
    assert str(diagnosis) == "no known variant reproduces all 5,000 blocks examined"


def test_several_fits_are_listed_and_none_is_named():
    x = block(127, 2.5)
    diagnosis = diagnose(x, encoded(x, rounded=np.rint))
    assert diagnosis.names == ()
    assert "none is named: halves to even; or truncated codes" in str(diagnosis)


def test_a_block_that_agrees_decides_between_fits():
    x = np.vstack([block(127, 2.5), block(127, 2.75)])
    assert diagnose(x, encoded(x, rounded=np.rint)).names == ("halves to even",)


def test_the_search_prunes_no_variant_that_fits():
    x = np.vstack([values[:60] for _, values in islice(seeded_values(0), 4)])
    for seed in range(25):
        draw, work, made = random.Random(seed), readable.Work(values=x), set()
        with np.errstate(all="ignore"):
            for fork in variants._FORKS:
                choice = draw.choice(fork.choices if draw.random() < 0.25 else fork.choices[:1])
                setattr(work, fork.step, choice.compute(work))
                made.add(choice.mistake)
            fits = diagnose(x, np.frombuffer(readable.pack(work), "u1")).fits
        assert any(made.issuperset(fit) for fit in fits), (seed, made, fits)


def test_the_refined_method_is_named():
    assert diagnose(WEIGHTS, encode(WEIGHTS, method="refined")).names == ("the refined method",)


def test_codes_that_c_leaves_undefined_are_no_mistake_but_their_scale_is_one():
    x = block(1e-38)
    assert diagnose(x, block_bytes([0], [127] * 32)).fits == ((),)
    assert diagnose(x, block_bytes([5], [5] * 32)).fits == ()


@pytest.mark.parametrize("x", [block(np.nan), block(9e6), WEIGHTS[:2]])
def test_values_that_no_encoder_could_turn_into_the_block_are_refused(x):
    with pytest.raises(DataError):
        diagnose(x, np.zeros(34, "u1"))


def test_a_difference_is_described_without_a_cause():
    x = block(127, 2.5)
    packed = encode(x)
    assert describe_difference(x, packed) == "the bytes are the reference's"
    blocks(packed)["scale"], blocks(packed)["codes"][..., 1] = 2, 2
    assert describe_difference(x, packed) == (
        "the scale is 2, the reference's 1;"
        " 1 of 32 codes differs: x[1] = 2.5 is 2.5 steps and has the code 2, the reference's 3"
    )
