import struct

import numpy as np
import pytest

from q8codec import diff_models, verify_model, write_gguf
from support import f32, normal, raw_gguf, u32

X = normal(2, 32)
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}{% endfor %}"
KEYS = {
    "general.architecture": "llama",
    "general.name": "a model",
    "llama.block_count": 30,
    "llama.rope.freq_base": 10000.0,
    "llama.scores": [0.0, float("nan")],
    "tokenizer.ggml.tokens": ["a", "b\0c", "d"],
    "tokenizer.chat_template": TEMPLATE,
    "note": "x\0y",
}


@pytest.fixture
def verified(tmp_path):
    def run(changes):
        keys = {key: value for key, value in (KEYS | changes).items() if value is not None}
        write_gguf(tmp_path / "source", {"t": X}, KEYS)
        write_gguf(tmp_path / "model", {"t": X}, dict(reversed(keys.items())))
        return verify_model(tmp_path / "model", tmp_path / "source")

    return run


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("tokenizer.ggml.tokens", None, "removed: 3 items (array of STRING)"),
        ("general.architecture", None, "removed: 'llama' (STRING)"),
        ("general.architecture", "qwen2", "changed: from 'llama' to 'qwen2'"),
        ("llama.block_count", 99, "changed: from 30 to 99"),
        ("llama.block_count", np.int32(30), "retyped: from 30 (U32) to 30 (I32)"),
        ("llama.rope.freq_base", 10000, "retyped: from 10000 (F32) to 10000 (U32)"),
        ("llama.rope.freq_base", 0x461C4000, "retyped: from 10000 (F32) to 1176256512 (U32)"),
        ("llama.rope.freq_base", 10000.001, "changed: from 10000 to 10000.001"),
        ("llama.rope.scaling.factor", 2.0, "added: 2 (F32)"),
        ("llama.split", True, "added: True (BOOL)"),
        ("llama.scores", [-0.0, float("nan")], "changed: at item 0, from 0 to -0"),
        ("llama.scores", [0, 1], "retyped: from 2 items (array of F32) to 2 items (array of I32)"),
        ("tokenizer.ggml.tokens", ["a", "b\0c"], "changed: from 3 items to 2 items"),
        ("tokenizer.ggml.tokens", ["a", "b\0c", "e"], "changed: at item 2, from 'd' to 'e'"),
        ("tokenizer.ggml.tokens", ["a", "b", "e"], "changed: at item 1, from 'b\\x00c' to 'b'"),
        ("note", "x\0z", "changed: from 'x\\x00y' to 'x\\x00z'"),
        ("note", ["x"], "retyped: from 'x\\x00y' (STRING) to 1 items (array of STRING)"),
        ("note", TEMPLATE, f"changed: from 'x\\x00y' to '{TEMPLATE[:40]}'..."),
        (
            "tokenizer.chat_template",
            TEMPLATE[:-12],
            "changed: at character 70, from ...'content }}{% endfor %}' to ...'content }}'",
        ),
    ],
)
def test_a_key_that_differs_fails_by_name(verified, key, value, words):
    report = verified({key: value})
    assert [each.partition(", so ")[0] for each in report.failures] == [f"key {key!r} was {words}"]
    assert report.exact is False
    assert report.matching_keys == len(KEYS) - (key in KEYS)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.name", None),
        ("general.license", "mit"),
        ("tokenizer.ggml.tokens", ["a", "b", "d"]),  # llama-quantize cuts text at a NUL
        ("note", "x"),
    ],
)
def test_a_harmless_difference_is_listed(verified, key, value):
    report = verified({key: value})
    assert (report.ok, report.exact) == (True, True)
    assert report.notes == [f"these keys differ harmlessly: {key}"]


def test_what_any_quantizer_writes_is_passed_over(verified):
    stamps = {"general.file_type": 7, "quantize.imatrix.file": "m", "split.count": np.uint16(0)}
    report = verified(stamps)
    assert (report.ok, report.notes) == (True, [])


def test_byte_order_and_the_spelling_of_true_do_not_count(tmp_path):
    def model(name, order, true):
        pairs = [("n", u32(1, order)), ("flag", struct.pack(f"{order}IB", 7, true))]
        return raw_gguf(tmp_path / name, [f32("t", X.astype(f"{order}f4"))], pairs, order=order)

    plain = model("plain", "<", 1)
    for other in (model("big", ">", 1), model("two", "<", 2)):
        assert verify_model(other, plain).matching_keys == 2
        assert verify_model(plain, other).exact
        assert diff_models(plain, other).same
