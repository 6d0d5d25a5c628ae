"""The data that the page draws. Every figure covers all the values that it is said to cover."""

import base64
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from q8codec.codec.arrays import Array, blocks_in_row
from q8codec.codec.decoding import blocks, decode
from q8codec.codec.encoding import encode
from q8codec.formats.q8_0.layout import BLOCK_VALUES
from q8codec.lab.comparison import Comparison, Result
from q8codec.lab.focus import Focus
from q8codec.lab.groups import Tile
from q8codec.lab.scheme import Scheme
from q8codec.lab.tracing import LARGEST_Q8_0_TRACE

SHOWN_COLLISIONS = 5

_WINDOW_ROWS, _WINDOW_COLUMNS = 40, 3 * BLOCK_VALUES
_DOTS = 400
_SCHEMES_IN_FULL_DETAIL = 25  # with more, each view shrinks to keep the page's size
_CLIPPING_PERCENTILES = 99.9, 99, 95, 90
_OUTLIER_DEVIATIONS = 3
_ERROR_COLOUR_PERCENTILE = 99.5  # one clamped outlier must not turn all other errors white


def _typed(array: Array, dtype: str) -> dict[str, str]:
    """Bytes for a JavaScript typed array: exact, and far smaller than JSON's digits."""
    return {
        "typed": dtype,
        "base64": base64.b64encode(array.astype(f"<{dtype}").tobytes()).decode(),
    }


def _ratio(number: Fraction | int) -> list[str]:
    return [str(part) for part in number.as_integer_ratio()]


def _window(shape: tuple[int, ...], cell: tuple[int, int], height: int) -> Tile:
    """The part around `cell` that the heat maps show. It cuts no Q8_0 block."""
    (rows, columns), (row, column) = shape, cell
    top = max(0, min(row - height // 2, rows - height))
    last_start = blocks_in_row(columns - _WINDOW_COLUMNS)
    left = max(0, min(column // BLOCK_VALUES - 1, last_start)) * BLOCK_VALUES
    return slice(top, min(top + height, rows)), slice(left, min(left + _WINDOW_COLUMNS, columns))


class Views:
    """Methods take a result's scheme, where None stands for Q8_0."""

    def __init__(self, comparison: Comparison, focus: Focus) -> None:
        self.comparison, self.matrix, self.focus = comparison, comparison.matrix, focus
        detail = min(1, _SCHEMES_IN_FULL_DETAIL / len(comparison.results))
        self.dot_count = max(BLOCK_VALUES, int(_DOTS * detail))
        height = max(1, int(_WINDOW_ROWS * detail))
        self.window = _window(self.matrix.shape, self.focus.cell, height)
        # A copy, since the matrix may be sorted in place before the views are drawn.
        self.window_values = self.matrix[self.window].astype(float)

    def _heat(self, scheme: Scheme | None) -> dict[str, Any]:
        x = self.window_values
        if scheme:
            grid = self.comparison.groups[scheme].grid_over(scheme, self.window)
            (codes, back, _), scales = grid.quantize(x), np.broadcast_to(grid.scale, x.shape)
        else:
            packed = encode(x, pad=True)
            stored, back, inside = blocks(packed), decode(packed, x.shape), np.s_[:, : x.shape[1]]
            codes = stored["codes"].reshape(len(x), -1)[inside]
            scales = stored["scale"].repeat(BLOCK_VALUES, axis=1)[inside]
        return {
            "code": _typed(codes, "i4"),
            "back": _typed(back, "f8"),
            "scale": _typed(scales, "f8"),
            "high_error": np.percentile(abs(back - x), _ERROR_COLOUR_PERCENTILE, method="higher"),
        }

    def _levels(self, scheme: Scheme | None) -> dict[str, Any]:
        """What assets/trace.js needs to follow any value that is typed."""
        least, greatest = self.focus.grid(scheme).code_range
        codes = {"least": least, "greatest": greatest}
        if scheme is None:
            return codes | {"largest": self.focus.q8_0_grid.largest, "limit": LARGEST_Q8_0_TRACE}
        grid = self.focus.exact_grid(scheme)
        return codes | {
            "scale": _ratio(grid.scale.item()),
            "origin": _ratio(0 if grid.origin is None else grid.origin.item()),
            "zero": str(int(grid.zero.item())),
            "ties": scheme.ties,
        }

    def _group_view(self, scheme: Scheme | None, dots: Array) -> dict[str, Any]:
        grid, figures = self.focus.grid(scheme), self.focus.figures(scheme)
        codes, back, clamped = grid.quantize(dots)
        # The dots are sorted, so those of one code are neighbours.
        height_in_stack = np.arange(1, dots.size + 1) - np.searchsorted(codes, codes)
        return {
            "scale": grid.scale.item(),
            "rmse": figures.rmse,
            "clamped": figures.clamped,
            "codes_used": len(figures.collisions),
            "collisions": [found._asdict() for found in figures.collisions[:SHOWN_COLLISIONS]],
            "dots": {
                "code": _typed(codes, "i4"),
                "back": _typed(back, "f8"),
                "stack": _typed(height_in_stack, "i2"),
                "clamped": _typed(clamped, "i1"),
            },
            "levels": self._levels(scheme),
        }

    def _row(self, result: Result) -> dict[str, Any]:
        scheme, group = result.scheme, self.focus.group(result.scheme)
        dots = group.sample(self.dot_count)
        clipped = [
            replace(scheme, range=None, percentile=p) for p in _CLIPPING_PERCENTILES if scheme
        ]
        return result._asdict() | {
            "scheme": scheme and {"mapping": scheme.mapping},
            "snr_db": result.snr_db if np.isfinite(result.snr_db) else None,
            "storage": result.storage._asdict(),
            "heat": self._heat(scheme),
            "group": {"where": self.focus.describe(scheme), "size": group.values.size},
            "dots": _typed(dots, "f8"),
            "by_clipping": [self._group_view(variant, dots) for variant in (scheme, *clipped)],
        }

    def data(self) -> dict[str, Any]:
        comparison, (rows, columns), x = self.comparison, self.window, self.window_values
        reach = _OUTLIER_DEVIATIONS * comparison.deviation
        return {
            "shape": comparison.shape,
            "matrix": self.matrix.shape,
            "mean": comparison.mean,
            "deviation": comparison.deviation,
            "saturation": reach,
            "extremes": [float(self.matrix.min()), float(self.matrix.max())],
            "largest": {"value": self.focus.largest, "cell": self.focus.cell},
            "percentiles": _CLIPPING_PERCENTILES,
            "table_is_clipped": any(s.range or s.percentile for s in comparison.schemes),
            "window": {
                "top": rows.start,
                "left": columns.start,
                "shape": x.shape,
                "values": _typed(x, "f8"),
                "outliers": np.argwhere(abs(x - comparison.mean) > (reach or np.inf)).tolist(),
            },
            "rows": [self._row(result) for result in comparison.results],
        }
