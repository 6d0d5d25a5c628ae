"""`q8 lab`: its options, and what it works on."""

import itertools
import math
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from q8codec.cli import lab_report, options
from q8codec.cli.terminal import escaped, tell

if TYPE_CHECKING:
    from q8codec.codec.arrays import Array
    from q8codec.files.model import StoredModel
    from q8codec.lab.scheme import Scheme

_DEMO_OPTIONS = ("demo", "outliers", "outlier_size", "between", "seed")


def _any_given(names: Iterable[str]) -> bool:
    origin = click.get_current_context().get_parameter_source
    return any(origin(name) != ParameterSource.DEFAULT for name in names)


def _tensor(model: "StoredModel", name: str | None) -> tuple[str, "Array"]:
    tensor = model.tensors[next(iter(model.tensors)) if name is None else name]
    if tensor.type == "Q8_0":
        tell(f"note: {tensor.place} is Q8_0 already, so Q8_0 will lose nothing more")
    return tensor.name, tensor.decode()


def _demo(
    demo: str, outliers: int, outlier_size: float, between: tuple[float, float], seed: int
) -> tuple[str, "Array"]:
    from q8codec.lab import demos

    if demo == "matrix":
        return "demonstration matrix", demos.matrix(seed, outliers, outlier_size)
    if demo == "points":
        return "demonstration points", demos.points(seed, *between)
    return "demonstration cluster", demos.cluster(seed, outlier_size)


def _schemes(rows: int, bits: Any, mapping: Any, granularity: Any, **shared: Any) -> list["Scheme"]:
    from q8codec.lab.comparison import default_granularities
    from q8codec.lab.scheme import MAPPINGS, Scheme

    # A given range is the same for every group.
    granularity = granularity or (["tensor"] if shared["range"] else default_granularities(rows))
    choices = dict.fromkeys(itertools.product(bits, granularity, mapping or MAPPINGS))
    return [Scheme(bits=b, granularity=g, mapping=m, **shared) for b, g, m in choices]


@click.command()
@click.argument("source", required=False)
@click.option("--tensor", "name", metavar="NAME", help="The tensor of SOURCE to study.")
@click.option(
    "--output", "-o", type=Path, metavar="PAGE", help="Write an HTML page that works offline."
)
@click.option("--trace", metavar="VALUE", help="Print the arithmetic for this value.")
@click.option("--collisions", is_flag=True, help="Print the codes that most values share.")
@click.option(
    "--top", type=click.IntRange(1), default=20, show_default=True, help="Rows of the ranking."
)
@click.option(
    "--bits",
    type=int,
    multiple=True,
    default=[8],
    help="2 to 8, or 16. May be repeated. Default: 8.",
)
@click.option(
    "--mapping",
    type=click.Choice(["symmetric", "offset", "zero-point"]),
    multiple=True,
    help="May be repeated. Default: all.",
)
@click.option(
    "--granularity",
    type=click.Choice(["tensor", "row", "column", "block"]),
    multiple=True,
    help="May be repeated. Default: all.",
)
@click.option("--block-size", default=32, show_default=True, help="Values in a block, along a row.")
@click.option(
    "--ties",
    type=click.Choice(["even", "away", "up"]),
    default="even",
    show_default=True,
    help="Where halves go.",
)
@click.option("--signed/--unsigned", default=None, help="Default: only symmetric codes are signed.")
@click.option(
    "--clamp-zero-point/--free-zero-point", default=True, help="Default: clamped to the codes."
)
@click.option("--range", nargs=2, metavar="MIN MAX", help="Default: each group's own.")
@click.option("--percentile", type=float, help="Clip each group to this share of its values.")
@click.option("--scale-bits", default=16, show_default=True, help="What a scale costs to store.")
@click.option(
    "--demo",
    type=click.Choice(["matrix", "points", "cluster"]),
    default="matrix",
    show_default=True,
    help="The data, without SOURCE.",
)
@click.option("--outliers", default=3, show_default=True, help="How many the matrix has.")
@click.option(
    "--outlier-size", default=12.0, show_default=True, help="In the matrix or the cluster."
)
@click.option(
    "--between",
    nargs=2,
    type=float,
    default=(-2, 6),
    metavar="MIN MAX",
    help="Where the points lie. Default: -2 6.",
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    help="Of the demonstration data.",
)
@options.force
@options.as_json
def lab(
    source: str | None,
    name: str | None,
    output: Path | None,
    trace: str | None,
    collisions: bool,
    top: int,
    force: bool,
    as_json: bool,
    **choices: Any,
) -> None:
    """Compare integer schemes with Q8_0 on a tensor, or on demonstration data.

    Given a model and no --tensor, ranks its tensors by their Q8_0 error.
    """
    demo = {key: choices.pop(key) for key in _DEMO_OPTIONS}
    if source and _any_given(demo):
        raise click.UsageError("The options for demonstration data do not go with SOURCE.")
    if name is not None and not source:
        raise click.UsageError("--tensor needs SOURCE.")
    from q8codec.errors import naming
    from q8codec.files.layout import Layout
    from q8codec.files.sources import open_model
    from q8codec.lab.comparison import Comparison
    from q8codec.lab.page import page_of
    from q8codec.lab.ranking import rank_model
    from q8codec.models.plan import PlannedFile
    from q8codec.models.streamer import write_files
    from q8codec.storage.atomic import require_replaceable

    _schemes(2, **choices)  # refuses bad options before any long work
    report: dict[str, Any] = {}
    with open_model(source) if source else nullcontext() as model:
        inputs = model.files if model else []
        if output:
            require_replaceable(output, inputs, force)
        if model and name is None and len(model.tensors) != 1:
            report["ranking"] = rank_model(model)
            if not (output or trace or collisions or _any_given(choices)):
                lab_report.print_report(report, top, as_json)
                return
            name = report["ranking"][0].name  # what else was asked for is shown on the worst
        title, values = _tensor(model, name) if model else _demo(**demo)
    with naming(f"tensor {title!r}"):
        comparison = Comparison(values, _schemes(math.prod(values.shape[:-1]), **choices))
    report |= lab_report.facts(title, comparison, trace, collisions)
    if output:
        page = page_of(comparison, escaped(title))
        write_files([PlannedFile(output, [], Layout(page, [], len(page)))], inputs, force=force)
    lab_report.print_report(report, top, as_json)
    if output:
        tell(f"wrote {output}")
