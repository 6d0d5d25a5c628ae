"""The keys that come from the model card, and the size label."""

import math
from contextlib import closing
from types import SimpleNamespace

import gguf
import pytest

import q8codec
from q8codec.convert.card import read_card
from q8codec.convert.size import size_label
from q8codec.storage.folders import LocalFolder
from support import python

CARD = """\
---
license: other
license_name: tiny-licence
license_link: https://example.org/LICENSE
model_creator: Zoë
base_model:
- mistralai/Mistral-7B-v0.1
- https://huggingface.co/HuggingFaceTB/SmolLM2-135M
- name: Described
  doi: 10.1000/1
datasets: squad
language:
- en
- no
tags: [chat, "1.10"]
pipeline_tag: text-generation
model-index:
- results: [{value: 0.5}]
---
# A tiny model

---
license: mit
---
"""


def card_of(folder, text):
    (folder / "README.md").write_bytes(text.encode() if isinstance(text, str) else text)
    opened = LocalFolder(folder)
    with closing(opened.inputs):
        return read_card(opened)[:2]


def keys_of(folder, header):
    keys, notes = card_of(folder, f"---\n{header}\n---\n")
    assert notes == []
    return {key.removeprefix("general."): value for key, value in keys.items()}


def general_keys(path):
    fields = gguf.GGUFReader(path).fields
    return {k: (f.types, f.contents()) for k, f in fields.items() if k.startswith("general.")}


def test_the_keys_are_those_of_llama_cpps_converter(folder, tmp_path):
    (folder / "README.md").write_bytes(CARD.encode())
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    gguf.Metadata.load(model_path=folder).set_gguf_meta_model(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    expected = general_keys(tmp_path / "theirs.gguf")
    del expected["general.name"]  # ours is the folder's, as it is spelled

    assert q8codec.convert_model(folder, tmp_path / "ours.gguf").notes == []
    found = general_keys(tmp_path / "ours.gguf")
    assert {key: found.get(key) for key in expected} == expected
    assert found["general.languages"][1] == ["en", "no"]
    assert found["general.size_label"][1] == "70K"
    assert q8codec.verify_model(tmp_path / "ours.gguf", folder).ok


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_card_saved_on_windows(tmp_path, encoding):
    expected = card_of(tmp_path, CARD)
    assert card_of(tmp_path, CARD.replace("\n", "\r\n").encode(encoding)) == expected


def test_only_the_header_is_read(tmp_path):
    expected = card_of(tmp_path, CARD)
    assert card_of(tmp_path, CARD.encode() + b"caf\xe9 " * 1_000_000) == expected


@pytest.mark.parametrize("text", ["", "# No header\n---\nlicense: mit\n---\n", "---\n---\n"])
def test_a_card_without_fields(tmp_path, text):
    assert card_of(tmp_path, text) == ({}, [])


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("license: [mit, apache-2.0]", {"license": "mit,apache-2.0"}),
        ("license:\ntags: []\nbase_model: null\nlanguage: ~", {}),
        ("language: [no, on]\nversion: 1.10", {"version": "1.10", "languages": ["no", "on"]}),
        ("tags:\n\t- a\npipeline_tag: a", {"tags": ["a"]}),
        ("x: &x mit\nlicense: *x", {"license": "mit"}),
        ("license: !!python/name:os.getcwd mit", {"license": "mit"}),
        ("base_model: /home/me/Base", {"base_model.count": 1, "base_model.0.name": "Base"}),
        (r"base_model: C:\Users\me\Base", {"base_model.count": 1, "base_model.0.name": "Base"}),
    ],
)
def test_fields_as_people_write_them(tmp_path, header, expected):
    assert keys_of(tmp_path, header) == expected


def test_a_data_sets_link_leads_to_it(tmp_path):
    link = keys_of(tmp_path, "datasets: allenai/c4")["dataset.0.repo_url"]
    assert link == "https://huggingface.co/datasets/allenai/c4"


DAMAGED = {
    "in line 3": "---\nlicense: mit\ntags: a: b\n---\n",
    "does not end": "---\nlicense: mit\n",
    "not a list of fields": "---\n- mit\n---\n",
    "in line 5": "---\nmodel-index:\n- name: a\n  results: []\ntags: a: b\n---\n",
    "YAML is damaged": "---\ntags: " + "[" * 5000 + "\n---\n",
    "no licence": "---\nlicense: \x1b[31m\n---\n",
    "not UTF-8": b"---\nlicense: caf\xe9\n---\n",
}


@pytest.mark.parametrize("words", DAMAGED)
def test_a_card_that_cannot_be_read_gets_a_note(folder, tmp_path, words):
    card_of(folder, DAMAGED[words])
    (note,) = q8codec.convert_model(folder, tmp_path / "out.gguf").notes
    assert "README.md was not read" in note
    assert words in note


@pytest.mark.parametrize("field", ["tags: {a: b}", "tags: [[a]]", "datasets: [{name: [a]}]"])
def test_a_bad_field_costs_only_itself(tmp_path, field):
    keys, (note,) = card_of(tmp_path, f"---\nlicense: mit\n{field}\n---\n")
    assert keys == {"general.license": "mit"}
    assert f"left out the field {field.partition(':')[0]} of README.md" in note


def test_yaml_is_imported_only_for_a_card(folder):
    code = "import sys, q8codec; q8codec.convert_model(*sys.argv[1:]); print(*sys.modules)"
    assert "yaml" not in python(code, folder, folder / "without.gguf").split()
    card_of(folder, CARD)
    assert "yaml" in python(code, folder, folder / "with.gguf").split()


def of_shapes(shapes):
    return {
        name: SimpleNamespace(shape=shape, size=math.prod(shape)) for name, shape in shapes.items()
    }


@pytest.mark.parametrize(
    ("name", "count", "label"),
    [
        ("Qwen2.5-7B-Instruct", 7_615_000_000, "7B"),
        ("Qwen3-30B-A3B", 30_500_000_000, "30B-A3B"),
        ("Mixtral-8x7B-v0.1", 46_700_000_000, "8x7B"),
        ("gemma-3-270m-it", 268_000_000, "270M"),
        ("gemma-4-E2B-it", 4_600_000_000, "E2B"),
        ("Phi-3-mini-128k-instruct", 3_821_000_000, "3.8B"),
        ("Qwen2.5-7B-Instruct-1M", 7_615_000_000, "7B"),
        ("merged", 134_515_008, "135M"),
    ],
)
def test_the_size_label(name, count, label):
    assert size_label(name, of_shapes({"token_embd.weight": (count,)})) == label


def test_the_size_label_counts_one_expert_as_llama_cpps_converter_does():
    shapes = {"token_embd.weight": (1000, 2000), "blk.0.ffn_up_exps.weight": (8, 500, 1000)}
    expected = gguf.size_label(6_000_000, 2_000_000, 500_000, 8)
    assert size_label("merged", of_shapes(shapes)) == expected
