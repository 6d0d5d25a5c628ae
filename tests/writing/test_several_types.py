"""Several types in one run: one read, the bytes of separate runs, and all files or none."""

import os
from pathlib import Path

import pytest

import mixes
from q8codec import DataError, FileError, convert_model, quantize_model
from q8codec.storage.atomic import Output
from q8codec.storage.stores import LocalFile
from support import TINY, TINY_LLAMA


def contents(summary):
    return [path.read_bytes() for path in summary.outputs]


@pytest.fixture
def model(tmp_path, monkeypatch):
    (tmp_path / "inputs").mkdir()
    mixes.write_inputs(tmp_path / "inputs", "tied")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "inputs/in.gguf"


@pytest.mark.parametrize(
    "options",
    [{}, {"imatrix": "inputs/imatrix.dat"}, {"split_size": "200K"}, {"keep": "blk.0.*"}],
    ids=str,
)
def test_each_file_has_the_bytes_of_a_run_of_its_own(model, options):
    types = ["Q8_0", "Q6_K", "Q4_K_M", "Q4_0"]
    summary = quantize_model(model, "all-{FTYPE}.gguf", type=types, threads=2, **options)
    assert list(summary.by_type) == types
    assert summary.bytes == sum(map(len, contents(summary)))
    for name, together in summary.by_type.items():
        alone = quantize_model(model, f"one-{name}.gguf", type=name, **options)
        assert contents(together) == contents(alone)
        assert (together.tensors, together.notes) == (alone.tensors, alone.notes)


def test_converting_to_floats_and_mixes_which_order_their_tensors_differently(q8):
    ran = q8("convert", TINY_LLAMA, "m.{ftype}.gguf", "--dtype", "bf16,q8_0, q4_0,Q8_0")
    assert [line.split()[0] for line in ran.out.splitlines()] == [
        *["type", "BF16", "Q8_0", "Q4_0", "wrote"]
    ]
    for name in ("bf16", "q8_0", "q4_0"):
        alone = convert_model(TINY_LLAMA, "alone.gguf", dtype=name, force=True)
        assert [Path(f"m.{name}.gguf").read_bytes()] == contents(alone)


def test_a_float_file_beside_the_others_is_spared_the_importances(model):
    both = quantize_model(model, "{ftype}.gguf", type="f32,q4_0", imatrix="inputs/imatrix.dat")
    assert contents(both.by_type["F32"]) == contents(quantize_model(model, "o.gguf", type="F32"))


def test_the_source_is_read_once(model, monkeypatch):
    read, sizes = LocalFile.read_into, []

    def counting(file, out, offset):
        sizes.append(out.nbytes)
        read(file, out, offset)

    monkeypatch.setattr(LocalFile, "read_into", counting)
    quantize_model(model, "one.gguf", type="Q6_K")
    once, sizes[:] = sum(sizes), []
    quantize_model(model, "{FTYPE}.gguf", type="Q8_0,Q6_K,Q4_K_M")
    assert sum(sizes) == once > model.stat().st_size / 2


def test_a_dry_run_is_one_table_and_needs_no_name(q8):
    ran = q8("quantize", TINY, "Q8_0,Q4_0", "--dry-run")
    header, large, small, total = ran.out.splitlines()
    assert header.split() == ["type", "size", "bits", "a", "weight", "file"]
    assert float(large.split()[3]) > 8.5 > float(small.split()[3]) > 4.5
    assert total.startswith("would write 2 files")
    assert q8("convert", TINY_LLAMA, "--dtype", "q8_0,f16", "--dry-run").status == 0
    assert os.listdir() == []


def test_a_note_on_some_of_the_types_names_them(tmp_path):
    summary = quantize_model(TINY, tmp_path / "{ftype}.gguf", type="Q8_0,Q4_K_M", dry_run=True)
    assert [note.split(":")[0] for note in summary.notes] == ["Q4_K_M"]


def test_a_type_may_name_a_folder_and_one_type_fills_the_name_too(q8):
    for folder in ("Q8_0", "Q4_0"):
        os.mkdir(folder)
    assert q8("quantize", TINY, "{FTYPE}/m.gguf", "Q8_0,Q4_0").status == 0
    assert q8("quantize", TINY, "m-{ftype}.gguf").status == 0
    assert Path("m-q8_0.gguf").read_bytes() == Path("Q8_0/m.gguf").read_bytes()
    assert os.listdir("Q4_0") == ["m.gguf"]


def test_what_stops_one_type_stops_them_all_before_any_work(model):
    def refused(error, message, dest, types):
        with pytest.raises(error, match=message):
            quantize_model(model, dest, type=types, progress=pytest.fail)

    refused(DataError, "put {FTYPE} into the name", "m.gguf", "Q8_0,Q4_0")
    refused(DataError, "Q2_K_S: .*importance", "{FTYPE}.gguf", "Q8_0,Q2_K_S")
    refused(DataError, "type must be", "{FTYPE}.gguf", [])
    Path("Q4_0.gguf").touch()
    refused(FileError, "Q4_0.gguf exists", "{FTYPE}.gguf", "Q8_0,Q4_0")
    assert sorted(os.listdir()) == ["Q4_0.gguf", "inputs"]


@pytest.mark.parametrize("split_size", [None, "200K"])
def test_if_the_last_cannot_be_named_the_earlier_release_stays(model, monkeypatch, split_size):
    options = {"type": "Q8_0,Q4_0", "split_size": split_size}
    earlier = quantize_model(model, "{FTYPE}.gguf", set={"general.name": "a"}, **options)
    before, take_name = contents(earlier), Output.take_name

    def fail_for_the_last(output):
        if output.path == earlier.by_type["Q4_0"].outputs[0]:
            raise FileError("no room")
        take_name(output)

    monkeypatch.setattr(Output, "take_name", fail_for_the_last)
    with pytest.raises(FileError, match="no room"):
        quantize_model(model, "{FTYPE}.gguf", set={"general.name": "b"}, force=True, **options)
    assert contents(earlier) == before
    assert len(os.listdir()) == len(before) + 1
