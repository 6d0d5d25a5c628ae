"""The lab as one HTML file that needs no network."""

import json
import re
from collections.abc import Iterable
from importlib import resources
from typing import Any

from q8codec.errors import DataError, missing_extra
from q8codec.lab.comparison import Comparison
from q8codec.lab.scheme import Scheme
from q8codec.lab.views import Views

MOST_SCHEMES = 192


def page_of(comparison: Comparison, title: str) -> bytes:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise missing_extra("the lab's page", "lab") from None
    if len(comparison.schemes) > MOST_SCHEMES:
        raise DataError(f"a page holds {MOST_SCHEMES} schemes, not {len(comparison.schemes)}")

    def asset(name: str) -> str:
        return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")

    # With every < escaped, no title can end the script element. The page sets it as text.
    data = json.dumps(Views(comparison).data(title[:1000]), allow_nan=False).replace("<", r"\u003c")
    parts = {
        "STYLE": asset("page.css"),
        "PLOTLY": get_plotlyjs(),
        "DATA": data,
        "SCRIPT": asset("page.js"),
    }
    template = asset("page.html").encode()
    return re.sub(rb"/\* ([A-Z]+) \*/", lambda slot: parts[slot[1].decode()].encode(), template)


def render_page(
    values: Any, schemes: Iterable[Scheme] | None = None, *, title: str = "Values"
) -> str:
    """The page's HTML, for a comparison of these schemes on these values."""
    return page_of(Comparison(values, schemes), title).decode()
