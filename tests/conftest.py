import json
import shutil
from typing import NamedTuple

import pytest
from hypothesis import settings

from q8codec.cli.app import run
from support import ROOT

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def q8(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in the test's own folder."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        return Ran(run([str(argument) for argument in arguments]), *capsys.readouterr())

    return command


@pytest.fixture(scope="session")
def smollm_gguf(tmp_path_factory):
    import smollm

    path = smollm.write_gguf(tmp_path_factory.mktemp("smollm") / "bf16.gguf", "bf16")
    yield path
    path.unlink()


@pytest.fixture
def beside_the_fixtures(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "fixtures", tmp_path / "fixtures")
    monkeypatch.chdir(tmp_path)
