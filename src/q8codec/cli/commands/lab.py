"""`q8 lab`: its options, and what it works on."""

import itertools
import math
from collections.abc import Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from q8codec.cli import lab_report, options
from q8codec.cli.terminal import escaped, tell
from q8codec.phrases import counted

if TYPE_CHECKING:
    from q8codec.codec.arrays import Array
    from q8codec.files.tensor import StoredTensor
    from q8codec.lab.scheme import Scheme

_DEMO_OPTIONS = ("demo", "outliers", "outlier_size", "between", "seed")


def _any_given(names: Iterable[str]) -> bool:
    origin = click.get_current_context().get_parameter_source
    return any(origin(name) != ParameterSource.DEFAULT for name in names)


def _values_of(tensor: "StoredTensor") -> "Array":
    from q8codec.files.values import values_of

    if tensor.type.format:
        tell(f"note: {tensor.place} is {tensor.type} already; errors are from its decoded values")
    return values_of(tensor)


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
@click.option("--tensor", "name", metavar="NAME", help="Study this tensor of SOURCE.")
@click.option("--output", "-o", metavar="PAGE", help="Write an HTML page that works offline.")
@click.option(
    "--trace",
    metavar="VALUE",
    help="Follow this value to its code and back. The page opens on it too.",
)
@click.option("--collisions", is_flag=True, help="Print the codes that most values share.")
@click.option(
    "--top",
    type=click.IntRange(1),
    metavar="N",
    default=20,
    help="Print this many tensors of the ranking. The default is 20.",
)
@click.option(
    "--bits",
    type=int,
    metavar="N",
    multiple=True,
    default=[8],
    help="Use codes of 2 to 8 bits, or 16. The default is 8. May be repeated.",
)
@click.option(
    "--mapping",
    type=click.Choice(["symmetric", "offset", "zero-point"]),
    multiple=True,
    help="Map values to codes in this way. The default is all three. May be repeated.",
)
@click.option(
    "--granularity",
    type=click.Choice(["tensor", "row", "column", "block"]),
    multiple=True,
    help="Give each of these its own scale. The default is all four. May be repeated.",
)
@click.option(
    "--block-size",
    metavar="N",
    default=32,
    help="Put this many values of a row in a block. The default is 32.",
)
@click.option(
    "--ties",
    type=click.Choice(["even", "away", "up"]),
    default="even",
    help="Round halves to the even code (the default), away from zero, or up.",
)
@click.option(
    "--signed/--unsigned",
    default=None,
    help="Choose the kind of code. By default, only symmetric codes are signed.",
)
@click.option(
    "--clamp-zero-point/--free-zero-point",
    default=True,
    help="Keep the zero point among the codes (the default), or let it be any whole number.",
)
@click.option(
    "--range", nargs=2, metavar="MIN MAX", help="Use this range in place of each group's own."
)
@click.option(
    "--percentile",
    type=float,
    metavar="P",
    help="Clip each group to the range that holds P percent of its values.",
)
@click.option(
    "--scale-bits",
    metavar="N",
    default=16,
    help="Count this many bits for storing a scale. The default is 16.",
)
@click.option(
    "--demo",
    type=click.Choice(["matrix", "points", "cluster"]),
    default="matrix",
    help="Study this demonstration data in place of SOURCE. The default is matrix.",
)
@click.option(
    "--outliers",
    metavar="N",
    default=3,
    help="Put this many outliers in the matrix. The default is 3.",
)
@click.option(
    "--outlier-size",
    metavar="VALUE",
    default=12.0,
    help="Give the outliers of the matrix or the cluster this magnitude. The default is 12.",
)
@click.option(
    "--between",
    nargs=2,
    type=float,
    default=(-2, 6),
    metavar="MIN MAX",
    help="Scatter the points over this range. The default is -2 to 6.",
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    metavar="N",
    default=0,
    help="Draw the demonstration data from this seed. The default is 0.",
)
@options.force
@options.as_json
def lab(
    source: str | None,
    name: str | None,
    output: str | None,
    trace: str | None,
    collisions: bool,
    top: int,
    force: bool,
    as_json: bool,
    **choices: Any,
) -> None:
    """Compare integer schemes with Q8_0 on a tensor, or on demonstration data.

    SOURCE is a model or a NumPy file. Given a model alone, the command ranks its tensors by their
    Q8_0 error. Asked for more with no --tensor, it also studies the worst of them.
    """
    demo = {key: choices.pop(key) for key in _DEMO_OPTIONS}
    if source and _any_given(demo):
        raise click.UsageError("The options for demonstration data do not go with SOURCE.")
    if name is not None and not source:
        raise click.UsageError("--tensor needs SOURCE.")
    from q8codec.errors import naming
    from q8codec.files.types import Q8_0
    from q8codec.lab.comparison import Comparison
    from q8codec.lab.focus import Focus
    from q8codec.lab.inputs import exactly
    from q8codec.lab.page import page_of
    from q8codec.lab.ranking import rank
    from q8codec.lab.views import Views
    from q8codec.storage.atomic import output_path, require_replaceable
    from q8codec.transforms.weights import open_weights
    from q8codec.writing.destination import Destination
    from q8codec.writing.write import write_bytes

    # Refuse bad options before any long work.
    _schemes(2, **choices)
    if trace is not None:
        exactly(trace, "the value to trace")
    page_path = None if output is None else output_path(output)

    report: dict[str, Any] = {}
    with nullcontext() if source is None else open_weights(source) as model:
        inputs = list(model.inputs) if model else []
        if page_path:
            require_replaceable(page_path, inputs, force)
        if model:
            tensors = model.tensors
            if name is None and len(tensors) == 1:
                (name,) = tensors
            elif name is None:
                report["ranking"] = rank(tensors.values())
                if packed := sum(tensor.type == Q8_0 for tensor in tensors.values()):
                    tell(f"note: not ranked, being Q8_0 already: {counted(packed, 'tensor')}")
                if not (page_path or trace or collisions or _any_given(choices)):
                    lab_report.print_report(report, top, as_json)
                    return
                name = report["ranking"][0].name  # what else was asked for is shown on the worst
            title, values = name, _values_of(tensors[name])
            for file in inputs:
                file.require_unchanged()
        else:
            title, values = _demo(**demo)
    with naming(f"tensor {title!r}"):
        comparison = Comparison(values, _schemes(math.prod(values.shape[:-1]), **choices))
    focus = views = None
    if page_path or trace or collisions:
        focus = Focus(comparison.matrix)
        views = Views(comparison, focus)
        focus.sort_in_place(comparison.schemes)  # the values are our own copy
    report |= lab_report.facts(title, comparison, focus, trace, collisions)
    if page_path and views:
        page = page_of(views, escaped(title), trace)
        write_bytes(page, Destination(page_path, force=force))
    lab_report.print_report(report, top, as_json)
    if page_path:
        tell(f"wrote {page_path}")
