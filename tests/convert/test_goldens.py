"""Every family's tensors and keys are those of llama.cpp's converter. This needs no PyTorch."""

import numpy as np
import pytest

import family_goldens
from family_goldens import GOLDENS
from q8codec import convert_model
from q8codec.convert.families import FAMILIES


def test_every_family_has_a_golden():
    types = {family_goldens.read(name)["files"]["config.json"]["model_type"] for name in GOLDENS}
    assert [f.model_types for f in FAMILIES if types.isdisjoint(f.model_types)] == []


@pytest.mark.parametrize("name", GOLDENS)
def test_the_file_is_the_golden(name, tmp_path):
    golden = family_goldens.read(name)
    convert_model(family_goldens.small_model(name, tmp_path), tmp_path / "out.gguf")
    found = family_goldens.contents(tmp_path / "out.gguf")
    assert found["digests"] == golden["digests"]
    assert found["keys"] == golden["keys"]
    assert found["by_formula"].keys() == golden["by_formula"].keys()
    for tensor, values in found["by_formula"].items():
        np.testing.assert_allclose(values, golden["by_formula"][tensor], rtol=1e-6)
