"""Runs every `pycon`, `python` and `console` example in the docs, and follows their links."""

import doctest
import re
import shlex
import subprocess
import sys

import pytest

from support import DASK_CLUSTER, LOOSELY, PAGES, Q8, examples

pytestmark = pytest.mark.usefixtures("beside_the_fixtures")


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [p for p in PAGES if examples(p, language)], ids=lambda p: p.name
    )


@pages_with("pycon")
def test_interactive_examples(page):
    test = doctest.DocTestParser().get_doctest(
        "\n".join(examples(page, "pycon")), {}, page.name, None, 0
    )
    results = doctest.DocTestRunner(optionflags=LOOSELY).run(test)
    assert (results.failed, results.attempted > 0) == (0, True)


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(
            code,
            id=f"{page.name}-{n}",
            marks=[pytest.mark.torch, pytest.mark.download] * ("torch" in code)
            + [DASK_CLUSTER] * ("LocalCluster" in code),
        )
        for page in PAGES
        for n, code in enumerate(examples(page, "python"))
    ],
)
def test_programs(code, tmp_path):
    assert "assert" in code
    (tmp_path / "example.py").write_text(code, "utf-8")
    done = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pages_with("console")
def test_commands(page):
    for step in "".join(examples(page, "console")).split("$ ")[1:]:
        line, expected = step.split("\n", 1)
        program, *arguments = shlex.split(line)
        out = subprocess.check_output(
            [*{"q8": Q8, "python": Q8[:1]}[program], *arguments], text=True
        )
        assert doctest.OutputChecker().check_output(expected, out, LOOSELY), out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([\w./-]+)[)#]", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
