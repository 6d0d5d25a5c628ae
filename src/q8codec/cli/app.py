"""The group of commands, and how errors become exit statuses.

Commands import the library when they run, so that each pays only for what it uses.
"""

from collections.abc import Sequence

import click

from q8codec.cli import arrays, inspect, lab, models, selftest, verify
from q8codec.cli.terminal import tell
from q8codec.errors import Q8Error

_COULD_NOT_RUN = 2


@click.group(
    commands=[
        arrays.encode,
        arrays.decode,
        selftest.selftest,
        models.quantize,
        models.dequantize,
        inspect.inspect,
        verify.verify,
        lab.lab,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="q8codec")
def q8() -> None:
    """GGML's Q8_0 format, byte-exact with llama.cpp.

    A source is a file, a model's folder, or hf://owner/name[@revision][/file].
    """


def run(arguments: Sequence[str]) -> int:
    # Not through click's main(), which would turn Ctrl-C and a closed pipe into status 1.
    try:
        with q8.make_context("q8", list(arguments)) as context:
            q8.invoke(context)
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.ClickException as error:
        error.show()
    except BrokenPipeError:
        raise
    except (Q8Error, OSError) as error:
        tell(f"error: {error}")
    except MemoryError:
        tell("error: out of memory")
    else:
        return 0
    return _COULD_NOT_RUN
