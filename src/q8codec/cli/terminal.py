"""Output. Results go to stdout and the rest to stderr; text from files cannot steer a terminal."""

import dataclasses
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from q8codec.phrases import counted

ERROR_HEADS = ("max error", "rmse", "snr dB")


def escaped(text: object) -> str:
    """Control characters, direction marks and stray bytes, spelled as Python spells them."""
    text = str(text)
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def show(*lines: object) -> None:
    print("\n".join(map(escaped, lines)), flush=True)


def show_raw(text: str) -> None:
    """To a file or a pipe, its very bytes. Only a terminal gets it escaped."""
    if sys.stdout.isatty():
        show(*text.split("\n"))
    else:
        sys.stdout.buffer.write(text.encode("utf-8", "surrogateescape"))
        sys.stdout.buffer.flush()


def tell(message: str) -> None:
    print(f"q8: {escaped(message)}", file=sys.stderr, flush=True)


def first_lines(lines: Sequence[str], most: int | None, noun: str) -> Iterator[str]:
    yield from lines[:most]
    if most and len(lines) > most:
        yield f"and {counted(len(lines) - most, f'more {noun}')}; --all lists them"


def table(rows: Iterable[Sequence[object]], align: str) -> list[str]:
    """`align` has < or > for each column. rich's tables take seconds over thousands of rows."""
    cells = [[escaped(cell) for cell in row] for row in rows]
    # One very long name should not widen every row.
    widths = [min(max(map(len, column)), 80) for column in zip(*cells, strict=True)]
    template = "  ".join(f"{{:{side}{width}}}" for side, width in zip(align, widths, strict=False))
    return [template.format(*row).rstrip() for row in cells]


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None  # JSON has no infinity
    if isinstance(value, str | int | None):
        return value
    if dataclasses.is_dataclass(value):
        value = {key: item for key, item in vars(value).items() if not key.startswith("_")}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else [_plain(item) for item in value]


def show_json(value: object) -> None:
    import json

    print(json.dumps(_plain(value)), flush=True)


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def error_cells(figures: Any) -> list[str]:
    """The cells under ERROR_HEADS."""
    return [f"{figures.max_error:.3g}", f"{figures.rmse:.3g}", f"{figures.snr_db:.1f}"]


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    with progress.Progress(label, *columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
