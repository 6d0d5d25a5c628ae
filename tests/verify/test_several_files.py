"""`q8 verify` with several files: one reading of the source, a line for each, the worst status."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import q8codec
from checkpoints import TINY_LLAMA, rewritten
from q8codec.files.tensor import PIECE_VALUES
from q8codec.storage.stores import ArrayStore, LocalFile
from q8codec.verify import together

TYPES = ("Q8_0", "Q4_0", "F16")


@pytest.fixture
def files(q8):
    """Three files of one source, whose matrices take many pieces."""
    chance = np.random.default_rng(0)
    shape = (4 * PIECE_VALUES // 512, 512)
    tensors = {f"{name}.weight": chance.normal(size=shape).astype(np.float32) for name in "ab"}
    q8codec.write_gguf("source", tensors)
    for kind in TYPES:
        q8codec.quantize_model("source", kind, type=kind)
    return list(TYPES)


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read_into = Counter(), LocalFile.read_into

    def counting(file, buffer, offset):
        counts[file.path.name] += buffer.size
        read_into(file, buffer, offset)

    monkeypatch.setattr(LocalFile, "read_into", counting)
    return counts


def flip_a_late_byte(path):
    data = bytearray(Path(path).read_bytes())
    data[-100] ^= 0x40
    Path(path).write_bytes(data)


def test_the_source_is_read_once(q8, files, bytes_read):
    ran = q8("verify", *files, "--source", "source", "--threads", 1)
    assert [line.split()[0] for line in ran.out.splitlines()[-3:]] == files
    assert (ran.status, ran.out.count(" OK")) == (0, 3)
    # The little more is the header, and the samples that tell whether it went through 16 bits.
    assert 1 <= bytes_read["source"] / Path("source").stat().st_size < 1.25


@pytest.mark.parametrize(
    "source", [[TINY_LLAMA], [TINY_LLAMA.with_name("tiny-adapter"), "--base", TINY_LLAMA]]
)
def test_the_weights_of_a_checkpoint_or_an_adapters_base_are_read_once(q8, bytes_read, source):
    for dtype in ("f32", "f16", "bf16"):
        assert q8("convert", *source, dtype, "--dtype", dtype).status == 0
    bytes_read.clear()
    assert q8("verify", "f32", "--source", *source).status == 0
    for_one = bytes_read.pop("model.safetensors")
    assert q8("verify", "f32", "f16", "bf16", "--source", *source).status == 0
    assert bytes_read["model.safetensors"] == for_one


@pytest.mark.parametrize("source", [["--source", "source"], []])
def test_each_report_is_the_one_that_the_file_gets_alone(q8, files, source):
    flip_a_late_byte("Q8_0")
    alone = [q8("verify", file, *source, "--json").json for file in files]
    assert q8("verify", *files, *source, "--json", "--threads", 3).json == alone
    assert [report["verdict"] for report in alone] == ["failed" if source else "ok", "ok", "ok"]


def test_the_status_is_the_worst_and_no_file_stops_the_others(q8, files):
    q8codec.write_gguf("unrelated", {"other": np.ones(4, np.float32)})
    ran = q8("verify", "absent", "Q8_0", "unrelated", "--source", "source")
    verdicts = [line.split("  ")[-1] for line in ran.out.splitlines()[-3:]]
    assert [verdict[:2] for verdict in verdicts] == ["NO", "OK", "NO"]
    assert (ran.status, "No such file" in ran.out, "share no tensor" in ran.out) == (2, True, True)
    flip_a_late_byte("F16")
    ran = q8("verify", "F16", "absent", "Q8_0", "--source", "source", "--all")
    assert (ran.status, ran.out.splitlines()[-3].endswith("FAILED")) == (1, True)
    assert q8("verify", "F16", "Q8_0", "--source", "absent").status == 2


def test_the_shards_of_a_model_are_verified_once(q8, files, bytes_read):
    shards = q8codec.edit_model("Q8_0", "m.gguf", split_size="3M").outputs
    ran = q8("verify", *shards, "--json")
    assert [(each["path"], each["ok"]) for each in ran.json] == [(str(s), True) for s in shards]
    assert bytes_read[Path(shards[1]).name] < 1.9 * Path(shards[1]).stat().st_size


def test_the_last_line_says_what_is_ok(q8):
    q8codec.convert_model(TINY_LLAMA, "m.gguf")
    shutil.move(rewritten(Path("m.gguf"), {"tokenizer.ggml.model": None}), "mute.gguf")
    assert q8("verify", "m.gguf").out.splitlines()[-1] == "OK"
    ran = q8("verify", "mute.gguf")
    last = "OK as a file of tensors, but llama.cpp will not run it"
    assert (ran.status, ran.out.splitlines()[-1]) == (0, last)
    (failure,) = q8codec.verify_model("mute.gguf", require_runnable=True).failures
    assert failure.kind == "unrunnable"


def test_reads_that_overlap_in_any_way_share_their_bytes(monkeypatch):
    data, times_read = np.arange(200, dtype=np.uint8), np.zeros(200, int)

    class Counting(ArrayStore):
        def read_into(self, buffer, offset):
            times_read[offset : offset + buffer.size] += 1
            super().read_into(buffer, offset)

    store = together._Remembering(Counting(data))
    monkeypatch.setattr(together._in_hand, "reads", {store: []})
    for start, end in np.sort(np.random.default_rng(0).integers(201, size=(30, 2))).tolist():
        assert store.read(start, end - start).tolist() == data[start:end].tolist()
    assert times_read.max() == 1
