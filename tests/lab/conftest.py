import os
import shutil

import pytest

from lab_page import TITLE, X
from q8codec.lab import render_page


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        path = os.environ.get("Q8_CHROMIUM") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens HTML, or else a command's lab.html. Any error or request fails the test."""
    path, troubles = tmp_path / "lab.html", []
    viewport = {"width": 1280, "height": 900}
    page = browser.new_page(offline=True, viewport=viewport, has_touch=True)
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("request", lambda r: r.url.startswith(("http", "ws")) and troubles.append(r.url))

    def open_page(html=None):
        if html:
            path.write_text(html, "utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert not troubles


@pytest.fixture
def page(visit):
    return visit(render_page(X, title=TITLE))
