"""The page, in headless Chromium with no network."""

import itertools
import re

import numpy as np
import pytest

from lab_page import TITLE, X, axis_range, drag, focused, listed, point, press_button, ticks
from q8codec import blocks, decode, encode
from q8codec.lab import Scheme, apply, compare, render_page
from q8codec.lab.focus import Focus
from q8codec.lab.ggml_types import TYPES
from support import normal

pytestmark = pytest.mark.browser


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
    page.locator("#trace dd").get_by_text("-9", exact=True).first.wait_for()
    assert listed(page, "trace")["Code"] == "-9"
    box = page.locator("#levels .rangeslider-slidebox").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    drag(page, (x, y), (x + 200, y))
    assert axis_range(page, "levels", "yaxis")[0] > 30


def test_the_table_has_the_commands_digits(q8, visit):
    np.save("x.npy", normal(16, 128))  # 8.125 bits per row: a tie, which JavaScript would round up
    lines = q8("lab", "x.npy", "--percentile", 99, "-o", "lab.html").out.splitlines()[2:]
    rows = visit().locator("#schemes tbody tr").all_inner_texts()
    assert len(rows) == len(lines) == 15
    for row, line in zip(rows, lines, strict=True):
        name, rmse, _, bits, largest, snr, clamped, ratio = re.split(r"\s*?\t", row)
        *printed, _, _, printed_ratio = line.removeprefix(name).split()
        shown = largest, rmse, snr, clamped.split()[0], bits
        assert list(map(float, shown)) == list(map(float, printed))
        assert ratio[:-1] == printed_ratio[:-1]


def test_clipping_and_collisions_are_the_commands_for_a_large_tensor(q8, visit):
    x = normal(2048, 2048) * 0.02
    x[5, 7] = 2
    np.save("x.npy", x)
    options = "lab", "x.npy", "--mapping", "symmetric", "--granularity", "tensor"
    q8(*options, "-o", "lab.html")
    report = q8(*options, "--percentile", 99.9, "--collisions", "--trace", 0, "--json").json
    page, result = visit(), report["results"][0]
    page.select_option("#clip", label="keep 99.9%")
    facts = listed(page, "clip-facts")
    assert facts["RMSE in this group"] == f"{result['rmse']:.3g}"
    assert result["rmse"] == pytest.approx(0.00098, rel=0.02)
    assert facts["Clamped"].split()[0] == f"{result['clamped']:,}"
    assert facts["Step"] == f"{report['traces'][0]['trace']['scale']:.4g}"
    assert listed(page, "collisions") == {
        f"Code {found['code']}": f"{found['distinct']:,} distinct values"
        for found in report["collisions"][0]["largest"]
    }


def test_the_page_opens_on_the_traced_value_and_takes_another(q8, visit):
    options = "--bits 4 --mapping zero-point --ties up --range -0.15 0.15 --trace 0.053 -o lab.html"
    q8("lab", *options.split())
    page = visit()
    steps = list(listed(page, "trace").values())
    assert steps == ["0.053", "0.02", "2.65", "3", "11", "11", "0.06", "+0.007", "0.05 ≤ x < 0.07"]
    page.fill("#x", "0.07")
    assert listed(page, "trace")["Code"] == "12"
    page.fill("#x", "0,5")
    assert (listed(page, "trace"), page.inner_text("#x-problem")[:14]) == ({}, "Type a decimal")


@pytest.mark.parametrize("size", [1, 1e-4, 0])
def test_the_pages_traces_equal_pythons(visit, size):
    x = np.linspace(-12.7, 12.7, 64).reshape(2, 32) * size
    schemes = [
        *(Scheme(ties=ties) for ties in ("even", "away", "up")),
        Scheme(mapping="offset", granularity="row", bits=16, signed=True),
        Scheme(mapping="zero-point", granularity="row", clamp_zero_point=False, percentile=90),
        Scheme(mapping="zero-point", bits=4, ties="up", range=(-0.15, 0.15)),
    ]
    typed = ["0", "0.25", "-0.25", ".35", "-12.7", "12.75", "1e3", "-5E-7", "+0.05", "8321039"]
    typed += [f"{value:.5g}" for value in normal(40) * 8 * size]
    script = """typed => data.rows.map((row) => typed.map((text) => Object.fromEntries(
        Object.entries(trace(row.by_clipping[0].levels, text)).map(([name, step]) =>
            [name.replace(/[A-Z]/, (c) => "_" + c.toLowerCase()), Number(step)]))))"""
    focus = Focus(x)
    expected = [[focus.trace(text, s)._asdict() for text in typed] for s in [*schemes, None]]
    assert visit(render_page(x, schemes)).evaluate(script, typed) == expected


