"""Every number that the page draws. The page itself computes none."""

import base64
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.formats.q8_0.layout import BLOCK_VALUES
from q8codec.lab.comparison import Comparison, Result
from q8codec.lab.focus import Q8_0_GROUPS, Focus
from q8codec.lab.grid import Grid
from q8codec.lab.groups import Groups, Tile
from q8codec.lab.quantizer import collisions
from q8codec.lab.scheme import Scheme
from q8codec.lab.tracing import Steps, q8_0_steps, steps_on

_WINDOW = 40, 96
_DOTS = 400
_PROBES = 1000
_SAMPLE = 1 << 16
_ROWS_IN_FULL = 25  # with more schemes, each view shrinks to keep the page's size
_CLIPS = (99.9, 99, 95, 90)
_COLLISIONS = 6
_SATURATION = 3  # standard deviations


def _typed(array: Array, dtype: str) -> dict[str, str]:
    """Bytes for a JavaScript typed array: exact, and far smaller than JSON's digits."""
    with np.errstate(over="ignore"):
        data = np.asarray(array).astype(f"<{dtype}").tobytes()
    return {"typed": dtype, "base64": base64.b64encode(data).decode()}


def _sample(group: Array, size: int) -> Array:
    """Seeded, and always with the two extremes, which set the scale."""
    if group.size <= size:
        return group.astype(float).ravel()
    chosen = np.random.default_rng(0).choice(group.size, size, replace=False)
    extremes = np.unique([group.argmin(), group.argmax()])
    order = np.append(extremes, chosen[~np.isin(chosen, extremes)])[:size]
    return np.asarray(group.flat[order], float)


class Views:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.matrix, self.focus = comparison, comparison.matrix, Focus(comparison)
        self.share = min(1, _ROWS_IN_FULL / len(comparison.results))
        height = max(1, int(_WINDOW[0] * self.share))
        (rows, columns), (row, column), width = self.matrix.shape, self.focus.cell, _WINDOW[1]
        top = max(0, min(row - height // 2, rows - height))
        left = max(0, min(column // BLOCK_VALUES - 1, -(-(columns - width) // BLOCK_VALUES)))
        left *= BLOCK_VALUES
        self.window: Tile = (
            slice(top, min(top + height, rows)),
            slice(left, min(left + width, columns)),
        )
        self._samples: dict[str, Array] = {}

    def _heat(self, scheme: Scheme | None) -> dict[str, Any]:
        x = self.matrix[self.window].astype(float)
        if scheme:
            steps = steps_on(self.comparison.groups[scheme].grid_over(scheme, self.window), x)
        else:
            whole = slice(0, x.shape[0]), slice(0, x.shape[1])
            scale = Groups(x, Q8_0_GROUPS).grid_over(Q8_0_GROUPS, whole).scale
            steps = q8_0_steps(scale * Q8_0_GROUPS.code_range[1], x)
        return {
            "code": _typed(steps.code, "i4"),
            "back": _typed(steps.back, "f8"),
            "error": _typed(steps.error, "f4"),
            "scale": _typed(steps.scale, "f4"),
        }

    def _focus_grid(self, scheme: Scheme) -> Grid:
        return self.comparison.groups[scheme].grid_over(scheme, self.focus.tile(scheme))

    def _tracer(
        self, scheme: Scheme | None, clip: float | None, sample: Array
    ) -> Callable[[Array], Steps]:
        if scheme is None:
            return partial(q8_0_steps, float(abs(sample).max()))
        if clip is None:
            grid = self._focus_grid(scheme)
        else:
            clipped = replace(scheme, granularity="tensor", range=None, percentile=clip)
            grid = Groups(sample[None], clipped).grid(clipped)
        return partial(steps_on, grid.map(np.ravel))

    def _collapse(
        self, scheme: Scheme | None, clip: float | None, sample: Array, dots: Array
    ) -> Any:
        tracer = self._tracer(scheme, clip, sample)
        measured, steps = tracer(sample if scheme else dots), tracer(dots)
        # The dots are sorted, so those of one code are neighbours.
        stack = np.arange(dots.size) - np.searchsorted(steps.code, steps.code)
        return {
            "percentile": clip,
            "rmse": float(np.sqrt(np.mean(measured.error**2))),
            "clamped_share": float(np.mean(measured.raw_code != measured.code)),
            "scale": float(steps.scale[0]),
            "codes_used": len(np.unique(steps.code)),
            "code": _typed(steps.code, "i4"),
            "back": _typed(steps.back, "f4"),
            "stack": _typed(stack + 1, "i2"),
            "clamped": _typed(steps.raw_code != steps.code, "i1"),
            "collisions": [
                c._asdict() for c in collisions(dots, steps.code)[:_COLLISIONS] if c.distinct > 1
            ],
        }

    def _levels(self, scheme: Scheme | None, sample: Array) -> dict[str, Any]:
        if scheme:
            low, high = self._focus_grid(scheme).back(np.array(scheme.code_range)).ravel()
            margin = (high - low) * 0.06  # to show the clamping
        else:
            high, margin = float(abs(sample).max()), 0
            low = -high
        probes = np.linspace(low - margin, high + margin, max(3, int(_PROBES * self.share)))
        steps = self._tracer(scheme, None, sample)(probes)
        return {name: _typed(array, "f4") for name, array in steps._asdict().items()}

    def _row(self, result: Result) -> dict[str, Any]:
        scheme, where = result.scheme, self.focus.describe(result.scheme)
        group = self.focus.values(scheme)
        if where not in self._samples:
            self._samples[where] = _sample(group, _SAMPLE)
        sample = self._samples[where]
        dots = np.sort(_sample(sample, max(BLOCK_VALUES, int(_DOTS * self.share))))
        clips = (None, *_CLIPS) if scheme else (None,)
        return {
            "name": result.name,
            "mapping": scheme and scheme.mapping,
            "has_own_clipping": bool(scheme and (scheme.range or scheme.percentile)),
            "max_error": result.max_error,
            "rmse": result.rmse,
            "snr_db": result.snr_db if np.isfinite(result.snr_db) else None,
            "clamped_share": result.clamped / self.matrix.size,
            "storage": result.storage._asdict(),
            "heat": self._heat(scheme),
            "group": {"where": where, "size": group.size, "sampled": sample.size},
            "dots": _typed(dots, "f8"),
            "collapse": [self._collapse(scheme, clip, sample, dots) for clip in clips],
            "levels": self._levels(scheme, sample),
        }

    def data(self, title: str) -> dict[str, Any]:
        comparison, (rows, columns), x = self.comparison, self.window, self.matrix[self.window]
        reach = _SATURATION * comparison.deviation
        return {
            "title": title,
            "shape": comparison.shape,
            "matrix": self.matrix.shape,
            "mean": comparison.mean,
            "deviation": comparison.deviation,
            "saturation": reach,
            "largest": {"value": float(self.matrix[self.focus.cell]), "cell": self.focus.cell},
            "window": {
                "top": rows.start,
                "left": columns.start,
                "shape": x.shape,
                "values": _typed(x, "f8"),
                "outliers": np.argwhere(abs(x.astype(float) - comparison.mean) > reach).tolist()
                if reach
                else [],
            },
            "rows": [self._row(result) for result in comparison.results],
        }
