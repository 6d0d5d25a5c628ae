"""The page's controls: each does one thing, the picture agrees, and a phone reaches them all."""

import numpy as np
import pytest

from lab_page import X, axis_range, listed, point, press_button
from q8codec.lab import compare, render_page
from q8codec.lab.focus import Focus
from q8codec.lab.ggml_types import TYPES
from support import normal

pytestmark = pytest.mark.browser


def middle(page, plot):
    return point(page, plot, *(np.mean(axis_range(page, plot, a)) for a in ("xaxis", "yaxis")))


def test_a_double_click_resets_the_zoom_and_keeps_what_was_chosen(page):
    page.fill("#x", "7.5")
    press_button(page, "levels", "Right", 2)
    page.mouse.dblclick(*middle(page, "levels"))
    page.mouse.move(0, 0)
    assert np.ptp(axis_range(page, "levels")) > 60
    assert page.input_value("#x") == "7.5"
    page.wait_for_function("() => byId('trace').querySelector('dd').textContent === '7.5'")

    everything = axis_range(page, "errors")
    page.mouse.click(*point(page, "errors", 140, 55))
    press_button(page, "maps", "Zoom in", 2)
    page.mouse.dblclick(*point(page, "errors", 150, 57))
    assert axis_range(page, "errors") == everything
    assert page.inner_text("#cell").startswith("Row 55, column 140:")


def test_q8_0s_staircase_stretches_to_a_value_beyond_its_block(page):
    page.select_option("#chosen", label="Q8_0")
    page.fill("#x", "-60")
    press_button(page, "levels", "Show all")
    press_button(page, "levels", "Zoom out")
    stairs = page.locator("#levels").evaluate("plot => plot.data[0].x")
    step = float(listed(page, "trace")["Step s"])
    assert [stairs[0], stairs[-1]] == pytest.approx([-60, 60])
    assert np.diff(stairs[1:-1]) == pytest.approx(step, rel=1e-3)
    assert f"the step grows from 0.2362 to {step}" in page.inner_text("#levels-note")
    page.mouse.move(*point(page, "levels", 20, 0))
    page.wait_for_function("() => byId('trace').querySelector('dd').textContent !== '-60'")
    assert float(listed(page, "trace")["Step s"]) == step
    page.fill("#x", "3")
    assert "grows" not in page.inner_text("#levels-note")


def test_a_value_beyond_a_types_levels_is_called_clamped(visit):
    x = normal(2, 256)
    page, focus = visit(render_page(x, [], types=TYPES)), Focus(x, TYPES.values())
    page.select_option("#chosen", label="Q4_K")
    for value, label in [("0", "Code"), ("-20", "Code, clamped"), ("20", "Code, clamped")]:
        page.fill("#x", value)
        assert label in listed(page, "trace")
    typed = [f"{value:.3f}" for value in np.linspace(-6, 6, 101)]
    script = """typed => data.rows.slice(0, -1).map((row) =>
        typed.map((text) => trace(row.by_clipping[0].levels, text).rawCode))"""
    expected = [[focus.trace(text, type).raw_code for text in typed] for type in TYPES.values()]
    assert page.evaluate(script, typed) == expected


def test_the_page_says_why_types_are_missing(q8, visit):
    np.save("x.npy", normal(4, 576))
    q8("lab", "x.npy", "-o", "lab.html")
    assert "Q4_K, Q6_K: rows of 576 values" in visit().inner_text("#left-out")


@pytest.mark.parametrize("plot", ["collapse", "levels"])
def test_an_axis_end_takes_the_number_that_is_typed(page, plot):
    for end, number in [(0, "-0.2"), (1, "0.05")]:
        page.wait_for_timeout(600)  # Plotly takes any two clicks in quick succession for a double
        page.locator(f"#{plot} .xy .{'we'[end]}drag").click()
        page.locator(f"#{plot} [contenteditable]").wait_for()
        page.keyboard.type(f"{number}\n")
        page.wait_for_function(f"() => byId('{plot}').layout.xaxis.range[{end}] === {number}")
    assert axis_range(page, plot) == [-0.2, 0.05]


def test_the_table_sorts_and_space_chooses_a_row(page):
    def names():
        return page.locator("#schemes td:first-child").all_inner_texts()

    results, heading = compare(X), page.get_by_role("button", name="RMSE")
    for order in (lambda r: r.rmse, lambda r: -r.rmse, results.index):
        heading.click()
        assert names() == [result.name for result in sorted(results, key=order)]
    heading.press("Enter")
    assert page.inner_text("th[aria-sort=ascending]") == "RMSE"
    page.locator("#schemes tbody tr").nth(1).press("Space")
    assert page.input_value("#chosen") == names()[1]
    assert page.inner_text("tr[aria-selected=true]").startswith(names()[1])


def is_in_sight(page, selector):
    """All of it is on the screen, and nothing covers its middle."""
    return page.locator(selector).evaluate("""(node) => {
        const { left, top, right, bottom } = node.getBoundingClientRect();
        const uppermost = document.elementFromPoint((left + right) / 2, (top + bottom) / 2);
        const fits = left >= 0 && top >= 0 && right <= innerWidth && bottom <= innerHeight + 1;
        return fits && node.contains(uppermost);
    }""")


@pytest.mark.parametrize("width", [320, 390])
def test_everything_is_in_reach_on_a_phone(page, width):
    page.set_viewport_size({"width": width, "height": 660})
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    page.select_option("#chosen", label="8-bit zero-point per block of 32")
    page.focus("#clip")
    for key in ("Tab", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    assert page.inner_text("#cell").startswith("Row 61, column 150")
    assert is_in_sight(page, "#cell")

    press_button(page, "maps", "Zoom in", 2)
    for label, axis, distance in [("Left", "xaxis", -7), ("Down", "yaxis", 3)]:
        before = axis_range(page, "errors", axis)
        press_button(page, "maps", label)
        assert axis_range(page, "errors", axis) == [end + distance for end in before]

    frame, bits = (page.locator(s).first.bounding_box() for s in (".scroll", "td:nth-child(4)"))
    assert bits["x"] + bits["width"] <= frame["x"] + frame["width"]
    assert page.locator("#chosen").evaluate("""(select) => {
        const ruler = select.cloneNode();
        ruler.append(select.selectedOptions[0].cloneNode(true));
        ruler.style.position = "absolute";
        return select.parentNode.appendChild(ruler).offsetWidth <= select.offsetWidth;
    }""")
    cut = page.evaluate("""() => [...document.querySelectorAll(".main-svg text")].filter((text) => {
        const [inner, outer] = [text, text.ownerSVGElement].map((e) => e.getBoundingClientRect());
        return inner.width && (inner.left < outer.left - 1 || inner.right > outer.right + 1);
    }).map((text) => text.textContent)""")
    assert cut == []