def test_the_whole_page_works_by_keyboard(page):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    page.evaluate("""() => { window.cancelled = [];
        addEventListener("keydown", (e) => e.defaultPrevented && cancelled.push(e.key)) }""")
    press(*["Tab"] * 9, "ArrowDown", "PageUp", "Control+c")
    assert page.evaluate("cancelled") == []
    press("Enter")
    assert page.input_value("#chosen") == "8-bit offset per tensor"
    press(*["Tab"] * 12, "ArrowDown", "Tab", "ArrowDown")
    assert page.input_value("#chosen") == "8-bit zero-point per tensor"
    assert "keep 99.9%" in page.inner_text("#levels-note")
    press("Tab", "ArrowLeft", "ArrowDown")
    assert f"Row 61, column 150: value {X[61, 150]:.9g}" in page.inner_text("#cell")
    everything = axis_range(page, "collapse")
    press(*["Tab"] * 8, "+", "ArrowRight")
    low, high = axis_range(page, "collapse")
    assert high - low == pytest.approx(np.ptp(everything) / 2)
    assert low == pytest.approx(everything[0] + (high - low) / 5)
    press("Tab", "Tab", "Tab", "Enter")
    assert (focused(page), axis_range(page, "collapse")) == ("Show all", everything)
    press("Tab", "Tab", "Tab", "0")
    assert np.ptp(axis_range(page, "levels", "yaxis")) > 255
    press(*["Tab"] * 6, "2")
    assert listed(page, "trace")["Value x"] == "2"


def test_plots_refit_when_the_window_changes(page):
    page.locator("#schemes tbody tr").nth(4).click()
    fit = """() => [...document.querySelectorAll(".js-plotly-plot")].every((plot) => {
        const [box, svg] = [plot, plot.querySelector("svg")].map((e) => e.getBoundingClientRect());
        return box.height > 200 && ["width", "height"].every((s) => Math.abs(box[s] - svg[s]) < 2);
    })"""
    for width in (700, 1100):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function(fit)


def test_name_error_and_bits_show_together_in_a_narrow_window(visit):
    schemes = [Scheme(mapping="zero-point", granularity="block", percentile=99.9, ties="away")]
    page = visit(render_page(X, schemes))
    for width in (400, 520, 768):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
        frame, cells = page.locator(".scroll").bounding_box(), page.locator("#schemes td")
        for cell in map(cells.nth, (0, 1, 3)):
            box = cell.bounding_box()
            assert box["x"] + box["width"] <= frame["x"] + frame["width"]
            assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    assert page.locator("#schemes th").nth(3).inner_text() == "Bits per weight"


def test_controls_and_plots_agree_after_back(page):
    def seen():
        controls = [page.input_value(f"#{name}") for name in ("chosen", "clip", "x")]
        row = page.inner_text("tr[aria-selected=true]")
        return controls, row, listed(page, "clip-facts"), listed(page, "trace")

    page.select_option("#chosen", label="8-bit offset per row")
    page.select_option("#clip", label="keep 95%")
    page.fill("#x", "0.5")
    before = seen()
    page.goto("about:blank")
    page.go_back()
    assert seen() == before


def test_a_double_click_shows_the_levels_of_this_scheme(visit):
    x = 1 + normal(8, 64, dtype="f8") / 1000
    page = visit(render_page(x))
    page.select_option("#chosen", label="8-bit offset per tensor")
    page.mouse.dblclick(*point(page, "levels", 1, np.mean(axis_range(page, "levels", "yaxis"))))
    page.wait_for_function("() => byId('levels').layout.yaxis.range[1] > 255")
    assert axis_range(page, "levels") == pytest.approx([x.min(), x.max()], abs=np.ptp(x) / 10)
    assert axis_range(page, "levels", "yaxis") == pytest.approx([0, 255], abs=12)


