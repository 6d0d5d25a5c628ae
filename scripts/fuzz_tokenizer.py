"""Fuzzes the tokenizer's readers: nothing but a Q8Error may come out.

    PYTHONPATH=tests/helpers python scripts/fuzz_tokenizer.py [-max_total_time=900]

Needs atheris. The fuzzer's bytes are a list of edits to a small valid folder, because random
bytes are almost never JSON. tests/convert/test_tokenizer.py runs seeded ones without atheris.
"""

import json
import sys
import tempfile
from pathlib import Path

ODD_VALUES = [
    None, True, False, 0, 1, -1, 261, 319, 320, 2**31, 2**64, 0.5, float("inf"), "", " ", "a", "▁",
    "##", "\0", "\ud800", "\n", "a b", "<s>", "[PAD319]", "<0x00>", "first", "never", "Sequence",
    "BertProcessing", [], {}, [1, 2, 3], ["a", "b"], ["a", 1], [[]], {"content": "x"}, {"a": "b"},
]  # fmt: skip


def seeds(scratch):
    """Folders, each as the bytes of its files by name."""
    from tokenizers import AddedToken

    from tokenizer_folders import TINY_KINDS, tiny

    marker = AddedToken("<a>", normalized=False)
    extras = {
        "generation_config.json": b'{"eos_token_id": [2, 5], "suppress_tokens": [7]}',
        "special_tokens_map.json": b'{"pad_token": {"content": "<a>"}}',
        "added_tokens.json": b"{}",
    }
    templates = [{"name": "default", "template": "{{ bos_token + '\\n<a>' }}"}]
    folders = [
        tiny(kind, scratch / kind, added=[marker], chat_template=templates) for kind in TINY_KINDS
    ]
    alone = [{path.name: path.read_bytes() for path in sorted(f.iterdir())} for f in folders]
    pieces = {"tokenizer.model": (scratch / "tokenizer.model/tokenizer.model").read_bytes()}
    return [extras | files | more for files in alone for more in ({}, pieces)]


def _places(content):
    """Each container and key, but only a few of a long list such as the vocabulary."""
    keys = list(content) if isinstance(content, dict) else list(range(len(content)))
    for key in keys if len(keys) < 20 else keys[:3] + keys[-3:]:
        yield content, key
        if isinstance(content[key], dict | list):
            yield from _places(content[key])


def _edited(data, how, where, what):
    try:
        content = json.loads(data)
        places = list(_places(content))
    except (ValueError, TypeError):
        places = []
    if how == 0 or not places:
        at = where % (len(data) + 1)
        return data[:at] + bytes([what]) + data[at + 1 :]
    container, key = places[where % len(places)]
    value = ODD_VALUES[what % len(ODD_VALUES)]
    if how == 1:
        del container[key]
    elif how == 2 and isinstance(container, dict):
        container[str(value)] = container.pop(key)
    else:
        container[key] = value
    return json.dumps(content).encode()


def exercise(edits, folders, scratch):
    """True if the edited folder converts, and then to keys that llama.cpp could load."""
    from q8codec import Q8Error
    from q8codec.convert.tokenizer import tokenizer_metadata
    from q8codec.storage.folders import LocalFolder
    from tokenizer_folders import plain

    files = dict(folders[sum(edits[:1]) % len(folders)])
    for at in range(1, len(edits) - 4, 5):
        which, how, high, low, what = edits[at : at + 5]
        name = list(files)[which % len(files)]
        files[name] = _edited(files[name], how % 4, high << 8 | low, what)
    folder = scratch / "edited"  # one for all runs: removing a folder can wait for the disk
    folder.mkdir(exist_ok=True)
    for path in folder.iterdir():
        path.unlink()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    try:
        keys = tokenizer_metadata(
            LocalFolder(folder), vocabulary_size=320, config={}, architecture="llama"
        )
    except Q8Error:
        return False
    keys = plain(keys.metadata)
    assert len(set(keys["tokens"])) == len(keys["token_type"]) == 320
    assert all(0 <= id < 320 for key, id in keys.items() if key.endswith("_id"))
    return True


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["q8codec.convert.tokenizer"]):
        import q8codec.convert.tokenizer  # noqa: F401
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        valid = seeds(scratch)
        atheris.Setup([*sys.argv, "-max_len=41"], lambda edits: exercise(edits, valid, scratch))
        atheris.Fuzz()
