"""The table's own facts. tests/verify/test_sweep.py holds its effects against llama.cpp."""

import re
from pathlib import Path

import gguf
import pytest

import llama_runtime
import q8codec
from checkpoints import TINY_LLAMA, rewritten
from llama_cpp import installed
from q8codec.convert.families import FAMILIES
from q8codec.llama_cpp import vocabulary
from q8codec.llama_cpp.keys import ARCHITECTURES, listed_keys


def test_each_family_was_held_against_the_table():
    assert {family.architecture for family in FAMILIES} == set(ARCHITECTURES)


@pytest.mark.llama
def test_each_name_is_one_of_llama_cpps():
    groups = [group for group in vars(gguf.Keys).values() if isinstance(group, type)]
    keys = [key for group in groups for key in vars(group).values() if isinstance(key, str)]
    keys += re.findall(r'"(\S+)"', installed("newer/src/llama-arch.cpp").read_text("utf-8"))
    theirs = {re.sub("{arch}|%s", "llama", key).replace("{id}", "0") for key in keys}
    assert set(listed_keys("llama")) - theirs == set()


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "m.gguf"
    return Path(q8codec.convert_model(TINY_LLAMA, path).outputs[0])


def loads(path, build):
    try:
        llama_runtime.Model(path, build=build, vocabulary_only=True).close()
    except RuntimeError:
        return False
    return True


@pytest.mark.llama
def test_which_splitting_rules_each_build_knows(sound):
    unknown = {build: set() for build in llama_runtime.BUILDS}
    for name in vocabulary.SPLITTERS:
        path = rewritten(sound, {vocabulary.SPLITTER: name})
        for build, names in unknown.items():
            names.update([] if loads(path, build) else [name])
    assert unknown == {"b9222": set(vocabulary.SPLITTERS_AFTER_B9222), "newer": set()}


@pytest.mark.llama
def test_which_texts_end_a_reply_in_each_build(sound):
    with q8codec.open_gguf(sound) as model:
        tokens = model.metadata[vocabulary.TOKENS][:]
    ends = {build: set() for build in llama_runtime.BUILDS}
    every = vocabulary.END_TEXTS | vocabulary.END_TEXTS_AFTER_B9222
    for text in every - set(tokens):
        path = rewritten(sound, {vocabulary.TOKENS: [*tokens[:-1], text]})
        for build, texts in ends.items():
            with llama_runtime.Model(path, build=build, vocabulary_only=True) as model:
                texts.update([text] if model.ends_generation(len(tokens) - 1) else [])
    assert ends == {"b9222": vocabulary.END_TEXTS - set(tokens), "newer": every - set(tokens)}
