"""The routes that macOS and Windows take, with the calls that they lack removed."""

import errno
import os
import stat
import sys
from contextlib import suppress

import numpy as np
import pytest

from q8codec import (
    DataError,
    FileError,
    decode,
    encode,
    open_gguf,
    quantize_model,
    verify_model,
    write_gguf,
)
from q8codec.codec.threads import thread_count
from support import TINY, TINY_Q8, normal

NOT_ON_MACOS = ["posix_fallocate", "posix_fadvise", "sched_getaffinity", "O_TMPFILE"]


def refuse(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


@pytest.fixture(params=["this system", "macOS", "Windows", "no hard links"], autouse=True)
def system(request, monkeypatch, tmp_path):
    missing = [] if request.param == "this system" else NOT_ON_MACOS
    for name in missing + ["preadv", "pwrite"] * (request.param == "Windows"):
        monkeypatch.delattr(os, name, raising=False)
    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    if request.param == "Windows" and sys.platform == "linux":
        as_windows(monkeypatch)


def as_windows(monkeypatch):
    """No text-mode descriptors, no opening of folders, no renaming or deleting of open files."""
    binary, real_open = 1 << 30, os.open

    def strict_open(path, flags, *rest):
        if os.path.isdir(path):
            raise PermissionError(errno.EACCES, "a folder")
        assert flags & binary
        return real_open(path, flags & ~binary, *rest)

    def when_closed(call):
        def strict(path, *rest):
            held = [os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")]
            assert os.path.realpath(path) not in held
            return call(path, *rest)

        return strict

    monkeypatch.setattr(os, "O_BINARY", binary, raising=False)
    monkeypatch.setattr(os, "open", strict_open)
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, when_closed(getattr(os, name)))


def test_the_main_job(tmp_path):
    for force in (False, True):
        quantize_model(TINY, tmp_path / "out", threads=3, force=force)
        assert (tmp_path / "out").read_bytes() == TINY_Q8.read_bytes()
    assert verify_model(tmp_path / "out", TINY, threads=3).exact
    assert os.listdir(tmp_path) == ["out"]


def test_default_threads_follow_the_cores_that_may_be_used(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 5)
    if hasattr(os, "sched_getaffinity"):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4})
    assert thread_count(None, 1 << 40) == (3 if hasattr(os, "sched_getaffinity") else 5)


def test_threads_share_a_file(tmp_path):
    x = normal(8192, 1024)
    write_gguf(tmp_path / "in", {"a.weight": x})
    quantize_model(tmp_path / "in", tmp_path / "out", threads=4)
    with open_gguf(tmp_path / "out") as f:
        assert np.array_equal(f.tensors["a.weight"].decode(threads=4), decode(encode(x)))


def test_a_failure_leaves_the_earlier_output_and_nothing_else(tmp_path):
    write_gguf(tmp_path / "in", {"a.weight": np.full((2, 32), np.nan)})
    (tmp_path / "out").write_text("earlier")
    with pytest.raises(DataError):
        quantize_model(tmp_path / "in", tmp_path / "out", force=True)
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]
    assert (tmp_path / "out").read_text() == "earlier"


def test_a_name_taken_during_the_run_is_not_replaced(tmp_path):
    with pytest.raises(FileError, match="exists"):
        quantize_model(
            TINY, tmp_path / "out", progress=lambda *_: (tmp_path / "out").write_text("theirs")
        )
    assert (os.listdir(tmp_path), (tmp_path / "out").read_text()) == (["out"], "theirs")


def test_a_disk_that_fills_at_the_last_moment(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", refuse(errno.ENOSPC))
    with pytest.raises(FileError, match="No space left"):
        quantize_model(TINY, tmp_path / "out")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("answer", [0, errno.ENOTSUP, errno.EIO])
def test_on_macos_the_drive_is_flushed_too(tmp_path, monkeypatch, answer):
    fcntl, flushed = pytest.importorskip("fcntl"), []

    def control(descriptor, command):
        flushed.append((command, stat.S_ISREG(os.fstat(descriptor).st_mode)))
        if answer:
            refuse(answer)()

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    with suppress(FileError):
        write_gguf(tmp_path / "out", {})
    assert flushed[0] == (51, True)
    assert os.listdir(tmp_path) == ([] if answer == errno.EIO else ["out"])


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
def test_a_private_output_stays_private(tmp_path):
    (tmp_path / "out").write_text("earlier")
    (tmp_path / "out").chmod(0o600)
    quantize_model(TINY, tmp_path / "out", force=True)
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o600
