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
from q8codec.lab.focus import Focus, Quantizer, quantizer_of
from q8codec.lab.ggml_types import GgmlType, mean_step
from q8codec.lab.groups import Tile
from q8codec.lab.tracing import LARGEST_Q8_0_TRACE

SHOWN_COLLISIONS = 5

_WINDOW_ROWS, _WINDOW_COLUMNS = 40, 4 * BLOCK_VALUES
_DOTS = 400
_SCHEMES_IN_FULL_DETAIL = 25  # with more, each view shrinks to keep the page's size
_CLIPPING_PERCENTILES = 99.9, 99, 95, 90
_OUTLIER_DEVIATIONS = 3
_ERROR_COLOUR_PERCENTILES = 50, 99.5  # one clamped outlier must not turn all other errors white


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
    """It takes what it needs of the matrix at once, so that the matrix may then be sorted."""

    def __init__(self, comparison: Comparison, focus: Focus) -> None:
        self.comparison, self.matrix, self.focus = comparison, comparison.matrix, focus
        detail = min(1, _SCHEMES_IN_FULL_DETAIL / len(comparison.results))
        self.dot_count = max(BLOCK_VALUES, int(_DOTS * detail))
        height = max(1, int(_WINDOW_ROWS * detail))
        self.window = _window(self.matrix.shape, self.focus.cell, height)
        self.window_values = self.matrix[self.window].astype(float)
        self._stored_windows = {type: self._stored_window(type) for type in comparison.types}

    def _stored_window(self, type: GgmlType) -> tuple[Array, Array, Array]:
        """The codes, values and steps in the window, which may cut this type's blocks."""
        (rows, columns), size = self.window, type.format.block_values
        left, right = columns.start // size * size, blocks_in_row(columns.stop, type.format) * size
        (codes, back, _), levels = type.quantize(self.matrix[rows, left:right])
        inside = np.s_[:, columns.start - left : columns.stop - left]
        return codes[inside], back[inside], mean_step(levels[inside])

    def _heat(self, quantizer: Quantizer) -> dict[str, Any]:
        x = self.window_values
        if isinstance(quantizer, GgmlType):
            codes, back, scales = self._stored_windows[quantizer]
        elif quantizer:
            grid = self.comparison.groups[quantizer].grid_over(quantizer, self.window)
            (codes, back, _), scales = grid.quantize(x), np.broadcast_to(grid.scale, x.shape)
        else:
            packed = encode(x, pad=True)
            stored, back, inside = blocks(packed), decode(packed, x.shape), np.s_[:, : x.shape[1]]
            codes = stored["codes"].reshape(len(x), -1)[inside]
            scales = stored["scale"].repeat(BLOCK_VALUES, axis=1)[inside]
        errors = abs(back - x)[back != x]
        middle, high = np.percentile(errors if errors.size else 0, _ERROR_COLOUR_PERCENTILES)
        return {
            "code": _typed(codes, "i4"),
            "back": _typed(back, "f8"),
            "scale": _typed(scales, "f8"),
            "middle_error": float(middle),
            "high_error": float(high),
        }

    def _levels(self, quantizer: Quantizer) -> dict[str, Any]:
        """What assets/trace.js needs to follow any value that is typed."""
        if isinstance(quantizer, GgmlType):
            group = self.focus.stored[quantizer]
            values, of_each = group.steps()
            steps = {"values": values.tolist(), "codes": of_each.tolist()}
            return steps | {
                "least": 0,
                "greatest": group.levels.size - 1,
                "scale": group.scale.item(),
            }
        least, greatest = self.focus.grid(quantizer).code_range
        codes = {"least": least, "greatest": greatest}
        if quantizer is None:
            return codes | {"largest": self.focus.q8_0_grid.largest, "limit": LARGEST_Q8_0_TRACE}
        grid = self.focus.exact_grid(quantizer)
        return codes | {
            "scale": _ratio(grid.scale.item()),
            "origin": _ratio(0 if grid.origin is None else grid.origin.item()),
            "zero": str(int(grid.zero.item())),
            "ties": quantizer.ties,
        }

    def _group_view(self, quantizer: Quantizer, dots: Array) -> dict[str, Any]:
        if isinstance(quantizer, GgmlType):  # its group is so small that the dots are all of it
            group = self.focus.stored[quantizer]
            scale, (codes, back, clamped) = group.scale, group.rounded
        else:
            grid = self.focus.grid(quantizer)
            scale, (codes, back, clamped) = grid.scale, grid.quantize(dots)
        figures = self.focus.figures(quantizer)
        # The dots are sorted, so those of one code are neighbours.
        _, first_of_code, code_number = np.unique(codes, return_index=True, return_inverse=True)
        height_in_stack = np.arange(1, dots.size + 1) - first_of_code[code_number]
        return {
            "scale": scale.item(),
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
            "levels": self._levels(quantizer),
        }

    def _row(self, result: Result) -> dict[str, Any]:
        scheme, quantizer = result.scheme, quantizer_of(result)
        group = self.focus.group(quantizer)
        dots = group.sample(self.dot_count)
        clipped = [
            replace(scheme, range=None, percentile=p) for p in _CLIPPING_PERCENTILES if scheme
        ]
        return vars(result) | {
            "scheme": scheme and {"mapping": scheme.mapping},
            "snr_db": result.snr_db if np.isfinite(result.snr_db) else None,
            "storage": result.storage._asdict(),
            "heat": self._heat(quantizer),
            "group": {"where": self.focus.describe(quantizer), "size": group.values.size},
            "dots": _typed(dots, "f8"),
            "by_clipping": [self._group_view(variant, dots) for variant in (quantizer, *clipped)],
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
            "notes": comparison.notes(),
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
