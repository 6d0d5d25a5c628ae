"""Chat templates, from each place where a version of transformers keeps them."""

import re

from q8codec.convert.tokenizer.reading import read_settings, read_text
from q8codec.convert.tokenizer.schema import TokenizerConfig
from q8codec.storage.folders import Folder

KEY = "tokenizer.chat_template"
DEFAULT = "default"
_CONFIG = "tokenizer_config.json"
_OWN_FILE, _MORE = "chat_template.jinja", "additional_chat_templates"


def read_templates(folder: Folder, config: TokenizerConfig) -> dict[str, str]:
    """The templates by name. They all come from an adapter, if it has any, or else its base."""
    if len(folder.layers) == 1:
        return _find(folder, config)
    found = (_find(one, read_settings(one, _CONFIG, TokenizerConfig)) for one in folder.layers)
    return next(filter(None, found), {})


def _find(folder: Folder, config: TokenizerConfig) -> dict[str, str]:
    """Files of their own come first, then the tokenizer's, then the processor's."""
    paths = {DEFAULT: _OWN_FILE} if folder.expects(_OWN_FILE) else {}
    more = folder.child(_MORE)
    listed = more.listing.files if _MORE in folder.listing.folders else []
    for name in listed:
        if name.endswith(".jinja"):
            paths[name.removesuffix(".jinja")] = f"{_MORE}/{name}"
    if paths:
        return {name: read_text(folder.open(path)) for name, path in paths.items()}
    found = (
        config.chat_template
        or read_settings(folder, "chat_template.json", TokenizerConfig).chat_template
        or {}
    )
    if isinstance(found, list):
        return {entry.name: entry.template for entry in found}
    return {DEFAULT: found} if isinstance(found, str) else found


def template_keys(templates: dict[str, str]) -> dict[str, str | list[str]]:
    named = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in templates.items()}
    keys = {KEY if name == DEFAULT else f"{KEY}.{name}": text for name, text in named.items()}
    names = [name for name in named if name != DEFAULT]
    return {**keys, f"{KEY}s": names} if names else {**keys}
