"""Each known mistake, planted in a C program, gets its name. Others get none."""

import doctest
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import planted
from planted import ENCODER, compiled, edited
from q8codec.conform.misreadings import decoder_mistakes
from q8codec.formats.registry import format_named
from q8codec.judging.mistakes import ENCODER_MISTAKES, LAYOUTS

compiler = pytest.mark.compiler


def named(value):
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value) or "none"
    return value if isinstance(value, str) else ""


def test_every_known_mistake_is_planted_and_in_the_docs():
    encoders = {mistake.name for mistake in [*ENCODER_MISTAKES, *sum(LAYOUTS, ())]}
    decoders = {mistake.name for mistake in decoder_mistakes(format_named("Q4_0"))}
    assert encoders == {name for names, _ in planted.ENCODER_MISTAKES for name in names}
    assert decoders == {name for _, names, _ in planted.DECODER_MISTAKES for name in names}
    section = planted.PAGE.split("## The mistakes that it names")[1].split("\n## ")[0]
    assert encoders | decoders == set(re.findall(r"^\| `([^`]+)`", section, re.M))


@compiler
@pytest.mark.parametrize(("names", "edits"), planted.ENCODER_MISTAKES, ids=named)
def test_an_encoders_mistakes_are_named(q8, tmp_path, names, edits):
    ran = q8("conform", "encode", "--json", "--", compiled(edited(ENCODER, *edits), tmp_path))
    assert (ran.status, ran.json["diagnosis"]["names"]) == (1, names), ran.json["diagnosis"]


@compiler
@pytest.mark.parametrize("mistake", planted.UNKNOWN_ENCODER_MISTAKES)
def test_other_mistakes_fail_and_get_no_name(q8, tmp_path, mistake):
    program = compiled(edited(ENCODER, *planted.UNKNOWN_ENCODER_MISTAKES[mistake]), tmp_path)
    ran = q8("conform", "encode", "--json", "--", program)
    assert (ran.status, ran.json["diagnosis"]["fits"]) == (1, [])


@compiler
@pytest.mark.parametrize("type", planted.DECODERS)
def test_sound_decoders_pass(q8, tmp_path, type):
    program = compiled(planted.DECODERS[type], tmp_path)
    assert q8("conform", "decode", "--type", type, "--", program).status == 0


@compiler
@pytest.mark.parametrize(("type", "names", "edits"), planted.DECODER_MISTAKES, ids=named)
def test_a_decoders_mistakes_are_named(q8, tmp_path, type, names, edits):
    program = compiled(edited(planted.DECODERS[type], *edits), tmp_path)
    ran = q8("conform", "decode", "--type", type, "--json", "--", program)
    assert (ran.status, ran.json["diagnosis"]["fits"]) == (1, [names] if names else [])


@compiler
def test_fast_math_is_found_out(q8, tmp_path):
    """Which divisions a compiler rewrites depends on its version."""
    ran = q8("conform", "encode", "--json", "--", compiled(ENCODER, tmp_path, "-ffast-math"))
    assert {"flushed float32 subnormals", "m * (1 / 127)"} <= set(ran.json["diagnosis"]["names"])


@compiler
def test_the_walk_through_in_the_docs(q8):
    sources = [planted.FIRST_ENCODER, ENCODER]
    for source, session in zip(sources, planted.fenced("shell-session"), strict=True):
        build, run, expected = session.split("\n", 2)
        Path("encoder.c").write_text(source)
        subprocess.run(shlex.split(build)[1:], check=True)
        ran = q8(*shlex.split(run)[2:])
        loosely = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(expected, ran.out, loosely), ran.out
        assert ran.status == (source != ENCODER)
