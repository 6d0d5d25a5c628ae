"""What every command that writes has in common: its options, and what it refuses."""

import itertools
import json
import os
import shutil
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import llama_cpp
import mixes
from q8codec import DataError, FileError, convert_model, edit_model, open_gguf, quantize_model
from q8codec.files.tensor import PIECE_VALUES
from q8codec.files.walk import Job, walk
from q8codec.transforms import derived
from support import TINY, TINY_LLAMA, TINY_Q8, normal

WRITERS = [("quantize", TINY), ("dequantize", TINY_Q8), ("edit", TINY_Q8), ("convert", TINY_LLAMA)]


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(TINY_LLAMA, tmp_path / "model"))


@pytest.mark.parametrize(("command", "source"), WRITERS)
def test_the_same_options(q8, command, source):
    assert "threads must be" in q8(command, source, "o.gguf", "--threads", 0).err
    planned = q8(command, source, "o.gguf", "--split-size", "60K", "--dry-run", "--json").json
    assert os.listdir() == []
    assert q8(command, source, "o.gguf", "--split-size", "60K", "--json").json == planned
    assert len(planned["outputs"]) == len(os.listdir()) > 1


@pytest.mark.parametrize(("command", "source"), WRITERS)
def test_older_files_of_the_same_name_are_named(q8, command, source):
    Path("other-00001-of-00009.gguf").touch()
    assert "older" not in q8(command, source, "o.gguf").err
    assert "output: o.gguf\n" in q8(command, source, "o.gguf", "--split-size", "60K", "-f").err
    assert "output: o-00001-of-" in q8(command, source, "o.gguf", "--force").err


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0", "f16", "bf16", "f32"])
@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.mlp.up_proj.weight"])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "-infinity")])
def test_convert_refuses_what_is_not_finite(folder, dtype, name, value, word):
    weights = {
        k: v.astype(ml_dtypes.bfloat16)
        for k, v in load_file(TINY_LLAMA / "model.safetensors").items()
    }
    weights[name].flat[3] = value
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(DataError, match=rf"{name}': .*{word} at index (3|\(0, 3\))"):
        convert_model(folder, folder / "out.gguf", dtype=dtype)


@pytest.mark.parametrize("name", sorted(path.name for path in TINY_LLAMA.glob("*.json")))
def test_no_file_of_the_model_is_an_output(folder, name):
    with pytest.raises(FileError, match="is the input"):
        convert_model(folder, folder / name, force=True)


@pytest.mark.parametrize(
    ("option", "name"),
    [("imatrix", "imatrix.dat"), ("tensor_type_file", "types.txt"), ("like", "like.gguf")],
)
def test_no_file_behind_an_option_is_an_output(tmp_path, option, name):
    mixes.write_inputs(tmp_path, "tied")
    source, path = tmp_path / "in.gguf", tmp_path / name
    quantize_model(source, tmp_path / "like.gguf")
    with pytest.raises(FileError, match="is the input"):
        quantize_model(source, path, force=True, **{option: path})
    summary = quantize_model(source, tmp_path / "out", **{option: path})
    assert summary.source_bytes == source.stat().st_size


def test_a_setting_that_is_written_to_meanwhile(folder):
    with pytest.raises(FileError, match=r"config\.json was changed"):
        convert_model(
            folder, folder / "out", progress=lambda *_: os.utime(folder / "config.json", (0, 0))
        )


@pytest.mark.parametrize(
    "weights",
    ["2_Dense/model.safetensors", "dense/pytorch_model.bin", "3_Router/q/model.safetensors"],
)
def test_quantize_drops_no_layer_in_a_sub_folder(folder, weights):
    (folder / weights).parent.mkdir(parents=True)
    save_file({"linear.weight": normal(2, 32)}, folder / weights)
    (folder / "modules.json").write_text(
        json.dumps([{"path": ""}, {"path": weights.split("/")[0]}])
    )
    with pytest.raises(FileError, match=f"name one: model.safetensors, {weights}"):
        quantize_model(folder, folder / "out")
    quantize_model(folder / "model.safetensors", folder / "out")


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), PermissionError(13, "in use")])
@pytest.mark.parametrize("takes_effect", [False, True])
def test_shards_are_replaced_all_or_none(tmp_path, monkeypatch, stop, takes_effect):
    """Each renaming in turn is the one that fails."""

    def write(name):
        out = tmp_path / "o.gguf"
        return edit_model(TINY_Q8, out, set={"general.name": name}, split_size="40K", force=True)

    first = write("old").outputs[0]
    old, replace = shards(tmp_path), os.replace
    for failing in range(2 * len(old)):
        left = [failing]

        def failing_replace(*paths, left=left):
            left[0] -= 1
            if left[0] != -1 or takes_effect:
                replace(*paths)
            if left[0] == -1:
                raise stop

        monkeypatch.setattr(os, "replace", failing_replace)
        with pytest.raises((KeyboardInterrupt, FileError)):
            write("new")
        assert shards(tmp_path) == old
    monkeypatch.undo()
    write("new")
    with open_gguf(first) as model:
        assert (model.metadata["general.name"], shards(tmp_path).keys()) == ("new", old.keys())