def test_schemes_compare_at_a_glance(page):
    def colours():
        return page.locator("#errors").evaluate("plot => [plot.data[0].zmin, plot.data[0].zmax]")

    first_colours, first_axis = colours(), axis_range(page, "collapse")
    page.select_option("#clip", label="keep 90%")
    for name in ("Q8_0", "8-bit symmetric per row"):
        page.select_option("#chosen", label=name)
        assert colours() == first_colours
        assert axis_range(page, "collapse") == pytest.approx(first_axis, abs=0.3)
    assert page.input_value("#clip") == "keep 90%"
    assert "row 60, clipped to keep 90%" in page.inner_text("#levels-note")
    step = apply(X[60], Scheme(percentile=90)).scales.item()
    assert listed(page, "trace")["Step s"] == f"{step:.4g}"
    assert np.ptp(axis_range(page, "levels")) == pytest.approx(28 * step)


@pytest.mark.parametrize("x", [np.zeros((2, 40)), np.ones(1), normal(32, dtype="f8") * 1e-170])
def test_degenerate_tensors_draw_in_every_scheme(visit, x):
    schemes = [Scheme(), Scheme(mapping="offset"), Scheme(bits=16)]
    types = [] if x.shape[-1] % 32 else ["Q4_0", "Q4_1"]
    page = visit(render_page(x, schemes, types=types))
    for index, result in enumerate(compare(x, schemes, types=types)):
        page.select_option("#chosen", index=index)
        assert float(listed(page, "clip-facts")["RMSE in this group"]) == float(
            f"{result.rmse:.3g}"
        )
        assert "Back" in listed(page, "trace")


def test_zooming_in_closes_on_the_data_and_on_the_traced_value(q8, visit):
    q8("lab", "--demo", "cluster", "--trace", 11, "-o", "lab.html")
    page = visit()
    press_button(page, "collapse", "Zoom in", 4)
    low, high = axis_range(page, "collapse")
    assert -1 < low < -0.3 < 0.3 < high < 1
    press_button(page, "collapse", "Right", 10)  # where there is nothing
    press_button(page, "collapse", "Zoom in")
    low, high = axis_range(page, "collapse")
    assert any(low < dot < high for dot in page.evaluate("chosenRow().dots"))
    press_button(page, "levels", "Show all")
    press_button(page, "levels", "Zoom in", 6)
    low, high = axis_range(page, "levels")
    assert 10.5 < low < 11 < high < 11.5


def test_a_plot_that_is_clicked_or_dragged_gets_the_keys(page):
    for distance, plot in itertools.product([0, 80], ["errors", "collapse", "levels"]):
        page.focus("#clip")
        x, y = point(page, plot, *(np.mean(axis_range(page, plot, a)) for a in ("xaxis", "yaxis")))
        drag(page, (x, y), (x + distance, y + distance))
        page.keyboard.press("ArrowRight")
        assert focused(page) == ("maps" if plot == "errors" else plot)
        assert page.input_value("#clip") == "none"


def test_axes_that_count_name_each_number_once(visit):
    page = visit(render_page(normal(2, 3)))
    press_button(page, "levels", "Zoom in", 4)
    codes = [int(tick.replace("\N{MINUS SIGN}", "-")) for tick in ticks(page, "levels", "y")]
    assert set(np.diff(codes)) == {1}
    assert ticks(page, "errors", "x") == ["0", "1", "2"]
    assert sorted(ticks(page, "weights", "y")) == ["0", "1"]


@pytest.mark.parametrize("device", ["mouse", "touchscreen"])
def test_a_click_or_a_tap_traces_that_value(page, device):
    press = page.mouse.click if device == "mouse" else page.touchscreen.tap
    before = axis_range(page, "levels")
    for code in (-9, 5):
        press(*point(page, "levels", code * 30 / 127, 0))
        page.wait_for_timeout(400)  # or two would be a double click
        assert listed(page, "trace")["Code"] == str(code)
        assert listed(page, "trace")["Value x"] == page.input_value("#x")
    assert axis_range(page, "levels") == before
    press(*point(page, "weights", 140, 55))
    page.get_by_text("Row 55, column 140: value").wait_for()


