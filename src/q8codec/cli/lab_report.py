"""What `q8 lab` prints."""

import math
from collections.abc import Iterator
from typing import Any

from q8codec.cli.terminal import (
    ERROR_HEADS,
    error_cells,
    shape_text,
    show,
    show_json,
    size_text,
    table,
)
from q8codec.phrases import counted


def _ranking(ranking: list[Any], top: int) -> Iterator[str]:
    shown = f"{min(top, len(ranking))} of {counted(len(ranking), 'tensor')}"
    yield f"{shown}, the lowest SNR in Q8_0 first; study one with --tensor"
    rows = [[t.name, shape_text(t.shape), *error_cells(t)] for t in ranking[:top]]
    yield from table([["tensor", "shape", *ERROR_HEADS], *rows], "<>>>>")


def _results(report: dict[str, Any]) -> Iterator[str]:
    shape = report["shape"]
    yield f"{report['tensor']}: {shape_text(shape)}, {counted(math.prod(shape), 'value')}"
    rows = [["scheme", *ERROR_HEADS, "clamped", "bits/weight", "size", "vs f32"]]
    for result in report["results"]:
        cost = result.storage
        sizes = f"{cost.bits_per_weight:.2f}", size_text(cost.total_bytes), f"{cost.ratio:.2f}x"
        rows.append([result.name, *error_cells(result), f"{result.clamped:,}", *sizes])
    yield from table(rows, "<>>>>>>>")


def _traces(traces: list[dict[str, Any]], results: list[Any]) -> Iterator[str]:
    yield f"x = {traces[0]['trace'].value!r}, in each scheme's group with the largest magnitude"
    rows = [["scheme", "step s", "x/s", "offset", "z", "raw", "code", "back", "error", "shared by"]]
    for entry in traces:
        t = entry["trace"]
        codes = t.offset, t.zero, t.raw_code, t.code
        outcome = f"{t.back:.{t.digits}g}", f"{t.error:+.3g}", t.interval
        rows.append([entry["name"], f"{t.scale:.4g}", f"{t.position:.6g}", *codes, *outcome])
    yield from table(rows, "<>>>>>>>><")
    if any("offset" in entry["name"] for entry in traces):
        yield "under the offset mapping, x/s stands for (x - min)/s"
    if sum(result.scheme is None for result in results) > 1:
        yield (
            "in GGML's other types, x goes to the nearest stored level, and x/s is its place among"
            " the codes"
        )


def _collisions(entries: list[dict[str, Any]]) -> Iterator[str]:
    rows = [
        [e["name"], e["group"], ", ".join(f"{c.distinct:,} on code {c.code}" for c in e["largest"])]
        for e in entries
    ]
    yield from table([["scheme", "group", "distinct values that share a code"], *rows], "<<<")


def print_report(report: dict[str, Any], top: int, as_json: bool) -> None:
    if as_json:
        show_json(report)
        return
    sections = {
        "ranking": lambda: _ranking(report["ranking"], top),
        "results": lambda: _results(report),
        "traces": lambda: _traces(report["traces"], report["results"]),
        "collisions": lambda: _collisions(report["collisions"]),
    }
    lines = [line for key in sections if key in report for line in ("", *sections[key]())]
    show(*lines[1:])
