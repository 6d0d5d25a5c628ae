"""Where Windows differs: files in use, paths, code pages, pipes and stacks. Most run anywhere."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from q8codec import FileError, open_gguf, quantize_model, write_gguf
from q8codec.judging.selftest import Goldens
from support import MODELS, Q8, TINY, TINY_LLAMA, TINY_Q8, normal

WINDOWS = pytest.mark.skipif(os.name != "nt", reason="other systems replace a file that is open")
FIRST_SHARD = MODELS / "split-00001-of-00003.gguf"
TEXT = "café ▁模型 \N{LLAMA}\n{{ x }}\r\n"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("use", ["open", "mapped"])
def test_a_file_in_use_is_replaced_or_refused_and_its_reader_loses_nothing(q8, use):
    shutil.copy(TINY, "out.gguf")
    model = open_gguf("out.gguf")
    tensor = next(iter(model.tensors.values()))
    before = tensor.raw.tobytes()
    if use == "mapped":
        mapped = tensor.raw
        model.close()
    ran = q8("quantize", TINY, "out.gguf", "--force")
    assert (mapped if use == "mapped" else tensor.raw).tobytes() == before
    if os.name == "nt":
        assert ran.status == 2
        assert "cannot replace out.gguf: a program has it open or mapped" in ran.err
        assert contents(Path()) == {"out.gguf": TINY.read_bytes()}
        mapped = model.close()
        assert q8("quantize", TINY, "out.gguf", "--force").status == 0
    assert contents(Path()) == {"out.gguf": TINY_Q8.read_bytes()}


@WINDOWS
@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("when", ["before the run", "during the run"])
def test_one_open_shard_keeps_all_the_old_ones(tmp_path, number, when):
    def quantize(**options):
        return quantize_model(FIRST_SHARD, tmp_path / "m.gguf", keep_split=True, **options)

    shards, opened = quantize().outputs, []
    for shard in shards:
        shard.write_text("earlier")
    before = contents(tmp_path)

    def hold(*_):
        opened.append(open(shards[number], "rb"))  # noqa: SIM115

    if when == "before the run":
        hold()
    with pytest.raises(FileError, match=rf"0000{number + 1}-of-00003\.gguf: a program has it open"):
        quantize(force=True, progress=hold)
    for file in opened:
        file.close()
    assert contents(tmp_path) == before
    quantize(force=True)
    assert [data[:4] for data in contents(tmp_path).values()] == [b"GGUF"] * 3


@pytest.mark.parametrize(
    "folder",
    ["Zoë's 模型 \N{LLAMA} [1] & 100%", "/".join(["a long name" * 5] * 6)],
    ids=["odd", "long"],
)
def test_converting_and_verifying_in_an_awkward_folder(tmp_path, folder):
    folder = tmp_path / folder
    try:
        source = shutil.copytree(TINY_LLAMA, folder / TINY_LLAMA.name)
    except OSError:
        assert len(str(folder)) > 260
        pytest.skip("needs long paths, which Windows has off by default")
    for place, model in ((folder, source), (tmp_path, TINY_LLAMA)):
        subprocess.run([*Q8, "convert", model, place / "é.gguf"], check=True)
    assert (folder / "é.gguf").read_bytes() == (tmp_path / "é.gguf").read_bytes()
    subprocess.run([*Q8, "verify", folder / "é.gguf", "--source", source], check=True)


@pytest.mark.parametrize("code_page", ["cp1252", "cp437"])
def test_text_that_a_code_page_lacks_is_escaped_and_raw_text_is_untouched(tmp_path, code_page):
    def q8(*arguments):
        environment = os.environ | {"PYTHONIOENCODING": code_page}
        return subprocess.run([*Q8, *arguments], capture_output=True, cwd=tmp_path, env=environment)

    write_gguf(tmp_path / "模.gguf", {"é模": normal(2, 32)}, metadata={"text": TEXT})
    assert "é\\u6a21" in q8("inspect", "模.gguf").stdout.decode(code_page)
    assert "é\\u6a21: No such file" in q8("inspect", "é模").stderr.decode(code_page)
    assert json.loads(q8("inspect", "模.gguf", "--key", "text").stdout) == TEXT
    assert q8("inspect", "模.gguf", "--key", "text", "--raw").stdout == TEXT.encode()


def test_a_reader_that_has_gone_ends_the_command_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*Q8, "inspect", TINY], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_every_encoder_fits_a_new_threads_stack():
    """Windows gives a thread its stack a page at a time, so a large frame must probe each one."""
    goldens = Goldens()
    with ThreadPoolExecutor(1) as new_thread:
        for result in new_thread.map(goldens.type_case, goldens.manifest["encoders"]):
            assert all(result.passed.values()), result
