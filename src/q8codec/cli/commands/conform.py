"""`q8 conform`."""

from pathlib import Path
from typing import Any

import click

from q8codec.cli import options
from q8codec.cli.conform_report import report_json, report_lines
from q8codec.cli.terminal import show, show_json

_A_DAY = 86_400


def _require_seconds(_context: object, _parameter: object, seconds: float) -> float:
    if not 0 < seconds <= _A_DAY:  # click's FloatRange lets NaN through
        raise click.BadParameter(f"give more than 0 seconds and at most {_A_DAY:,}, not {seconds}")
    return seconds


@click.group()
def conform() -> None:
    """Test your own codec against llama.cpp.

    Your program runs once for each case, with the input on its stdin. The exit status is 0 if every
    byte on its stdout agrees. Otherwise it is 1, and the report names the mistake if it can.
    """


# Whatever follows the program's name is the program's, even without `--`.
_OPTIONS_FIRST = {"allow_interspersed_args": False}
_program = click.argument("command", nargs=-1, required=True, metavar="-- PROGRAM [ARGS]...")
_type = click.option("--type", default="Q8_0", show_default=True, help="The type of block.")
_timeout = click.option(
    "--timeout",
    "seconds",
    default=20.0,
    callback=_require_seconds,
    show_default=True,
    metavar="SECONDS",
    help="The time limit for each case.",
)
_seed = click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N", help="Draw other cases."
)
_save_input = click.option(
    "--save-input",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write the input of the failing case to this file.",
)


def _save(path: Path, data: bytes, force: bool) -> None:
    from q8codec.writing.destination import Destination
    from q8codec.writing.write import write_bytes

    write_bytes(data, Destination(path, force=force))


def _try(save_input: Path | None, force: bool, as_json: bool, **settings: Any) -> None:
    from q8codec.conform.trial import try_program
    from q8codec.storage.atomic import require_replaceable

    if save_input:
        require_replaceable(save_input, [], force)
    report = try_program(**settings)
    if save_input and report.failing_input:
        _save(save_input, report.failing_input, force)
    if as_json:
        show_json(report_json(report))
    else:
        show(*report_lines(report))
    if not report.ok:
        raise click.exceptions.Exit(options.CHECK_FAILED)


@conform.command(context_settings=_OPTIONS_FIRST)
@_program
@_type
@_timeout
@_seed
@_save_input
@options.force
@options.as_json
def encode(**settings: Any) -> None:
    """Try an encoder: little-endian float32 on stdin, blocks on stdout."""
    _try(encoding=True, **settings)


@conform.command(context_settings=_OPTIONS_FIRST)
@_program
@_type
@_timeout
@_seed
@_save_input
@options.force
@options.as_json
def decode(**settings: Any) -> None:
    """Try a decoder: blocks on stdin, little-endian float32 on stdout."""
    _try(encoding=False, **settings)
