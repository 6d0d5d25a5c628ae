"""The public names: their docstrings, their examples and their types."""

import doctest
import inspect
import re
import subprocess
import sys

import numpy as np
import pytest

import q8codec
from q8codec.recipes.order import Options
from support import LOOSELY, PAGES, examples, python

PUBLIC = {name: getattr(q8codec, name) for name in q8codec.__all__} | {
    f"lab.{name}": getattr(q8codec.lab, name) for name in q8codec.lab.__all__
}
DOCUMENTED = {
    name: thing
    for name, thing in PUBLIC.items()
    if inspect.isfunction(thing) or (inspect.isclass(thing) and not issubclass(thing, Exception))
}
FUNCTIONS = [name for name, thing in DOCUMENTED.items() if inspect.isfunction(thing)]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_gives_every_parameter_the_result_and_the_errors(name):
    text, signature = inspect.getdoc(PUBLIC[name]), inspect.signature(PUBLIC[name])
    assert [p for p in signature.parameters if not re.search(rf"^ +\**{p}: ", text, re.M)] == []
    assert "Raises:" in text
    assert "Returns:" in text or signature.return_annotation is None


def test_the_options_that_quantize_and_convert_share_are_described_and_checked():
    described = inspect.getdoc(q8codec.quantize_model).split("Keyword Args:")[1].split("\n\n")[0]
    assert set(re.findall(r"^    (\w+): ", described, re.M)) == Options.__optional_keys__
    for call in (q8codec.quantize_model, q8codec.convert_model):
        with pytest.raises(TypeError, match="'forse'"):
            call("a", "b.gguf", forse=True)


@pytest.mark.parametrize("name", [*DOCUMENTED, "Q8Error"])
def test_a_docstring_has_an_example_that_runs(name, beside_the_fixtures):
    names, runner = {"np": np, "q8codec": q8codec}, doctest.DocTestRunner(optionflags=LOOSELY)
    for test in doctest.DocTestFinder().find(PUBLIC[name], name, globs=names):
        runner.run(test)
    assert (runner.failures, runner.tries > 0) == (0, True)


def test_names_load_only_when_they_are_used():
    code = "import sys, q8codec; print('numpy' in sys.modules); from q8codec import *;"
    code += "print({'zarr', 'plotly', 'huggingface_hub'} & set(sys.modules))"
    assert python(code) == "False\nset()\n"


USES = """
import mmap
from pathlib import Path
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import q8codec

x = np.zeros((2, 32), np.float32)
packed = assert_type(q8codec.encode(x), NDArray[np.uint8])
q8codec.encode([[0.5] * 32, [1] * 32])
q8codec.encode((1.0,) * 32)
assert_type(q8codec.encode(x, out=bytearray(68)), bytearray)
assert_type(q8codec.decode(b"", out=memoryview(b"")), memoryview)
q8codec.decode(mmap.mmap(-1, 34), (1, 32), dtype=np.float16, type="Q8_0")
assert_type(q8codec.check(x, packed).ok, bool)
assert_type(q8codec.lab.Scheme(bits=4), q8codec.lab.Scheme)
with q8codec.open_gguf(Path("m.gguf")) as model:
    tensor = assert_type(model.tensors["a"], q8codec.Tensor)
    q8codec.encode(tensor)
    q8codec.matmul(x, tensor)
    q8codec.write_gguf("n.gguf", model.tensors, model.metadata)

q8codec.encode("hello")  # wrong
q8codec.encode(b"hello")  # wrong
q8codec.encode(["a", "b"])  # wrong
q8codec.encode({"a": 2.0})  # wrong
q8codec.encode(None)  # wrong
q8codec.encode(x, method="best")  # wrong
q8codec.encode(x, out=[0] * 68)  # wrong
q8codec.encode(x, out=bytearray(68)).shape  # wrong
q8codec.decode("file.q8")  # wrong
q8codec.decode(packed, dtype=16)  # wrong
q8codec.check(x, "file.q8")  # wrong
q8codec.matmul("x", packed)  # wrong
q8codec.quantize_model(x, "out.gguf")  # wrong
q8codec.convert_model("a", "b", dtype=4)  # wrong
q8codec.convert_model("a", "b", force="yes")  # wrong
q8codec.dequantize_model("a", "b", format="npz")  # wrong
q8codec.write_gguf("n.gguf", {"a": "text"})  # wrong
q8codec.encode_all  # wrong
tensor.store  # wrong
"""


def test_mypy_accepts_the_docs_examples_and_rejects_misuse(tmp_path):
    (tmp_path / "uses.py").write_text(USES, "utf-8")
    for page in PAGES:
        steps = doctest.DocTestParser().get_examples("\n".join(examples(page, "pycon")))
        programs = ["".join(step.source for step in steps if not step.exc_msg)]
        for number, code in enumerate(programs + examples(page, "python")):
            (tmp_path / f"page{PAGES.index(page)}_{page.stem}_{number}.py").write_text(
                code, "utf-8"
            )
    # Other libraries' types are not under test, and PyTorch's take a minute to read.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\nignore_missing_imports = True\nfollow_imports = skip\n"
        "disable_error_code = no-untyped-def, no-untyped-call, untyped-decorator\n"
        "disallow_subclassing_any = False\nfollow_imports_for_stubs = False\n"
        "[mypy-q8codec.*,numpy.*]\nfollow_imports = silent\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "."], cwd=tmp_path, capture_output=True, text=True
    )
    wrong = {f"uses.py:{n}" for n, line in enumerate(USES.split("\n"), 1) if "# wrong" in line}
    assert set(re.findall(r"^(\S+:\d+): error", done.stdout, re.M)) == wrong
