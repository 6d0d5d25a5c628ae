import shutil

import pytest

from support import ROOT


@pytest.fixture
def folder(tmp_path):
    """A copy of the tiny Llama, to spoil."""
    return shutil.copytree(ROOT / "fixtures/convert/tiny-llama", tmp_path / "tiny-llama")
