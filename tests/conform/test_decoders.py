"""The cases and the misreadings of every type, without starting programs."""

import numpy as np
import pytest

from q8codec import DataError, decode
from q8codec.conform import misreadings, seeded
from q8codec.conform.cases import decoder_cases
from q8codec.conform.decoder_diagnosis import diagnose_decoder
from q8codec.formats.registry import FORMAT_IDS, format_named
from q8codec.judging.selftest import Goldens


def golden(type):
    return next(decoder_cases(Goldens(), format_named(type), seed=0))


def names(type, values):
    case = golden(type)
    actual = np.ascontiguousarray(values).view("u1").reshape(case.expected.shape)
    return diagnose_decoder(format_named(type), case.input, case.expected, actual).names


@pytest.mark.parametrize("type", FORMAT_IDS)
def test_only_what_the_spec_refuses_is_set_apart(type, monkeypatch):
    monkeypatch.setattr(seeded, "_DECODED_VALUES", 1 << 17)
    for case in decoder_cases(Goldens(), format_named(type), seed=0):
        if case.kind == "refused":
            with pytest.raises(DataError):
                decode(case.input, type=type)
        else:
            assert decode(case.input, type=type).tobytes() == case.expected.tobytes() != b""


@pytest.mark.parametrize("type", ["Q8_0", "Q4_1"])
def test_small_blocks_get_every_finite_scale(type):
    format = format_named(type)
    scales = seeded.seeded_blocks(format, seed=0).view(format.dtype)["scale"]
    assert len(np.unique(scales.view("u2"))) == 65536 - 2048


@pytest.mark.parametrize(("type", "run"), misreadings._NIBBLE_RUNS.items())
def test_the_two_nibbles_of_a_byte_are_a_run_apart(type, run):
    block = golden(type).input[:1]
    other = block.copy()
    other.view(format_named(type).dtype)["codes"][..., 0] ^= 0x33
    assert np.flatnonzero(decode(block, type=type) != decode(other, type=type)).tolist() == [0, run]


@pytest.mark.parametrize(("type", "offset"), misreadings._CODE_OFFSETS.items())
def test_a_code_of_zero_stands_for_minus_the_offset(type, offset):
    block = np.zeros(1, format_named(type).dtype)
    block["scale"] = 1
    assert (decode(block.view("u1"), type=type) == -offset).all()


def test_a_scale_and_a_minimum_that_change_places():
    blocks = golden("Q4_K").input[:, [2, 3, 0, 1, *range(4, 144)]]
    assert names("Q4_K", decode(blocks, type="Q4_K")) == ("swapped fields",)


def test_big_endian_output():
    assert names("IQ2_S", golden("IQ2_S").expected.view("<f4").astype(">f4")) == (
        "swapped byte order",
    )


def test_high_nibbles_first_in_a_type_with_groups():
    blocks = golden("Q4_K").input.copy()
    blocks[:, 16:] = blocks[:, 16:] << 4 | blocks[:, 16:] >> 4
    assert names("Q4_K", decode(blocks, type="Q4_K")) == ("high nibble first",)


@pytest.mark.parametrize("value", [0, np.nan])
@pytest.mark.parametrize("type", ["Q8_0", "Q5_1", "IQ1_M", "F8_E4M3"])
def test_constant_output_gets_no_name(type, value):
    assert names(type, np.full_like(golden(type).expected.view("<f4"), value)) == ()
