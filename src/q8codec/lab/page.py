"""The lab as one HTML file that needs no network."""

import json
import re
from collections.abc import Iterable
from decimal import Decimal
from importlib import resources

from q8codec.codec.array_types import Values
from q8codec.errors import DataError, missing_extra
from q8codec.lab.comparison import Comparison
from q8codec.lab.focus import Focus
from q8codec.lab.inputs import as_decimal
from q8codec.lab.scheme import Scheme
from q8codec.lab.views import Views

MOST_SCHEMES = 192

_LONGEST_TITLE = 1000
_SCRIPTS = "text", "trace", "plots", "table", "heat", "collapse", "levels", "page"


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def page_of(views: Views, title: str, trace: float | str | Decimal | None) -> bytes:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise missing_extra("the lab's page", "lab") from None
    if (count := len(views.comparison.schemes)) > MOST_SCHEMES:
        raise DataError(f"a page holds at most {MOST_SCHEMES} schemes, not {count}")
    traced = "" if trace is None else str(as_decimal(trace, "the value to trace"))
    data = views.data() | {"title": title[:_LONGEST_TITLE], "trace": traced}
    parts = {
        "STYLE": _asset("page.css"),
        "PLOTLY": get_plotlyjs(),
        # With every < escaped, no title can end the script element. The page sets it as text.
        "DATA": json.dumps(data, allow_nan=False).replace("<", r"\u003c"),
        "SCRIPT": "\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
    }
    template = _asset("page.html").encode()
    return re.sub(rb"/\* ([A-Z]+) \*/", lambda slot: parts[slot[1].decode()].encode(), template)


def render_page(
    values: Values,
    schemes: Iterable[Scheme] | None = None,
    *,
    types: Iterable[str] = (),
    title: str = "Values",
    trace: float | str | Decimal | None = None,
) -> str:
    """Make the page that `q8 lab -o` writes. It needs the `lab` extra.

    Args:
        values: Real numbers of any shape, as for `compare`.
        schemes: Up to 192 schemes to show beside Q8_0. By default, those of `default_schemes`.
        types: More GGML types to show, as for `compare`.
        title: The page's heading, as plain text.
        trace: The value that the staircase opens on. By default, the middle value of a group.

    Returns:
        HTML that works offline. Save it as UTF-8.

    Raises:
        DataError: `compare` refuses the values, the schemes are too many, or `trace` is no number.
        Q8Error: Plotly is not installed.

    Example:
        >>> q8codec.lab.render_page(np.eye(32), title="Identity")[:15]
        '<!doctype html>'
    """
    comparison = Comparison(values, schemes, types)
    return page_of(
        Views(comparison, Focus(comparison.matrix, comparison.types)), title, trace
    ).decode()
