"""`q8 lab`: its options."""

from collections.abc import Iterable
from typing import Any

import click
from click.core import ParameterSource

from q8codec.cli import lab_report, options
from q8codec.cli.terminal import escaped, tell

_DEMO_OPTIONS = ("demo", "outliers", "outlier_size", "between", "seed")


def _any_given(names: Iterable[str]) -> bool:
    origin = click.get_current_context().get_parameter_source
    return any(origin(name) != ParameterSource.DEFAULT for name in names)


def _tell_notes(notes: list[str]) -> None:
    for note in notes:
        tell(f"note: {note}")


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
    help="Use codes of 2 to 8 bits, or 16. The default is 8. May be repeated.",
)
@click.option(
    "--type",
    "types",
    metavar="TYPE|all",
    multiple=True,
    help="Show this GGML type beside Q8_0, or all that the rows allow. By default they are the"
    " types with codes of --bits, or else Q4_0, Q4_1, Q4_K and Q6_K. May be repeated.",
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
@options.remote
@options.force
@options.as_json
def lab(
    source: str | None,
    name: str | None,
    output: str | None,
    trace: str | None,
    collisions: bool,
    top: int,
    remote: bool,
    force: bool,
    as_json: bool,
    **choices: Any,
) -> None:
    """Compare integer schemes with GGML's types.

    SOURCE is a model or a NumPy file. Given a model alone, the command ranks its tensors by their
    Q8_0 error. Any option that needs one tensor takes the worst, unless --tensor names another.
    With no SOURCE, it studies demonstration data.
    """
    demo = {key: choices.pop(key) for key in _DEMO_OPTIONS}
    if source and _any_given(demo):
        raise click.UsageError("The options for demonstration data cannot be used with SOURCE.")
    if name is not None and not source:
        raise click.UsageError("--tensor needs SOURCE.")
    from q8codec.lab.choices import Choices
    from q8codec.lab.demos import demonstration
    from q8codec.lab.inputs import exactly
    from q8codec.lab.page import page_of
    from q8codec.lab.study import Study, Subject, survey
    from q8codec.writing.destination import Destination
    from q8codec.writing.write import write_bytes

    chosen = Choices(**choices)
    if trace is not None:
        exactly(trace, "the value to trace")  # a bad one is refused before any long work
    page = None if output is None else Destination(output, force=force, source=source or "")

    if source is not None:
        asks_for_more = bool(page or trace or collisions or _any_given(choices))
        ranking, subject, notes = survey(source, name, asks_for_more, page, remote=remote)
        _tell_notes(notes)
    else:
        ranking, subject = [], Subject(f"demonstration {demo['demo']}", demonstration(**demo))
    report: dict[str, Any] = {"ranking": ranking} if ranking else {}
    if subject:
        study = Study(subject, chosen)
        _tell_notes(study.notes())
        report |= study.facts(trace, collisions)
        if page:
            write_bytes(page_of(study.views, escaped(subject.title), trace), page)
    lab_report.print_report(report, top, as_json)
    if page:
        tell(f"wrote {page.path}")
