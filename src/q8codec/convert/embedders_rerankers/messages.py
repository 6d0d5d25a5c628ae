"""What the chat template makes of a text, or of a query and a document, as a plain pattern."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from q8codec.convert.embedders_rerankers.modules import Modules
from q8codec.convert.tokenizer.gathering import ROLES, Tokenizer
from q8codec.convert.tokenizer.templates import DEFAULT
from q8codec.errors import DataError

_SECONDS = 20
# Long, in mixed case and with space around it, so that a template that changes a text is noticed.
_PROBE = " Some {}.\n"
_PROBE_REPEATS = 10_000


def _render(template: str, variables: Mapping[str, Any]) -> str:
    # -P keeps the script's folder off the import path.
    command = [sys.executable, "-P", str(Path(__file__).with_name("render.py"))]
    request = json.dumps([template, variables]).encode()
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # it imports q8codec as we did
    try:
        done = subprocess.run(
            command, input=request, capture_output=True, timeout=_SECONDS, env=env
        )
    except subprocess.TimeoutExpired:
        raise DataError(f"the chat template did not finish within {_SECONDS} seconds") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DataError(f"the chat template fails on Sentence Transformers' messages: {cause:.200}")
    return done.stdout.decode()


def pattern_of(
    tokenizer: Tokenizer, modules: Modules, slots: Mapping[str, str], prompt: str | None
) -> str | None:
    """The rendered messages, with the placeholder that `slots` gives for each role's text.

    None if the template drops one of the texts or changes it.
    """
    if DEFAULT not in tokenizer.templates:
        raise DataError("the model takes its texts as messages, but has no chat template")
    probes = {role: _PROBE.format(role) * _PROBE_REPEATS for role in slots}
    texts = ({"system": prompt} if prompt else {}) | probes
    has_parts = modules.text.get("modality_config.message.format") == "structured"
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if has_parts else text}
        for role, text in texts.items()
    ]
    variables: dict[str, Any] = {"messages": messages, "add_generation_prompt": False}
    variables |= {"tools": None, "documents": None}
    variables |= {f"{role}_token": text for role in ROLES if (text := tokenizer.role_text(role))}
    variables |= modules.text.section("processing_kwargs.chat_template")
    pattern = _render(tokenizer.templates[DEFAULT], variables)
    if any(slot in pattern for slot in slots.values()):
        return None
    for role, slot in slots.items():
        pattern = pattern.replace(probes[role], slot)
        if slot not in pattern or _PROBE.format(role) in pattern:
            return None
    return pattern
