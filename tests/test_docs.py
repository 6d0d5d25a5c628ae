"""Runs every `pycon`, `python` and `console` example in the docs, and follows their links."""

import doctest
import re
import shlex
import subprocess
import sys

import pytest

from support import DASK_CLUSTER, LOOSELY, PAGES, Q8, ROOT, examples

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


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", ROOT / "fixtures/README.md"],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)\s]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_pages_that_the_source_names_exist():
    source = "".join(file.read_text("utf-8") for file in ROOT.glob("src/**/*.py"))
    names = set(re.findall(r"\b(?:docs|spec)/[\w/]+\.md", source))
    assert names
    assert [name for name in names if not (ROOT / name).exists()] == []
