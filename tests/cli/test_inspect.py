"""The first screen of `q8 inspect`."""

import re

import numpy as np
import pytest

from q8codec import encode, write_gguf
from support import MODELS, TINY_LLAMA, TINY_Q8, normal


def overview(ran):
    return dict(re.split(r"  +", line) for line in ran.out.split("\n\n")[0].splitlines())


def test_it_starts_with_what_the_model_is(q8, tmp_path):
    keys = {
        "general.architecture": "moe",
        "general.name": "Mine",
        "general.type": "model",
        "general.file_type": 15,
        "moe.block_count": 2,
        "moe.expert_count": 8,
        "moe.context_length": 8192,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": list("abcdefghij"),
        "tokenizer.chat_template": "{{ a }}",
        "tokenizer.chat_template.tool_use": "{{ b }}",
        "tokenizer.chat_templates": ["tool_use"],
        "quantize.imatrix.file": "mine.imatrix",
        "quantize.imatrix.dataset": "wiki.txt",
    }
    write_gguf("m", {"a": encode(normal(8, 256), type="Q4_K")}, keys)
    kilobytes = (tmp_path / "m").stat().st_size / 1000
    assert overview(q8("inspect", "m")) == {
        "name": "Mine",
        "architecture": "moe, 2 layers, 8 experts",
        "format": "GGUF version 3",
        "size": f"{kilobytes:.1f} kB, 2,048 weights, 4.50 bits a weight",
        "file type": "Q4_K_M",
        "context": "8,192 tokens",
        "tokenizer": "gpt2 (smollm), 10 tokens",
        "chat template": "default, tool_use",
        "importances": "used, from mine.imatrix, measured on wiki.txt",
    }


@pytest.mark.parametrize("source", [TINY_Q8, MODELS / "split-q8-00002-of-00003.gguf", TINY_LLAMA])
def test_long_lists_need_all_and_json_has_everything(q8, source):
    brief, whole = q8("inspect", source).out, q8("inspect", source, "--all").out
    facts = q8("inspect", source, "--json").json
    assert len(brief.splitlines()) <= 24
    assert f"the {len(facts['tensors'])} tensors" in brief.splitlines()[-1]
    listed = {line.split("  ")[0] for line in whole.splitlines()}
    assert listed >= {*facts["metadata"], *(tensor["name"] for tensor in facts["tensors"])}


@pytest.mark.parametrize("value", [["a"] * 9, 1.5, "x" * 5000, np.int32(-3)])
def test_keys_of_odd_types_or_lengths_still_fit_the_screen(q8, value):
    names = "general.name general.file_type a.block_count a.context_length quantize.imatrix.file"
    names += " tokenizer.ggml.model tokenizer.ggml.tokens"
    write_gguf("m", {}, dict.fromkeys(names.split(), value) | {"general.architecture": "a"})
    ran = q8("inspect", "m")
    assert overview(ran)["importances"].startswith("used")
    assert max(map(len, ran.out.splitlines())) < 120
