"""Work that did not finish is never a success, and an output takes nobody's place or rights."""

import os
import shutil
import stat

import numpy as np
import pytest

from q8codec import (
    FileError,
    Q8Error,
    convert_model,
    dequantize_model,
    edit_model,
    quantize_model,
    verify_model,
    write_gguf,
)
from q8codec.files import walk
from support import MODELS, ROOT, TINY, TINY_Q8, normal

FIRST_SHARD = MODELS / "split-00001-of-00003.gguf"
POSIX = pytest.mark.skipif(os.name != "posix", reason="needs owners, permission bits and links")
NOBODY = 65534


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    write_gguf(folder / "f16.gguf", {"a.weight": np.tile(normal(64, 4096, dtype="f2"), (32, 1))})
    quantize_model(folder / "f16.gguf", folder / "q8.gguf")
    return folder


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out.gguf").write_text("earlier")
    return tmp_path / "out.gguf"


def assert_untouched(out):
    assert (os.listdir(out.parent), out.read_text()) == ([out.name], "earlier")


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit, StopIteration, OSError])
@pytest.mark.parametrize("call", ["quantize", "dequantize", "verify"])
def test_what_progress_raises_reaches_the_caller(large, out, call, stop, threads):
    raised = [stop()]

    def progress(done, total):
        if done > total / 4 and raised:
            raise raised.pop()

    options = {"progress": progress, "threads": threads}
    calls = {
        "quantize": lambda: quantize_model(large / "f16.gguf", out, force=True, **options),
        "dequantize": lambda: dequantize_model(large / "q8.gguf", out, force=True, **options),
        "verify": lambda: verify_model(large / "q8.gguf", large / "f16.gguf", **options),
    }
    with pytest.raises(stop):
        calls[call]()
    assert_untouched(out)


@pytest.mark.parametrize("chosen", [slice(1, None), slice(-1), slice(0)])
def test_an_output_with_a_piece_missing_gets_no_name(out, monkeypatch, chosen):
    def careless(work, tasks, _threads, collect, _stop):
        for task in list(tasks)[chosen]:
            collect(work(task))

    monkeypatch.setattr(walk, "run_tasks", careless)
    with pytest.raises(Q8Error, match=r"stopped after 0 of the [\d,]+ values"):
        quantize_model(TINY, out, force=True)
    assert_untouched(out)


def test_short_writes_are_completed(out, monkeypatch):
    name = "pwrite" if hasattr(os, "pwrite") else "write"
    write = getattr(os, name)
    monkeypatch.setattr(os, name, lambda file, data, *at: write(file, data[:1000], *at))
    quantize_model(TINY, out, force=True)
    assert out.read_bytes() == TINY_Q8.read_bytes()


def test_no_shard_is_named_before_the_last_is_synced(tmp_path, monkeypatch):
    synced = []

    def third_fails(descriptor):
        synced.append(descriptor)
        if len(synced) == 3:
            raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, "fsync", third_fails)
    with pytest.raises(FileError, match=r"00003-of-00003\.gguf: Input/output"):
        quantize_model(FIRST_SHARD, tmp_path / "out.gguf", keep_split=True)
    assert (os.listdir(tmp_path), len(set(synced))) == ([], 3)


def test_a_source_that_is_written_to_meanwhile(out, tmp_path_factory):
    source = shutil.copy(TINY, tmp_path_factory.mktemp("source"))
    with pytest.raises(FileError, match="was changed while it was open"):
        quantize_model(source, out, force=True, progress=lambda *_: os.utime(source, (0, 0)))
    assert_untouched(out)


@POSIX
@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("target", ["out.gguf", "nothing", "/dev/null"])
def test_a_link_is_neither_replaced_nor_followed(out, target, force):
    link = out.with_name("link.gguf")
    link.symlink_to(target)
    with pytest.raises(FileError, match=f"symbolic link to {target};"):
        quantize_model(TINY, link, force=force)
    assert (os.readlink(link), out.read_text()) == (target, "earlier")


@POSIX
def test_a_replacement_has_the_old_owner_group_and_permissions(out):
    out.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(out, NOBODY, NOBODY - 1)
    before = out.stat()
    quantize_model(TINY, out, force=True)
    after = out.stat()
    assert after.st_ino != before.st_ino
    assert (after.st_uid, after.st_gid) == (before.st_uid, before.st_gid)
    assert stat.S_IMODE(after.st_mode) == 0o640


@POSIX
@pytest.mark.parametrize(("old", "new"), [(0o660, 0o600), (0o664, 0o644)])
def test_another_group_does_not_inherit_the_old_groups_rights(out, monkeypatch, old, new):
    out.chmod(old)
    status = os.fstat

    def in_another_group(descriptor):
        fields = list(status(descriptor))
        fields[stat.ST_GID] += 1
        return os.stat_result(fields)

    monkeypatch.setattr(os, "fstat", in_another_group)
    write_gguf(out, {})
    assert stat.S_IMODE(out.stat().st_mode) == new


@pytest.mark.parametrize(
    ("call", "source"),
    [
        (quantize_model, TINY),
        (dequantize_model, TINY_Q8),
        (edit_model, TINY_Q8),
        (convert_model, ROOT / "fixtures/convert/tiny-llama"),
    ],
)
def test_no_call_replaces_a_file_unasked(out, call, source):
    with pytest.raises(FileError, match="exists"):
        call(source, out)
    assert_untouched(out)


def test_a_file_is_read_on_the_threads_that_were_asked_for(large, out, monkeypatch):
    counts, run_tasks = [], walk.run_tasks
    monkeypatch.setattr(walk, "run_tasks", lambda *a: (counts.append(a[2]), run_tasks(*a)))
    quantize_model(large / "f16.gguf", out, force=True, threads=3)
    assert counts == [3]
