"""The tensor that the lab's page is tested on, and ways to work the page and read it."""

from support import normal

TITLE = "</script><img src=x onerror=console.error('ran')><b>/* DATA */</b>"
X = normal(100, 200)
X[60, 150] = 30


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


def focused(page):
    return page.evaluate("document.activeElement.id || document.activeElement.textContent")


def press_button(page, plot, label, times=1):
    for _ in range(times):
        page.locator(f"#{plot}-zoom").get_by_text(label).click()


def ticks(page, plot, axis):
    return page.locator(f"#{plot} .cartesianlayer .{axis}tick text").all_text_contents()
