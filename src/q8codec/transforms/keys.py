"""Changes to a model's metadata, as `--set`, `--set-file`, `--delete` and `--override-kv` ask."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from q8codec.errors import DataError, naming
from q8codec.files.gguf.metadata import Metadata, Stored, entries_of
from q8codec.files.gguf.schema import BIG, LITTLE, SPLIT_KEYS, Schema, ValueType
from q8codec.files.gguf.writer import stored_entries
from q8codec.files.layout import Listed
from q8codec.files.source import Source, matching
from q8codec.llama_cpp.key_types import KeyType, Spelled, fitted, split_type
from q8codec.llama_cpp.keys import KEYS, is_descriptive, listed_keys, name_in_table, standard_type
from q8codec.llama_cpp.loaded import Loaded
from q8codec.llama_cpp.objections import broken_template, is_companion, key_objections
from q8codec.llama_cpp.vocabulary import TEMPLATE_KEY, TOKEN_ID_KEY, TOKENS
from q8codec.storage.json_files import read_utf8_text
from q8codec.storage.stores import PathLike

_FILE_NAME = re.compile(
    r"[^{}\n]*\.(jinja2?|j2|json|txt|tmpl)|[^{}<\s]*[/\\][^{}\s]*", re.IGNORECASE
)
_OVERRIDE = re.compile(r"([^=]+)=(int|float|bool|str):(.*)", re.DOTALL)
_OVERRIDE_TYPES = {"int": "U32", "float": "F32", "bool": "BOOL", "str": "STRING"}


def _require_settable(key: str) -> None:
    if key in SPLIT_KEYS:
        raise DataError("it describes the shards, which --split-size (split_size=) chooses")
    if not key or key != key.strip():
        raise DataError("a key is not empty, and has no space around it")


def _set(entries: dict[str, Stored], typed_key: str, value: object, schema: Schema) -> str:
    """Gives the key, without any type that followed it."""
    key, asked = (typed_key, None) if typed_key in entries else split_type(typed_key)
    with naming(f"key {key!r}"):
        _require_settable(key)
        present = KeyType.of(entries[key]) if key in entries else None
        if present and asked not in (None, present):
            raise DataError(f"it is {present}; to make it {asked}, delete it too")
        has_own_type = isinstance(value, np.generic | np.ndarray)
        kind = present or asked or (None if has_own_type else standard_type(key))
        entries[key] = fitted(value, kind, schema)
    return key


def _override(entries: dict[str, Stored], word: str, schema: Schema) -> str:
    """As llama-quantize does, this gives the key the named type, and moves it to the end."""
    if not (match := _OVERRIDE.fullmatch(word)):
        raise DataError(f"{word!r:.80} is not KEY=TYPE:VALUE, with int, float, bool or str as TYPE")
    key, tag, text = match.groups()
    kind, model = KeyType(ValueType[_OVERRIDE_TYPES[tag]]), Loaded(entries, {})
    with naming(f"key {key!r}"):
        _require_settable(key)
        needed = KeyType.of(entries.pop(key)) if key in entries else None
        if row := model.row(key):
            needed = None if row.takes(kind) else row.type
        elif not (is_descriptive(key) or model.is_custom(key)):
            needed = needed or standard_type(key)
        if needed not in (None, kind):
            raise DataError(
                f"it is {needed}, and {tag}: would make it {kind}; --set keeps its type"
            )
        entries[key] = fitted(Spelled(text), kind, schema)
    return key


def _mistaken(template: object) -> str | None:
    """What it is instead. llama.cpp would print any text in place of the conversation."""
    text = str(template).strip()
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(text), str | dict | list):
            return "JSON; `q8 inspect --key KEY --raw` prints a template unquoted"
    if not text:
        return "empty; `q8 edit --delete` removes one"
    if _FILE_NAME.fullmatch(text) or ("{" not in text and os.path.isfile(text)):
        return "a file's name; --set-file (in Python, set_file=) reads the file"
    return None


def _require_usable(model: Loaded, key: str) -> None:
    value, count = model.keys[key], model.length(TOKENS)
    if TEMPLATE_KEY.fullmatch(key) and (what := _mistaken(value)):
        raise DataError(f"the value is no chat template, but {what}")
    if fault := broken_template(model, key):
        raise DataError(f"the chat template is broken ({fault})")
    is_an_id = TOKEN_ID_KEY.fullmatch(key) and count is not None
    if is_an_id and not (isinstance(value, int) and 0 <= value < (count or 0)):
        raise DataError(f"there is no token {value!r:.40}: the model has {count:,}")


def _unknown_notes(model: Loaded, new_keys: Iterable[str]) -> list[str]:
    notes = []
    for key in new_keys:
        if name_in_table(key, model.architecture) not in KEYS:
            others = [*listed_keys(model.architecture), *(k for k in model.keys if k != key)]
            near = difflib.get_close_matches(key, others, n=1, cutoff=0.8)
            hint = f"; did you mean {near[0]!r}?" if near else ""
            kind = KeyType.of(model.keys.stored[key])
            notes.append(f"the unusual key {key!r} is new, and is {kind}{hint}")
    return notes


def _require_no_contradiction(before: Loaded, after: Loaded) -> None:
    """A model that has several can still be mended, one key at a time."""
    # The one import from a layer above: what verify would fail is for verify to say.
    from q8codec.verify.structure.contradictions import find_contradictions

    found = find_contradictions(after)
    if found and find_contradictions(before):
        old, new = before.keys.stored, after.keys.stored
        found = [each for each in found if each.key and old.get(each.key) != new.get(each.key)]
    if found:
        raise DataError(f"with these keys, the file would contradict itself: {found[0].what}")


def _objection_notes(before: Loaded, after: Loaded) -> list[str]:
    """Such a file is sound as a container of tensors, which may be what is wanted."""
    objections = list(key_objections(after))
    if is_companion(after.keys) or not objections or any(key_objections(before)):
        return []
    return [f"with these keys, llama.cpp will not run the file: {why}" for why in objections]


@dataclass(frozen=True)
class KeyChanges:
    """Deletions go first, so a key that is both deleted and set can change its type."""

    values: Mapping[str, object] | None = None
    files: Mapping[str, PathLike] | None = None
    deletions: Sequence[str] = ()
    overrides: Sequence[str] = ()

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def applied_to(self, source: Source) -> Source:
        if not self:
            return source
        schema = BIG if source.big_endian else LITTLE
        entries = stored_entries(entries_of(source.metadata), source.big_endian)
        for key in matching(self.deletions, entries, "metadata key"):
            del entries[key]
        settings = list((self.values or {}).items())
        for key, path in (self.files or {}).items():
            settings.append((key, Spelled(read_utf8_text(source.inputs.open(path)))))
        changed = [_set(entries, key, value, schema) for key, value in settings]
        changed += [_override(entries, word, schema) for word in self.overrides]
        if twice := [key for number, key in enumerate(changed) if key in changed[:number]]:
            raise DataError(f"key {twice[0]!r}: it is set more than once")
        model = Loaded(entries, {})
        for key in changed:
            with naming(f"key {key!r}"):
                _require_usable(model, key)
        new_keys = [key for key in changed if key not in source.metadata]
        return source.changed(metadata=Metadata(entries), notes=_unknown_notes(model, new_keys))

    def for_writing(self, source: Source, tensors: Iterable[Listed]) -> Source:
        """As `applied_to`, but refuses keys with which these tensors would fail verify."""
        if not self:
            return source
        changed, by_name = self.applied_to(source), {tensor.name: tensor for tensor in tensors}
        before, after = (Loaded.of(each, by_name) for each in (source, changed))
        _require_no_contradiction(before, after)
        return changed.changed(notes=_objection_notes(before, after))
