import hashlib
import json

import ml_dtypes
import numpy as np
import pytest

from q8codec import FileError, decode, encode
from q8codec.formats.q8_0 import readable
from q8codec.formats.registry import ENCODED_FORMATS, FORMAT_IDS
from q8codec.judging import selftest
from support import ROOT

CODEC = ROOT / "fixtures/codec"
MANIFEST = json.loads((CODEC / "manifest.json").read_text())
CASES, TYPES = MANIFEST["input_dtypes"], MANIFEST["types"]


@pytest.mark.parametrize("folder", ["codec", "models"])
def test_the_manifest_covers_every_file(folder):
    files = {path.name: path.read_bytes() for path in (ROOT / "fixtures" / folder).iterdir()}
    manifest = json.loads(files.pop("manifest.json"))
    assert manifest["llama.cpp"] == "b9222"
    assert manifest["sha256"] == {
        name: hashlib.sha256(data).hexdigest() for name, data in files.items()
    }


@pytest.mark.parametrize("name", CASES)
def test_both_codecs_give_llama_cpps_bytes(name):
    packed, decoded = ((CODEC / f"{name}.{ending}").read_bytes() for ending in ("q8", "decoded"))
    assert packed
    assert decode(packed).tobytes() == readable.decode(packed).tobytes() == decoded
    if CASES[name]:
        x = np.fromfile(CODEC / f"{name}.input", getattr(ml_dtypes, CASES[name], CASES[name]))
        assert encode(x).tobytes() == readable.encode(x) == packed


def test_selftest_passes(q8):
    ran = q8("selftest", "--json")
    assert (ran.status, ran.json["ok"]) == (0, True)
    assert [case["name"] for case in ran.json["cases"]] == [*CASES, *TYPES]


def test_selftest_fails_on_a_wrong_kernel(q8, monkeypatch):
    def refined(x, **options):
        return encode(x, **(options or {"method": "refined"}))

    monkeypatch.setattr(selftest, "encode", refined)
    ran = q8("selftest")
    assert ran.status == 1
    assert "FAILED" in ran.out
    listed = [line.split()[0] for line in ran.out.splitlines() if line]
    assert ("smollm2" in listed, "Q4_K" in listed) == (True, False)  # only what failed


def test_every_type_has_goldens():
    assert {"Q8_0", *TYPES} == set(FORMAT_IDS)
    assert {"Q8_0", *MANIFEST["encoders"]} == set(ENCODED_FORMATS)


def test_selftest_fails_on_an_encoder_that_ignores_importances(monkeypatch):
    monkeypatch.setattr(selftest, "encode", lambda x, type, importance=None: encode(x, type=type))
    passed = selftest.Goldens().type_case("Q4_K").passed
    assert [check for check in passed if not passed[check]] == ["with importances"]


def test_selftest_fails_on_a_wrong_decoder(monkeypatch):
    monkeypatch.setattr(selftest, "decode", lambda data, type: decode(data, type="IQ4_NL"))
    assert selftest.Goldens().type_case("Q4_0").passed == {
        "decode": False,
        "random bytes": False,
        "encode": True,
        "with importances": True,
    }


def test_selftest_refuses_a_missing_or_changed_golden():
    goldens = selftest.Goldens()
    goldens.manifest["sha256"]["ties.q8"] = "0"
    with pytest.raises(FileError, match="changed"):
        goldens.read("ties.q8")
    with pytest.raises(FileError, match="missing"):
        goldens.read("absent.q8")
