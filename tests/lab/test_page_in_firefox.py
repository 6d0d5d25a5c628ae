"""The page in headless Firefox: what depends on a browser's numbers, events and drawing.

Playwright needs a patched Firefox, so Selenium drives the system's own.
"""

import os
import shutil

import numpy as np
import pytest

import llama_cpp
from lab_page import TITLE, X
from q8codec.lab import compare, render_page
from q8codec.lab.focus import Focus

pytestmark = pytest.mark.browser

CATCH_ERRORS = "<script>errors = []; onerror = (message) => errors.push(message)</script>"


@pytest.fixture(scope="module")
def firefox():
    from selenium import webdriver

    options = webdriver.FirefoxOptions()
    options.binary_location = os.environ.get("Q8_FIREFOX") or shutil.which("firefox-esr")
    for argument in ("--headless", "--width=1280", "--height=1000"):
        options.add_argument(argument)
    service = webdriver.FirefoxService(str(llama_cpp.PEERS / "geckodriver/bin/geckodriver"))
    with webdriver.Firefox(options, service) as driver:
        driver.implicitly_wait(20)
        yield driver


@pytest.fixture
def page(firefox, tmp_path):
    html = render_page(X, title=TITLE).replace("<body>", f"<body>{CATCH_ERRORS}", 1)
    (tmp_path / "lab.html").write_text(html, "utf-8")
    firefox.get((tmp_path / "lab.html").as_uri())
    yield firefox
    assert firefox.execute_script("return errors") == []


def find(page, selector):
    return page.find_element("css selector", selector)


def texts(page, selector):
    return [node.text for node in page.find_elements("css selector", selector)]


def x_range(page, plot):
    return page.execute_script("return arguments[0].layout.xaxis.range", find(page, f"#{plot}"))


def pointer_on(page, selector, right=0):
    from selenium.webdriver import ActionChains

    node = find(page, selector)
    page.execute_script("arguments[0].scrollIntoView({ block: 'center' })", node)
    return ActionChains(page, duration=0).move_to_element_with_offset(node, right, 0)


def test_the_table_has_pythons_figures_and_sorts(page):
    results = compare(X)
    assert find(page, "h1").text == TITLE
    shown = list(map(float, texts(page, "#schemes td:nth-child(2)")))
    assert shown == [float(f"{result.rmse:.3g}") for result in results]
    find(page, "#schemes th:nth-child(2) button").click()
    best = min(results, key=lambda result: result.rmse).name
    find(page, "#schemes tbody tr").send_keys(" ")
    assert texts(page, "tr[aria-selected=true] td")[0] == best
    assert len(page.find_elements("css selector", ".js-plotly-plot")) == 4


@pytest.mark.parametrize("row", [2, 12])
def test_a_typed_value_is_traced_as_in_python(page, row):
    find(page, f"#schemes tbody tr:nth-child({row + 1}) td").click()
    find(page, "#x").send_keys("-1.375")
    shown = dict(zip(texts(page, "#trace dt"), texts(page, "#trace dd"), strict=True))
    expected = Focus(X).trace("-1.375", compare(X)[row].scheme)
    assert int(shown["Code"]) == expected.code
    assert shown["Shared by"] == expected.interval.replace("<=", "≤")


def test_a_click_chooses_and_a_double_click_only_resets(page):
    pointer_on(page, "#levels .nsewdrag", 100).click().perform()
    chosen = find(page, "#x").get_property("value")
    assert 0 < float(chosen) < x_range(page, "levels")[1] < 10
    page.execute_script("addEventListener('mousedown', (e) => (window.clicks = e.detail), true)")
    pointer_on(page, "#levels .nsewdrag", -100).double_click().perform()
    if page.execute_script("return window.clicks") == 1:
        pytest.skip("the machine is so busy that the driver's two clicks were too far apart")
    assert np.ptp(x_range(page, "levels")) > 60
    assert find(page, "#x").get_property("value") == chosen


def test_dragging_and_the_keys_work_the_maps(page):
    everything = x_range(page, "errors")
    drag = pointer_on(page, "#errors .nsewdrag").click_and_hold()
    drag.move_by_offset(50, 30).move_by_offset(50, 30).release().perform()
    assert x_range(page, "weights") == x_range(page, "errors") != everything
    find(page, "#maps").send_keys("0\ue015")  # and the down arrow
    assert x_range(page, "errors") == everything
    assert find(page, "#cell").text.startswith("Row 60, column 150: value 30,")


def test_an_axis_end_takes_the_number_that_is_typed(page):
    pointer_on(page, "#levels .wdrag").click().perform()
    find(page, "#levels [contenteditable]")
    page.switch_to.active_element.send_keys("-0.2\ue007")  # and Enter
    assert x_range(page, "levels")[0] == -0.2
