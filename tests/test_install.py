"""The package as users get it: installed in an empty environment, and run outside the checkout."""

import subprocess
import sys
import venv

import pytest

from support import ROOT, TINY, TINY_Q8

pytestmark = pytest.mark.install


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_selftest_and_the_main_job_need_no_extra(tmp_path, route):
    def run(program, *arguments):
        command = [
            tmp_path / "env" / ("Scripts" if sys.platform == "win32" else "bin") / program,
            *arguments,
        ]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    venv.create(tmp_path / "env", with_pip=True)
    package = f"git+{ROOT.as_uri()}"
    if route == "wheel":
        run("pip", "wheel", "--no-deps", ROOT).check_returncode()
        (package,) = tmp_path.glob("*.whl")
    run("pip", "install", package).check_returncode()

    assert run("q8", "selftest").stdout.splitlines()[-1].startswith("OK")
    run("q8", "quantize", TINY, "q8.gguf").check_returncode()
    assert (tmp_path / "q8.gguf").read_bytes() == TINY_Q8.read_bytes()
    run("q8", "dequantize", "q8.gguf", "m.safetensors", "--dtype", "bf16").check_returncode()
    assert "Q8_0" in run("q8", "lab").stdout
    assert 'pip install ".[lab]"' in run("q8", "lab", "-o", "page.html").stderr
    assert 'pip install ".[hub]"' in run("q8", "inspect", "hf://a/b").stderr
