"""The group of commands, and how errors become exit statuses.

Commands import the library when they run, so that each pays only for what it uses.
"""

import errno
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from itertools import takewhile

import click

from q8codec.cli import commands
from q8codec.cli.options import COULD_NOT_RUN
from q8codec.cli.terminal import escaped, show_json, tell
from q8codec.errors import Q8Error


class _Commands(click.Group):
    """The modules of `commands/`, each imported only when it is asked for."""

    def list_commands(self, context: click.Context) -> list[str]:
        files = os.listdir(commands.__path__[0])
        return sorted(name.removesuffix(".py") for name in files if not name.startswith(("_", ".")))

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in self.list_commands(context):
            return None
        command: click.Command = getattr(import_module(f"{commands.__name__}.{name}"), name)
        return command


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="q8codec")
def q8() -> None:
    """GGML's Q8_0 format, byte-exact with llama.cpp.

    A source is a file, any shard, a model's folder, hf://owner/name[@revision][/path],
    hf://owner/name:TAG, or a huggingface.co link.
    """


def _report(error: Exception, arguments: Sequence[str]) -> None:
    if isinstance(error, click.ClickException):
        message = error.format_message()
        text = io.StringIO()
        error.show(text)  # it may quote a file's name
        print(*map(escaped, text.getvalue().split("\n")), sep="\n", end="", file=sys.stderr)
    else:
        message = "out of memory" if isinstance(error, MemoryError) else str(error)
        tell(f"error: {message}")
    # From the words themselves, because the error may be that they could not be parsed.
    if "--json" in takewhile(lambda word: word != "--", arguments):
        with suppress(OSError):  # stdout may be what failed
            show_json({"ok": False, "error": message, "error_type": type(error).__name__})


def _is_closed_pipe(error: Exception) -> bool:
    """Windows calls it an invalid argument. A file's errors come as FileError, not as OSError."""
    on_windows = os.name == "nt" and type(error) is OSError and error.errno == errno.EINVAL
    return on_windows or isinstance(error, BrokenPipeError)


def run(arguments: Sequence[str]) -> int:
    # Not through click's main(), which would turn Ctrl-C and a closed pipe into status 1.
    try:
        with q8.make_context("q8", list(arguments)) as context:
            q8.invoke(context)
    except click.exceptions.Exit as done:
        return done.exit_code
    except (click.ClickException, Q8Error, OSError, MemoryError) as error:
        if _is_closed_pipe(error):
            raise BrokenPipeError from None
        _report(error, arguments)
        return COULD_NOT_RUN
    return 0
