import struct

import numpy as np
import pytest

import llama_cpp
from q8codec import verify_model, write_gguf
from support import TINY_Q8, f32, normal, raw_gguf, string, u32

X = normal(2, 64)


def text(value):
    return struct.pack("<I", 8) + string(value)


def u16(value):
    return struct.pack("<IH", 2, value)


def i32(value):
    return struct.pack("<Ii", 5, value)


ARCHITECTURE = "general.architecture", text("llama")
# The least that llama-quantize needs, which reads files with llama.cpp's own loader.
LLAMA = [
    ARCHITECTURE,
    *((f"llama.{key}", u32(1)) for key in ("context_length", "embedding_length", "block_count")),
    ("llama.attention.layer_norm_rms_epsilon", struct.pack("<If", 6, 1e-5)),
]
# For each case, words of the objection (none if it loads) and what the file holds.
CASES = {
    "longest name": ("", {"tensors": [f32("é" * 31 + "n", X)]}),
    "odd but sound": ("", {"tensors": [("scalar", (), 0, bytes(4))], "alignment": 4, "version": 2}),
    "rank 4": ("", {"tensors": [f32("t", X.reshape(2, 2, 2, 16))]}),
    "no columns": ("", {"tensors": [f32("a", X), f32("t", X[0, :0])]}),
    "last known type": ("", {"tensors": [("t", (128,), 41, bytes(18))]}),
    "unpadded end": ("", {"tensors": [f32("t", X[0, :3])], "cut": 20}),
    "one name with a NUL": ("", {"tensors": [f32("a\0b", X), f32("b\0b", X)]}),
    "keys alike": ("", {"pairs": [("k\0a", u32(1)), ("k\0b", u32(1))]}),
    "merged shards": ("", {"pairs": [("split.count", u16(0))]}),
    "names alike": ("up to a NUL ('a\\x00c')", {"tensors": [f32("a\0b", X), f32("a\0c", X)]}),
    "name and prefix": ("up to a NUL", {"tensors": [f32("a\0b", X), f32("a", X)]}),
    "long names": (
        f"name over 63 bytes ('{'é' * 32}' and 1 more)",
        {"tensors": [f32("é" * 32, X), f32("n" * 64, X)]},
    ),
    "rank 5": ("rank over 4", {"tensors": [f32("t", X.reshape(2, 2, 2, 2, 8))]}),
    "no rows": ("no rows", {"tensors": [f32("t", X[:0])]}),
    "newer type": ("does not know", {"tensors": [("t", (64,), 42, bytes(18))]}),
    "retired type": ("does not know", {"tensors": [("t", (32,), 4, bytes(32))]}),
    "nested array": ("nested array", {"pairs": [("k", bytes([9, 0, 0, 0, 9, *[0] * 11]))]}),
    "empty key": ("an empty key", {"pairs": [("", u32(1))]}),
    "wide alignment": ("not a U32", {"pairs": [("general.alignment", struct.pack("<IQ", 10, 32))]}),
    "gap": ("back to back", {"tensors": [f32("a", X), f32("b", X)], "offsets": [0, 1024]}),
    "empty past the end": (
        "beyond the end",
        {"tensors": [f32("a", X[0, :3]), f32("b", X[0, :0])], "cut": 1},
    ),
    "wide count": ("split.count must be stored as U16", {"pairs": [("split.count", u32(1))]}),
}
# The types of split.no in the second shard, and of split.tensors.count.
SPLITS = {
    "sound": ("", u16(1), i32(2)),
    "wide number": ("split.no must be stored as U16", u32(1), i32(2)),
    "unsigned total": ("split.tensors.count must be stored as I32", u16(1), u32(2)),
    "no total": ("split.tensors.count must be stored as I32", u16(1), None),
}


def written(case, folder):
    if case in SPLITS:
        words, number, total = SPLITS[case]
        shared = [("split.count", u16(2))] + [("split.tensors.count", total)] * bool(total)
        raw_gguf(folder / "m-00002-of-00002.gguf", [f32("b", X)], [("split.no", number), *shared])
        first = [*LLAMA, ("split.no", u16(0)), *shared]
        return words, raw_gguf(folder / "m-00001-of-00002.gguf", [f32("a", X)], first)
    words, contents = CASES[case]
    contents = {"tensors": [f32("t", X)]} | contents
    cut, pairs = contents.pop("cut", 0), contents.pop("pairs", [])
    path = raw_gguf(folder / "m", pairs=LLAMA + pairs, **contents)
    path.write_bytes(path.read_bytes()[: -cut or None])
    return words, path


