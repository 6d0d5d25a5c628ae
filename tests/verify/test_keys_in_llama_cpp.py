"""Verdicts on keys that the sweep cannot reach, held against llama-server b9222."""

from pathlib import Path

import numpy as np
import pytest

import q8codec
from checkpoints import TINY_LLAMA, rewritten
from family_goldens import small_model
from llama_server import serving

pytestmark = pytest.mark.llama


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = tmp_path_factory.mktemp("sound") / "m.gguf"
    return Path(q8codec.convert_model(TINY_LLAMA, path).outputs[0])


@pytest.fixture(autouse=True)
def no_debugger(monkeypatch):
    monkeypatch.setenv("GGML_NO_BACKTRACE", "1")


def completion(path):
    """The sampler's settings and the text that it picks, or None if the server does not start."""
    try:
        with serving("--model", path) as post:
            letters = "root ::= [a-z]{20}"  # the server refuses to send bytes that are no text
            reply = post("/completion", prompt=[5] * 9, n_predict=8, seed=1, grammar=letters)
    except RuntimeError:
        return None
    return reply["generation_settings"], reply["content"]


@pytest.fixture(scope="module")
def usual(sound):
    return completion(sound)


def with_last_token_twice(sound):
    with q8codec.open_gguf(sound) as model:
        tokens = model.metadata["tokenizer.ggml.tokens"]
        return [*tokens[:-1], tokens[-2]]


@pytest.mark.parametrize(
    ("key", "value", "is_harmless"),
    [
        ("tokenizer.ggml.padding_token_id", 99_999, True),
        ("general.sampling.top_k", np.uint32(40), True),
        ("general.sampling.temp", "0.8", True),
        ("llama.attention.sliding_window", 2, True),
        ("llama.rope.scaling.type", "none", True),
        ("general.sampling.top_k", np.uint32(3), False),
        ("general.sampling.temp", "0.5", False),
        ("llama.classifier.output_labels", [0.5], False),
        ("tokenizer.ggml.tokens", with_last_token_twice, False),
        ("tokenizer.ggml.pre", "mellum2", False),
    ],
)
def test_verify_passes_just_what_llama_cpp_runs_alike(sound, usual, key, value, is_harmless):
    path = rewritten(sound, {key: value(sound) if callable(value) else value})
    assert (completion(path) == usual) == q8codec.verify_model(path, sound).ok == is_harmless


@pytest.mark.parametrize(("end", "runs"), [("endfor", True), ("endfo", False)])
def test_a_broken_template_stops_llama_cpp(sound, end, runs):
    template = "{% for m in messages %}{{ m.content | strip }}{% " + end + " %}"
    path = rewritten(sound, {"tokenizer.chat_template": template})
    assert bool(completion(path)) == q8codec.verify_model(path, require_runnable=True).ok == runs


def test_a_reranker_that_names_no_pooling_still_heeds_add_sep_token(tmp_path):
    def score(path):
        with serving("--model", path, "--reranking") as post:
            return post("/rerank", query="hello", documents=["he"])["results"][0]["relevance_score"]

    q8codec.convert_model(small_model("xlm-roberta-reranker", tmp_path), tmp_path / "m.gguf")
    unnamed = {"bert.pooling_type": None, "bert.classifier.output_labels": None}
    source = rewritten(tmp_path / "m.gguf", unnamed).replace(tmp_path / "source.gguf")
    path = rewritten(source, {"tokenizer.ggml.add_sep_token": False})
    assert score(path) != score(source)
    assert not q8codec.verify_model(path, source)