def test_a_swipe_over_a_plot_scrolls_the_page(page):
    for plot in ("levels", "collapse", "weights"):
        ranges = [axis_range(page, plot, axis) for axis in ("xaxis", "yaxis")]
        (x, y), top = point(page, plot, *np.mean(ranges, axis=1)), page.evaluate("scrollY")
        send = page.context.new_cdp_session(page).send
        for step, kind in enumerate(["touchStart", *["touchMove"] * 8, "touchEnd"]):
            fingers = [] if kind == "touchEnd" else [{"x": x + 5 * step, "y": y + 12 * step}]
            send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
        page.wait_for_function("top => scrollY < top - 40", arg=top, timeout=5000)
        page.wait_for_timeout(400)  # for the page to come to rest
        assert [axis_range(page, plot, axis) for axis in ("xaxis", "yaxis")] == ranges


def test_the_maps_zoom_together(page):
    def area():
        weights, errors = (
            [axis_range(page, plot, axis) for axis in ("xaxis", "yaxis")]
            for plot in ("weights", "errors")
        )
        assert weights == errors
        return errors

    everything = area()
    drag(page, point(page, "errors", 109.5, 49.5), point(page, "errors", 139.5, 69.5))
    page.select_option("#chosen", label="Q8_0")
    assert area() == [[109.5, 139.5], [69.5, 49.5]]
    press_button(page, "maps", "Show all")
    assert area() == everything
    press_button(page, "maps", "Zoom in", 8)
    assert area() == [[149.5, 150.5], [60.5, 59.5]]  # the largest magnitude
    page.mouse.dblclick(*point(page, "weights", 150, 60))
    page.wait_for_timeout(400)
    assert area() == everything


def test_a_value_beyond_the_levels_has_its_dot(page):
    for row, value in itertools.product([0, 12], [-500, 31]):
        page.select_option("#chosen", index=row)
        page.fill("#x", str(value))
        for _ in range(2):
            low, high = axis_range(page, "levels")
            bottom, top = axis_range(page, "levels", "yaxis")
            assert low < value < high
            assert bottom < np.sign(value) * 127 < top
            press_button(page, "levels", "Show all")


def test_a_fine_schemes_errors_show_beside_a_coarse_ones(visit):
    page = visit(render_page(X, [Scheme(bits=4), Scheme(granularity="block")]))
    script = (
        """({ data: [{ z, zmin, zmax }] }) => z.flat().map((e) => (e - zmin) / (zmax - zmin))"""
    )
    coarse = np.median(page.locator("#errors").evaluate(script))
    page.select_option("#chosen", index=1)
    assert 0.15 < np.median(page.locator("#errors").evaluate(script)) < coarse - 0.3


def test_the_maps_show_all_of_the_cluster(q8, visit):
    q8("lab", "--demo", "cluster", "-o", "lab.html")
    assert axis_range(visit(), "weights") == [-0.5, 99.5]


def test_the_ggml_types_show_what_the_codec_stores(visit):
    x = normal(3, 512)
    x[1, 270] = 9  # the window then cuts two blocks of 256
    page, focus = visit(render_page(x, [], types=TYPES)), Focus(x, TYPES.values())
    for name, type in TYPES.items():
        page.select_option("#chosen", label=name)
        page.mouse.click(*point(page, "errors", 250, 2))
        assert f"back {decode(encode(x, type=name))[2, 250]:.9g}" in page.inner_text("#cell")
        for value in ("-20", "0.7", "9"):
            page.fill("#x", value)
            shown, steps = listed(page, "trace"), focus.trace(value, type)
            label = "Code" if steps.raw_code == steps.code else "Code, clamped"
            assert int(shown[label]) == steps.code
            assert float(shown["Back"]) == pytest.approx(steps.back, rel=1e-5)
            assert shown["Shared by"] == steps.interval.replace("<=", "≤").replace("inf", "∞")
