"""`q8 conform encode --type`, on programs that run in this process."""

import numpy as np
import pytest

import llama_cpp
from q8codec import DataError, encode
from q8codec.conform import fusing, trial
from q8codec.conform.running import Outcome
from q8codec.formats.registry import format_named, needs_importances, takes_importances
from q8codec.jit.target import host
from q8codec.judging.selftest import Goldens

TYPES = Goldens().manifest["encoders"]
FUSED = ["fused multiply-add"]


@pytest.fixture
def conform(q8, monkeypatch):
    """Tries a function from rows of values, a block to each, to their bytes."""

    def run(name, function, *options):
        def run_program(command, data, **limits):
            x = np.frombuffer(data, "<f4").reshape(-1, format_named(name).block_values)
            try:
                return Outcome(function(x).tobytes(), "", 0, False, False)
            except DataError:
                return Outcome(b"", "refused", 1, False, False)

        monkeypatch.setattr(trial, "run_program", run_program)
        return q8("conform", "encode", "--type", name, *options, "program")

    return run


def records(x, name):
    return encode(x, type=name).view("u1").view(format_named(name).dtype)[:, 0]


def q4_0(x, code_of):
    """The reference's scales, with the codes that `code_of(x, inverse)` gives."""
    blocks, scale = records(x, "Q4_0"), np.take_along_axis(x, np.abs(x).argmax(1)[:, None], 1) / -8
    with np.errstate(all="ignore"):
        codes = np.minimum(code_of(x, np.where(scale, 1 / scale, 0)), 15).astype("u1")
    blocks["codes"] = codes[:, :16] | codes[:, 16:] << 4
    return blocks


def test_a_program_with_the_references_bytes_passes(conform):
    ran = conform("Q4_0", lambda x: q4_0(x, lambda x, r: x * r + np.float32(8.5)))
    assert ran.status == 0
    assert "Q4_0 blocks, and every byte agrees" in ran.out


@pytest.mark.skipif(host().is_x86 and not host().has("fma"), reason="this CPU cannot fuse")
def test_a_fused_program_fails_and_is_told_the_cure(conform):
    ran = conform("Q4_0", lambda x: q4_0(x, lambda x, r: (x.astype(float) * r + 8.5).astype("f4")))
    assert ran.status == 1
    assert "a difference of fusing" in ran.out
    assert "-ffp-contract=off" in ran.out


def test_another_rule_for_halves_is_real_though_the_error_is_the_same(conform):
    ran = conform("Q4_0", lambda x: q4_0(x, lambda x, r: np.rint(x * r) + 8))
    assert ran.status == 1
    assert "a real difference" in ran.out


def last_peak(x, name):
    """Of two equal magnitudes, the later is taken for the greater."""
    return records(np.where(np.arange(x.shape[1]) % 16 > 7, np.nextafter(x, 2 * x), x), name)


def no_negative_zero(x, name):
    blocks = records(x, name)
    blocks["scale"] += np.float16(0)
    return blocks


def one_code_in_a_while(x, name):
    blocks = records(x, name)
    blocks["codes"][999::1000, 0] ^= 1
    return blocks


def larger_scales(x, name):
    blocks = records(x, name)
    blocks["scale"] *= np.float16(1.002)
    return blocks


def searching_as_if_weighted(x, name):
    return encode(x, type=name, importance=np.ones(x.shape[1]))


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("Q6_K", last_peak),
        ("IQ4_XS", no_negative_zero),
        ("Q4_K", one_code_in_a_while),
        ("IQ4_NL", one_code_in_a_while),
        ("Q4_K", larger_scales),
        ("Q4_K", searching_as_if_weighted),
    ],
)
def test_small_mistakes_are_real(conform, name, mistake):
    report = conform(name, lambda x: mistake(x, name), "--json").json
    assert (report["ok"], report["diagnosis"]["names"]) == (False, [])
    assert report["diagnosis"]["text"].startswith("a real difference")
    assert report["evidence"]["expected"] != report["evidence"]["actual"]


def test_damage_is_real_even_in_blocks_that_fusing_would_change(conform, monkeypatch):
    monkeypatch.setattr(fusing, "_unexplained", lambda format, x, actual: np.zeros(len(x), bool))

    def halved_once_in_a_while(x):
        blocks = records(x, "IQ4_NL")
        blocks["scale"][999::1000] /= 2
        return blocks

    assert "a real difference: the blocks are not" in conform("IQ4_NL", halved_once_in_a_while).out


def test_a_type_that_needs_importances_is_tried_with_ones(conform):
    def program(importance):
        return lambda x: encode(x, type="IQ2_XS", importance=importance)

    assert conform("IQ2_XS", program(np.ones(256))).status == 0
    assert "a real difference" in conform("IQ2_XS", program(np.arange(1, 257))).out


def test_a_type_that_we_do_not_encode_is_refused(q8):
    ran = q8("conform", "encode", "--type", "Q8_K", "program")
    assert ran.status == 2
    assert "encodes only" in ran.err


@pytest.mark.llama
@pytest.mark.parametrize("name", TYPES)
def test_b9222_agrees_and_the_build_for_this_cpu_differs_only_by_fusing(conform, name):
    ones = np.ones(256) if needs_importances(name) else None

    def ggml(x, newer=False):
        if not np.isfinite(x).all():  # its codebook searches would abort this process
            raise DataError("refused")
        return llama_cpp.encode(x, name, ones, newer)

    assert conform(name, ggml).status == 0
    if name == "IQ1_M":  # whose sums the newer source takes another way
        return
    report = conform(name, lambda x: ggml(x, newer=True), "--json").json
    has_nothing_to_fuse = name in ("Q4_1", "Q5_1") or not takes_importances(name)
    assert report["ok"] if has_nothing_to_fuse else report["diagnosis"]["names"] == FUSED
