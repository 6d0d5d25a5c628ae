"""Chat templates: the Jinja that transformers and llama.cpp run, and what neither of them can."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

# llama.cpp takes a value's methods as filters too.
_METHODS = "append endswith get keys lstrip pop rsplit rstrip split startswith strip values"


class _Generation(Extension):
    """These tags mark the assistant's text for training, and print nothing."""

    tags = {"generation", "endgeneration"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return []


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def environment() -> ImmutableSandboxedEnvironment:
    """With the settings, tags and functions that transformers gives a chat template."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return sandbox


def _always_run(node: nodes.Node) -> Iterator[nodes.Node]:
    """A filter that does not exist does no harm in a branch that is not taken."""
    yield node
    if not isinstance(node, nodes.Macro):
        is_branch = isinstance(node, nodes.If | nodes.CondExpr)
        for child in node.iter_child_nodes(only=("test",) if is_branch else None):
            yield from _always_run(child)


def template_fault(template: str) -> str | None:
    """What stops it from running on any conversation. It is parsed, and never run."""
    sandbox = environment()
    try:
        parts = list(_always_run(sandbox.parse(template)))
    except TemplateSyntaxError as error:
        return f"line {error.lineno}: {str(error.message).rstrip('.'):.200}"
    except RecursionError:
        return "it is nested too deeply"
    for part in parts:
        if isinstance(part, nodes.Filter) and part.name not in (
            *sandbox.filters,
            *_METHODS.split(),
        ):
            return f"line {part.lineno}: there is no filter named {part.name!r:.40}"
    return None
