"""The reader of configs, tokenizers and shard indexes."""

import pytest

from q8codec import FileError
from q8codec.storage import json_files
from q8codec.storage.json_files import read_json
from q8codec.storage.stores import LocalFile


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_as_any_editor_saves_it(tmp_path, encoding):
    text = '{\r\n"a": 1,\r\n"a": "é▁",\r\n"limit": Infinity}\r\n'
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert read_json(LocalFile(tmp_path / "config.json")) == {"a": "é▁", "limit": float("inf")}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b'{"a": 1,\n"b" 2}', "damaged: .* line 2"),
        ('{"a": "é"}'.encode("cp1252"), "damaged: 'utf-8' codec"),
        (b"", "damaged"),
        (b"[1]", "not an object"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_refusals(tmp_path, data, words):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(FileError, match=f"config.json.*{words}"):
        read_json(LocalFile(tmp_path / "config.json"))


@pytest.mark.parametrize(("limit", "amount"), [("FILE_BYTES", 12), ("FILE_ITEMS", 3)])
def test_limits(tmp_path, monkeypatch, limit, amount):
    (tmp_path / "config.json").write_text('{"a": [1,2]}')
    monkeypatch.setattr(json_files, limit, amount)
    assert read_json(LocalFile(tmp_path / "config.json")) == {"a": [1, 2]}
    monkeypatch.setattr(json_files, limit, amount - 1)
    with pytest.raises(FileError, match=f"has {amount} .*above the limit of {amount - 1}"):
        read_json(LocalFile(tmp_path / "config.json"))
