"""The page, in headless Chromium with no network."""

import os
import shutil

import pytest

from q8codec import blocks, decode, encode
from q8codec.lab import Scheme, apply, compare, render_page
from support import normal

pytestmark = pytest.mark.browser

TITLE = "</script><img src=x onerror=console.error('ran')><b>/* DATA */</b>"
X = normal(100, 200)
X[60, 150] = 30


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        path = os.environ.get("Q8_CHROMIUM") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser, tmp_path):
    path, troubles = tmp_path / "lab.html", []
    path.write_text(render_page(X, title=TITLE), "utf-8")
    page = browser.new_page(offline=True, viewport={"width": 1280, "height": 900})
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("request", lambda r: r.url.startswith(("http", "ws")) and troubles.append(r.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert not troubles


def point(page, plot, x, y):
    """Where a data point is on the screen."""
    page.locator(f"#{plot}").scroll_into_view_if_needed()
    script = """(plot, [x, y]) => {
        const { xaxis, yaxis } = plot._fullLayout, box = plot.getBoundingClientRect();
        return [box.left + xaxis._offset + xaxis.d2p(x), box.top + yaxis._offset + yaxis.d2p(y)];
    }"""
    return page.locator(f"#{plot}").evaluate(script, [x, y])


def axis_range(page, plot, axis="xaxis"):
    return page.locator(f"#{plot}").evaluate(f"plot => plot._fullLayout.{axis}.range")


def listed(page, name):
    return dict(
        zip(
            *(page.locator(f"#{name} {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True
        )
    )


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=5)
    page.mouse.up()
    page.wait_for_timeout(400)


def test_the_table_has_pythons_figures_and_the_title_is_text(page):
    assert page.locator("h1").inner_text() == TITLE
    assert page.locator("h1 *").count() == 0
    shown = page.locator("#schemes td:nth-child(2)").all_inner_texts()
    assert list(map(float, shown)) == pytest.approx(
        [result.rmse for result in compare(X)], rel=0.006
    )
    assert "window" in page.locator("#heat-note").inner_text()
    assert "sample" in page.locator("#collapse-note").inner_text()


@pytest.mark.parametrize("row", [3, 12])
def test_choosing_a_row_and_hovering_a_cell(page, row):
    page.locator("#schemes tbody tr").nth(row).click()
    if row == 3:
        result = apply(X, Scheme(granularity="row"))
        code, back = result.codes[55, 140], result.values[55, 140]
    else:
        packed = encode(X, pad=True)
        code, back = blocks(packed)["codes"][55, 4, 12], decode(packed)[55, 140]
    page.mouse.move(*point(page, "errors", 140, 55))
    text = page.locator("#errors .hovertext").text_content()
    assert f"row 55, column 140value {X[55, 140]:.9g}" in text
    assert f"code {code}back {back:.9g}" in text
    assert "row 60" in page.locator("#collapse-note").inner_text()


def test_zooming_panning_and_clipping_the_collapse(page):
    drag(page, point(page, "collapse", -2, 5), point(page, "collapse", 3, 5))
    assert axis_range(page, "collapse") == pytest.approx([-2, 3], abs=0.2)
    page.keyboard.down("Shift")
    drag(page, point(page, "collapse", 1, 5), point(page, "collapse", 0, 5))
    page.keyboard.up("Shift")
    assert axis_range(page, "collapse") == pytest.approx([-1, 4], abs=0.2)
    page.select_option("#clip", label="keep 99%")
    clipped = apply(X, Scheme(percentile=99))
    assert float(listed(page, "clip-facts")["Step"]) == pytest.approx(
        clipped.scales.item(), rel=0.01
    )
    assert axis_range(page, "collapse") == pytest.approx([-1, 4], abs=0.2)


def test_moving_along_the_staircase_shows_the_trace(page):
    page.mouse.move(*point(page, "levels", -9 * 30 / 127, 0))
    page.wait_for_timeout(300)
    assert listed(page, "trace")["Code"] == "-9"
    box = page.locator("#levels .rangeslider-slidebox").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    drag(page, (x, y), (x + 200, y))
    assert axis_range(page, "levels", "yaxis")[0] > 30