@pytest.mark.parametrize("case", [*CASES, *SPLITS])
def test_what_llama_cpp_would_not_read_is_said(tmp_path, case):
    words, path = written(case, tmp_path)
    report = verify_model(path, path)
    assert (report.ok, report.ggml_loads) == (True, not words)
    assert [words in objection for objection in report.ggml_objections] == [True] * bool(words)
    assert verify_model(path, path, require_ggml=True).ok == (not words)


@pytest.mark.llama
@pytest.mark.parametrize("case", [*CASES, *SPLITS])
def test_llama_cpp_agrees(tmp_path, case):
    words, path = written(case, tmp_path)
    if words:
        with pytest.raises(RuntimeError):
            llama_cpp.run("llama-quantize", path, tmp_path / "out", "COPY")
    else:
        llama_cpp.run("llama-quantize", path, tmp_path / "out", "COPY")


def test_big_endian_files_are_objected_to(tmp_path):
    path = raw_gguf(tmp_path / "m", [f32("t", X.astype(">f4"))], order=">")
    assert verify_model(path).ggml_objections == ["big-endian data, on a little-endian machine"]


RUNNABLE = {
    "general.architecture": "olmo",
    **{f"olmo.{name}": 2 for name in ("context_length", "embedding_length", "block_count")},
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.tokens": ["a", "b"],
    "tokenizer.ggml.merges": ["a b"],
}
NO_TOKENIZER = {"tokenizer.ggml.model": None}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, None),
        ({"general.architecture": None}, "no architecture"),
        ({"general.architecture": ""}, "no architecture"),
        ({"general.architecture": 1}, "no architecture"),
        ({"general.architecture": "olmoo"}, "lacks a size ('olmoo.context_length' and 2 more)"),
        (
            {"tokenizer.ggml.eos_token_id": 1.0},
            "'tokenizer.ggml.eos_token_id' is F32 in place of U32",
        ),
        ({"olmo.block_count": np.int32(2)}, "is I32 in place of U32"),
        ({"tokenizer.ggml.add_bos_token": 1}, "is U32 in place of BOOL"),
        ({"olmo.attention.sliding_window": [1, 2], "general.sampling.top_k": 5}, None),
        ({"tokenizer.chat_template": "{% if x %}\n{% endfo %}"}, "template is broken"),
        ({"tokenizer.chat_template.rerank": "{query}{{document}"}, None),
        ({"general.name": "distilled-from-phi-3"}, "whose tokens it lacks ('<unk>' and 3 more)"),
        (NO_TOKENIZER, "no tokenizer"),
        (NO_TOKENIZER | {"general.type": "adapter"}, None),
        (NO_TOKENIZER | {"general.architecture": "clip"}, None),
        ({"tokenizer.ggml.model": "bpe"}, "is 'bpe', which llama.cpp does not know"),
        ({"tokenizer.ggml.tokens": None}, "no tokens"),
        ({"tokenizer.ggml.merges": None}, "no merges"),
        ({"tokenizer.ggml.pre": "mine"}, "no rule for splitting text named 'mine'"),
        ({"tokenizer.ggml.pre": "starcoder"}, None),
        ({"tokenizer.ggml.pre": "mine", "tokenizer.ggml.model": "llama"}, None),
    ],
)
def test_what_llama_cpp_would_not_run_is_said(tmp_path, changes, words):
    keys = {key: value for key, value in (RUNNABLE | changes).items() if value is not None}
    write_gguf(tmp_path / "m", {"t": X}, keys)
    report = verify_model(tmp_path / "m")
    assert report.ok
    assert [words in each for each in report.llama_cpp_objections] == [True] * bool(words)


def test_a_vocabulary_alone_is_no_model(tmp_path):
    write_gguf(tmp_path / "m", {}, RUNNABLE)
    report = verify_model(tmp_path / "m")
    assert (report.ggml_loads, report.llama_cpp_objections) == (True, ["it has no tensors"])
    assert verify_model(TINY_Q8).ggml_loads