def test_no_mixture_of_shards_has_a_first_one(tmp_path, monkeypatch):
    """What a kill or a power cut would leave, after each renaming."""
    out, options = tmp_path / "o.gguf", {"split_size": "40K", "force": True}
    outputs = edit_model(TINY_Q8, out, **options).outputs
    old, replace, states = [path.stat().st_ino for path in outputs], os.replace, []

    def watched(*paths):
        replace(*paths)
        pairs = zip(outputs, old, strict=True)
        states.append([path.stat().st_ino == was if path.exists() else None for path, was in pairs])

    monkeypatch.setattr(os, "replace", watched)
    edit_model(TINY_Q8, out, **options)
    assert [state[0] for state in states[:-1]] == [None] * (2 * len(outputs) - 1)
    assert states[-1] == [False] * len(outputs)


@pytest.mark.skipif(os.name != "posix", reason="needs a lock on a folder")
def test_two_runs_do_not_name_their_shards_at_once(tmp_path, monkeypatch):
    out, replace, writers = tmp_path / "o.gguf", os.replace, []
    options = {"split_size": "40K", "force": True}
    second = threading.Thread(target=lambda: edit_model(TINY_Q8, out, **options))

    def watched(*paths):
        writers.append(threading.get_ident())
        if len(writers) == 1:
            second.start()
            second.join(0.5)  # time enough to overtake, if it could
        replace(*paths)

    monkeypatch.setattr(os, "replace", watched)
    edit_model(TINY_Q8, out, **options)
    second.join()
    assert len(list(itertools.groupby(writers))) == 2


@pytest.mark.parametrize(("command", "source"), [WRITERS[0], WRITERS[-1]])
@pytest.mark.parametrize(
    "name", ["m-q4_k_m", "m-f16", "m.BF16", "fp16", "m-IQ2_XS", "m-UD-Q4_K_XL", "m_mxfp4"]
)
def test_a_file_named_after_another_type_needs_its_type(q8, command, source, name):
    assert "but would be Q8_0, the default" in q8(command, source, f"{name}.gguf").err
    assert q8(command, source, f"{name}-to-q8.gguf", "--dry-run").status == 0


def test_so_does_one_from_python_or_of_bare_blocks(q8):
    for call, source in [(quantize_model, TINY), (convert_model, TINY_LLAMA)]:
        with pytest.raises(DataError, match="named as F16, but would be Q8_0"):
            call(source, "m-f16.gguf")
    assert quantize_model(TINY, "from-f16.gguf", type="Q8_0", dry_run=True)
    assert quantize_model(TINY, "sales-q1_2026-f160.gguf", dry_run=True)
    assert "named as BF16, but would be F32" in q8("dequantize", TINY_Q8, "m-bf16.gguf").err
    assert q8("dequantize", TINY_Q8, "from-Q8_0.safetensors").status == 0
    np.save("x.npy", normal(2, 32))
    assert "named as Q4_0" in q8("encode", "x.npy", "x.q4_0").err
    assert q8("encode", "x.npy", "x.q4_0", "--type", "q4_0").status == 0


@pytest.mark.parametrize("command", [command for command, _ in WRITERS])
def test_an_output_that_cannot_be_written_is_refused_before_the_source_is_looked_for(q8, command):
    Path("o.gguf").touch()
    assert "o.gguf exists" in q8(command, "absent", "o.gguf").err
    for more in ([], ["--split-size", "1G"]):
        assert "cannot write" in q8(command, "absent", "nowhere/o.gguf", *more).err


@pytest.mark.parametrize("words", ["Q8_0 384", "Q8_0 -1", "Q8_0 0", "--max-buffer-size 64 Q8_0"])
def test_llama_quantizes_thread_counts_and_buffer_size_change_nothing(q8, words):
    assert q8("quantize", TINY, "o.gguf", *words.split()).status == 0
    assert Path("o.gguf").read_bytes() == TINY_Q8.read_bytes()


@pytest.mark.parametrize("source", [TINY, TINY_Q8])
def test_copy_keeps_every_tensor_and_the_file_type(q8, source):
    assert (ran := q8("quantize", source, "o.gguf", "copy")).status == 0
    assert ran.err == ""
    with open_gguf(source) as before, open_gguf("o.gguf") as after:
        assert after.metadata["general.file_type"] == before.metadata["general.file_type"]
        for name, tensor in before.tensors.items():
            assert after.tensors[name].raw.tobytes() == tensor.raw.tobytes()


@pytest.mark.llama
@pytest.mark.parametrize("source", [TINY, TINY_Q8])
def test_copy_gives_llama_quantizes_file(q8, source):
    llama_cpp.run("llama-quantize", source, "theirs.gguf", "COPY")
    q8("quantize", source, "ours.gguf", "COPY")
    assert Path("ours.gguf").read_bytes() == Path("theirs.gguf").read_bytes()


def test_tensors_that_are_read_in_order_still_share_the_threads():
    """Each job waits for the other to be at work, which one thread could never be."""
    both = threading.Barrier(2, timeout=60)

    class Meeting(Job):
        def work(self, piece, scratch):
            both.wait()
            return threading.get_ident()

        def record(self, piece, thread):
            threads.append(thread)

    matrix, threads = derived.constant("a", np.zeros((2, PIECE_VALUES))), []
    walk([Meeting(derived.transposed(matrix)) for _ in range(2)], threads=2)
    assert threads[0] == threads[1] != threads[2] == threads[3]
