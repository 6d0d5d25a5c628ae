"""Renders a chat template as transformers does. A program of its own, so that it can be stopped.

Its input is JSON: the template and its variables. It prints the text in UTF-8.
"""

import json
import sys
from typing import NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MOST_CHARACTERS = 10_000_000


def _fail(message: str) -> NoReturn:
    raise TemplateError(message)


if __name__ == "__main__":
    template, variables = json.load(sys.stdin)
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    text = sandbox.from_string(template).render(variables, raise_exception=_fail)
    if len(text) > _MOST_CHARACTERS:
        _fail(f"it prints over {_MOST_CHARACTERS:,} characters")
    sys.stdout.buffer.write(text.encode())
