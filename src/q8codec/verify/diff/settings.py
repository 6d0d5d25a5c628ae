"""How the files beside the weights differ between two Hugging Face models."""

import hashlib
import json

from q8codec.files.gguf.writer import stored_entries
from q8codec.storage.folders import Folder
from q8codec.storage.json_files import FILE_BYTES, read_optional_json, read_utf8_text, read_whole
from q8codec.storage.weights import CONFIG
from q8codec.verify.keys.differences import KeyChange, key_changes

_JSON_FILES = (
    CONFIG, "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json", "chat_template.json",
)  # fmt: skip
_TEMPLATE, _PIECES = "chat_template.jinja", "tokenizer.model"
_OF_THE_SAVING = ("transformers_version", "_name_or_path")


def _settings(folder: Folder) -> dict[str, str]:
    """Each as text, under a key such as "config.json: vocab_size"."""
    settings = {
        f"{name}: {key}": json.dumps(value, sort_keys=True)
        for name in _JSON_FILES
        for key, value in read_optional_json(folder, name).items()
        if key not in _OF_THE_SAVING
    }
    if folder.expects(_TEMPLATE):
        settings[_TEMPLATE] = read_utf8_text(folder.open(_TEMPLATE))
    if folder.expects(_PIECES):
        settings[_PIECES] = hashlib.sha256(read_whole(folder.open(_PIECES), FILE_BYTES)).hexdigest()
    return settings


def changed_settings(old: Folder, new: Folder) -> list[KeyChange]:
    """None, unless both folders hold a config. Weights alone are compared as weights."""
    if not (old.expects(CONFIG) and new.expects(CONFIG)):
        return []
    return key_changes(*(stored_entries(_settings(each), big_endian=False) for each in (old, new)))
