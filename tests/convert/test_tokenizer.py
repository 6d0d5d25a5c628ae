"""The keys of small tokenizers, and the refusal of those that llama.cpp would get wrong."""

import base64
import random
import re
import shutil

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken

import fuzz_tokenizer
from q8codec import DamagedFileError, DataError, FileError, convert_model
from q8codec.files.gguf.metadata import stored, stored_strings
from q8codec.files.gguf.schema import LITTLE, ValueType
from q8codec.llama_cpp.templates import environment
from q8codec.storage import json_files
from support import ROOT, rewrite, symlink
from tokenizer_folders import (
    BYTE,
    CONTROL,
    NORMAL,
    TINY_KINDS,
    TOKENIZER_FILES,
    UNUSED,
    USER_DEFINED,
    character_map,
    editing,
    metadata_of,
    notes_of,
    plain,
    tiny,
    write_json,
)


def keys_of(folder, **arguments):
    return plain(metadata_of(folder, **arguments))


def types_of(keys):
    return dict(zip(keys["tokens"], keys["token_type"], strict=True))


def change(path, place, value):
    """Set the value at a dotted place in a JSON file."""
    *parents, last = (int(part) if part.isdigit() else part for part in place.split("."))
    with editing(path) as content:
        for parent in parents:
            content = content[parent]
        content[last] = value


@pytest.mark.parametrize("kind", TINY_KINDS)
def test_each_key_has_the_type_that_llama_cpp_reads(kind, tmp_path):
    arrays = {"tokens": "STRING", "merges": "STRING", "scores": "F32", "token_type": "I32"}
    for key, value in metadata_of(tiny(kind, tmp_path), "bert").items():
        name, entry = key.removeprefix("tokenizer.ggml."), stored(value, LITTLE)
        if name in arrays:
            assert entry.item_type == ValueType[arrays[name]]
            assert name == "merges" or len(entry.decode()) == 320
        elif name == "precompiled_charsmap":
            assert entry.item_type == ValueType.U8
        elif name.endswith(("_id", "_count")):
            assert entry.type == ValueType.U32
        else:
            is_text = name in ("model", "pre")
            assert entry.type == (ValueType.STRING if is_text else ValueType.BOOL)


@given(st.lists(st.text(), max_size=4))
@example(["é", "ab"] * 4500)  # more than two batches
def test_strings_built_in_batches_are_the_same_bytes(strings):
    strings = ["", *strings]
    assert stored_strings(iter(strings)) == stored(strings, LITTLE)


def test_added_tokens_and_padding(tmp_path):
    added = ["word", "<|marker|>", AddedToken("[hidden]", special=True)]
    types = types_of(keys_of(tiny("byte-level", tmp_path, added=added)))
    names = ("hello", "word", "<|marker|>", "[hidden]", "[PAD319]")
    assert [types[name] for name in names] == [NORMAL, USER_DEFINED, CONTROL, CONTROL, UNUSED]


@pytest.mark.parametrize("kind", ["always", "tokenizer.model"])
@pytest.mark.parametrize(("text", "roles"), [("<pad>", {}), ("[fill]", {"pad_token": "[fill]"})])
def test_padding_beyond_the_embedding_is_left_out(kind, text, roles, tmp_path):
    token = AddedToken(text, special=True, normalized=False)
    keys = keys_of(tiny(kind, tmp_path, added=[token], size=291, **roles))
    assert (len(keys["tokens"]), "padding_token_id" in keys) == (291, False)
    change(tmp_path / "tokenizer_config.json", "chat_template", text)
    with pytest.raises(DataError, match="has id 291"):
        metadata_of(tmp_path)


def test_a_gap_in_the_vocabulary_is_padded(tmp_path):
    with editing(tiny("byte-level", tmp_path) / "tokenizer.json") as content:
        id = content["model"]["vocab"].pop("~")
    assert types_of(keys_of(tmp_path))[f"[PAD{id}]"] == UNUSED


def test_merges_as_strings_and_as_pairs_are_the_same(tmp_path):
    as_pairs = keys_of(tiny("byte-level", tmp_path))
    assert as_pairs["merges"] == ["h e", "l l", "he ll", "hell o", "Ġ hello"]
    change(tmp_path / "tokenizer.json", "model.merges", as_pairs["merges"])
    assert keys_of(tmp_path) == as_pairs


def test_scores_from_merges_have_the_order_of_the_real_ones(tmp_path):
    from_json = keys_of(tiny("always", tmp_path / "json"))
    from_model = keys_of(tiny("tokenizer.model", tmp_path / "model"))
    merged = slice(259, 264)
    assert np.argsort(from_json["scores"][merged]).tolist() == [4, 3, 2, 1, 0]
    assert from_json | {"scores": None} == from_model | {"scores": None}
    assert types_of(from_json)["<0x0A>"] == BYTE


def test_a_stale_tokenizer_model_is_not_used(tmp_path):
    tiny("tokenizer.model", tmp_path)
    with editing(tiny("always", tmp_path) / "tokenizer.json") as content:
        content["model"]["vocab"]["é"] = content["model"]["vocab"].pop("z")
    with_it = keys_of(tmp_path)
    (tmp_path / "tokenizer.model").unlink()
    assert with_it == keys_of(tmp_path)
    assert "é" in with_it["tokens"]


def test_the_files_of_an_early_transformers_4(tmp_path):
    tiny("tokenizer.model", tmp_path)
    write_json(tmp_path / "tokenizer_config.json", {"add_eos_token": True, "eos_token": "</s>"})
    write_json(tmp_path / "added_tokens.json", {"[END]": 291, "[MORE]": 292})
    write_json(tmp_path / "special_tokens_map.json", {"eos_token": {"content": "[END]"}})
    keys = keys_of(tmp_path)
    assert (keys["add_bos_token"], keys["add_eos_token"], keys["eos_token_id"]) == (True, True, 291)
    assert keys["token_type"][291:294] == [CONTROL, USER_DEFINED, UNUSED]


@pytest.mark.parametrize(
    "settings", [{"image_token": "hello"}, {"model_specific_special_tokens": {"a": "hello"}}]
)
def test_a_token_of_the_models_own_role_is_special(settings, tmp_path):
    with editing(tiny("byte-level", tmp_path) / "tokenizer_config.json") as config:
        config |= settings
    assert types_of(keys_of(tmp_path))["hello"] == CONTROL


def test_a_mentioned_token_keeps_its_flags(tmp_path):
    mention = {"content": "word", "lstrip": True}
    change(tiny("byte-level", tmp_path) / "tokenizer_config.json", "pad_token", mention)
    with pytest.raises(DataError, match="token's lstrip"):
        metadata_of(tmp_path)


def test_a_token_that_only_the_settings_mention_gets_the_next_id(tmp_path):
    change(tiny("byte-level", tmp_path) / "tokenizer_config.json", "pad_token", "[new]")
    keys = keys_of(tmp_path)
    assert (keys["padding_token_id"], keys["tokens"][261:263]) == (262, ["<|stop|>", "[new]"])


@pytest.mark.parametrize(
    ("around", "expected"),
    [("$A", (False, False)), ("<s> $A", (True, False)), ("$A </s>", (False, True))],
)
def test_the_post_processor_decides_what_goes_around_a_text(around, expected, tmp_path):
    tiny("always", tmp_path, around=around)
    change(tmp_path / "tokenizer_config.json", "add_bos_token", not expected[0])
    keys = keys_of(tmp_path)
    assert (keys["add_bos_token"], keys["add_eos_token"]) == expected


def test_an_appended_token_becomes_eos_and_the_named_one_still_ends_a_reply(tmp_path):
    keys = keys_of(tiny("byte-level", tmp_path, added=["<last>"], around="$A <last>"))
    assert (keys["eos_token_id"], keys["eom_token_id"]) == (262, 261)


def test_ids_come_from_the_configs_where_the_tokenizer_names_none(tmp_path):
    change(tiny("byte-level", tmp_path) / "tokenizer_config.json", "eos_token", None)
    config = {"pad_token_id": -1, "bos_token_id": 5, "eos_token_id": [261, 7, 999]}
    keys = keys_of(tmp_path, config=config)
    ids = {key: id for key, id in keys.items() if key.endswith("_id")}
    assert ids == {"bos_token_id": 5, "eos_token_id": 261, "eom_token_id": 7}
    write_json(tmp_path / "generation_config.json", {"eos_token_id": 261, "suppress_tokens": [9]})
    keys = keys_of(tmp_path, config=config)
    assert ("eom_token_id" in keys, keys["suppress_tokens"]) == (False, [9])


def test_gemma_4_always_starts_with_bos(tmp_path):
    keys = keys_of(tiny("never", tmp_path, around="$A"), architecture="gemma4")
    assert (keys["model"], keys["add_bos_token"]) == ("gemma4", True)
    change(tmp_path / "tokenizer.json", "model.vocab.a\n", 300)
    with pytest.raises(DataError, match="joins a line break"):
        metadata_of(tmp_path, "gemma4")


@pytest.mark.parametrize(
    ("kind", "settings", "prefixes"),
    [
        ("first", {"chat_template": "chat"}, False),
        ("first", {"chat_template": "chat", "around": "$A"}, False),
        ("first", {"added": ["<|user|>"]}, False),
        ("first", {"pad_token": "<pad>"}, True),
        ("never", {}, False),
        ("tokenizer.model", {"chat_template": "chat", "legacy": False}, False),
        ("tokenizer.model", {"chat_template": "chat", "legacy": True}, True),
    ],
)
def test_any_other_sentencepiece_tokenizer_is_llamas(kind, settings, prefixes, tmp_path):
    keys = keys_of(tiny(kind, tmp_path, **settings))
    assert (keys["model"], keys["add_space_prefix"], "merges" in keys) == ("llama", prefixes, False)


def test_bert_tokenizer_lowercases_unless_its_settings_say_not(tmp_path):
    tiny("wordpiece", tmp_path, tokenizer_class="BertTokenizer")
    change(tmp_path / "tokenizer.json", "normalizer.lowercase", False)
    with pytest.raises(DataError, match="the default of do_lower_case"):
        metadata_of(tmp_path)
    change(tmp_path / "tokenizer_config.json", "do_lower_case", False)
    assert keys_of(tmp_path)["normalizer.lowercase"] is False


def test_fix_mistral_regex_counts_only_for_a_large_vocabulary(tmp_path):
    assert keys_of(tiny("byte-level", tmp_path, fix_mistral_regex=True))["pre"] == "gpt-2"
    with editing(tmp_path / "tokenizer.json") as content:
        content["model"]["vocab"] |= {str(id): id for id in range(262, 100_002)}
    with pytest.raises(DataError, match="fix_mistral_regex in tokenizer_config"):
        metadata_of(tmp_path, vocabulary_size=100_002)


@pytest.mark.parametrize(
    ("kind", "pair", "separator"),
    [
        ("roberta", "<s> $A </s> </s> $B </s>", 2),
        ("unigram", "<s> $A </s> <s> $B </s>", 0),
        ("unigram", "<s> $A </s> $B </s>", None),
    ],
)
def test_a_second_separator_between_two_texts(kind, pair, separator, tmp_path):
    keys = keys_of(tiny(kind, tmp_path, pair=pair), architecture="bert", ranks_pairs=True)
    assert keys["add_sep_token"] == (separator is not None)
    assert keys.get("seperator_token_id") == separator
    assert keys["pre"] == ("roberta-bpe" if kind == "roberta" else "default")


@pytest.mark.parametrize("pair", ["<s> $A $B </s>", "$A </s> $B", "<s> $A </s> <s> <s> $B </s>"])
def test_a_pair_that_llama_server_cannot_write_matters_only_to_a_reranker(pair, tmp_path):
    assert not keys_of(tiny("unigram", tmp_path, pair=pair), architecture="bert")["add_sep_token"]
    with pytest.raises(DataError, match="around a pair of texts"):
        metadata_of(tmp_path, "bert", ranks_pairs=True)


def test_robertas_class_frames_a_text_that_tokenizer_json_does_not(tmp_path):
    assert not keys_of(tiny("roberta", tmp_path, around="$A"), architecture="bert")["add_bos_token"]
    change(tmp_path / "tokenizer_config.json", "tokenizer_class", "RobertaTokenizerFast")
    with pytest.raises(DataError, match="transformers 5 puts both"):
        metadata_of(tmp_path, "bert")


def test_a_character_map_that_keeps_line_breaks(tmp_path):
    kept = base64.b64encode(character_map("nfkc")).decode()
    change(tiny("unigram", tmp_path) / "tokenizer.json", "normalizer.precompiled_charsmap", kept)
    with pytest.raises(DataError, match="ends a word only at a space"):
        metadata_of(tmp_path)


@pytest.mark.parametrize("kind", TINY_KINDS)
def test_only_a_first_space_that_llama_cpp_lacks_needs_a_note(kind, tmp_path):
    notes = notes_of(tiny(kind, tmp_path))
    assert ["set for plain text" in note for note in notes] == [True] * (kind == "first")


@pytest.mark.parametrize("setting", ["lowercase", "strip_accents"])
def test_the_note_on_a_cased_bert_names_the_llama_cpp_that_it_needs(setting, tmp_path):
    change(tiny("wordpiece", tmp_path) / "tokenizer.json", f"normalizer.{setting}", False)
    [note] = notes_of(tmp_path, "bert")
    assert "pull request 24371" in note


def test_the_note_on_a_space_at_the_end(tmp_path):
    with editing(tiny("unigram", tmp_path) / "tokenizer.json") as content:
        one_space = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
        steps = [content["normalizer"], one_space]
        content["normalizer"] = {"type": "Sequence", "normalizers": steps}
        content["pre_tokenizer"] = content["pre_tokenizer"]["pretokenizers"][1]
    assert "strip each text" in notes_of(tmp_path, "bert")[0]
    change(tmp_path / "tokenizer_config.json", "tokenizer_class", "XLMRobertaTokenizer")
    assert notes_of(tmp_path, "bert") == []


def test_the_note_on_steps_that_transformers_5_replaces(tmp_path):
    tiny("always", tmp_path, tokenizer_class="LlamaTokenizer", chat_template="chat")
    assert "Version 5 puts none" in notes_of(tmp_path, config={"model_type": "llama"})[0]
    assert notes_of(tmp_path, config={"model_type": "phi3"}) == []


def test_the_summary_says_how_plain_text_differs_for_a_chat_model(tmp_path):
    folder = shutil.copytree(ROOT / "fixtures/convert/tiny-llama", tmp_path / "model")
    config = (folder / "config.json").read_bytes()
    tiny("first", folder, chat_template="chat")
    (folder / "config.json").write_bytes(config)
    [note] = convert_model(folder, tmp_path / "model.gguf").notes
    assert "Start any other text with a space" in note


def templates_of(folder):
    return {key: value for key, value in keys_of(folder).items() if key.startswith("chat_")}


def test_each_place_for_a_chat_template_overrides_those_before(tmp_path):
    assert templates_of(tiny("byte-level", tmp_path)) == {}
    write_json(tmp_path / "chat_template.json", {"chat_template": "processor"})
    assert templates_of(tmp_path) == {"chat_template": "processor"}
    change(tmp_path / "tokenizer_config.json", "chat_template", "config")
    assert templates_of(tmp_path) == {"chat_template": "config"}
    (tmp_path / "chat_template.jinja").write_text("file")
    assert templates_of(tmp_path) == {"chat_template": "file"}


@pytest.mark.parametrize("form", ["list", "dict", "files"])
def test_named_chat_templates(form, tmp_path):
    named = {"default": "a", "tool-use": "b"}
    listed = [{"name": name, "template": template} for name, template in named.items()]
    tiny("byte-level", tmp_path, chat_template={"list": listed, "dict": named}.get(form))
    if form == "files":
        (tmp_path / "chat_template.jinja").write_text("a")
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool-use.jinja").write_text("b")
    expected = {"chat_template": "a", "chat_template.tool_use": "b", "chat_templates": ["tool_use"]}
    assert templates_of(tmp_path) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding, tmp_path):
    (tiny("byte-level", tmp_path) / "chat_template.jinja").write_text("é\n{{ x }}\n", "utf-8")
    clean = keys_of(tmp_path)
    for path in [path for pattern in TOKENIZER_FILES for path in tmp_path.glob(pattern)]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert keys_of(tmp_path) == clean


JSON, CONFIG = "tokenizer.json", "tokenizer_config.json"
SPLIT = {"type": "Split", "pattern": {"Regex": r"\d+"}, "behavior": "Isolated"}
REPLACE = {"type": "Replace", "pattern": {"String": "a"}, "content": "b"}
STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
REFUSED_CHANGES = [
    ("byte-level", JSON, "normalizer", {"type": "NFKC"}, "NFKC + Split("),
    ("byte-level", JSON, "pre_tokenizer", SPLIT, r"d+) + BPE'"),
    ("byte-level", JSON, "pre_tokenizer.pretokenizers.0.add_prefix_space", True, "(add_prefix_s"),
    ("byte-level", JSON, "model.ignore_merges", True, "BPE(ignore_merges)"),
    ("byte-level", JSON, "model.dropout", 0.1, "BPE(dropout)"),
    ("byte-level", JSON, "model.end_of_word_suffix", "</w>", "suffix"),
    ("byte-level", JSON, "model.vocab", [["a", 0.5]], "Unigram(no unk_id)"),
    ("byte-level", JSON, "post_processor", {"type": "Mine"}, "post_processor 'Mine'"),
    ("byte-level", CONFIG, "add_prefix_space", True, "add_prefix_space in tokenizer_config"),
    ("byte-level", CONFIG, "auto_map", {"AutoTokenizer": ["a.B", None]}, "never run"),
    ("byte-level", JSON, "decoder", REPLACE, "decoder does \"Replace('a', 'b')"),
    ("byte-level", CONFIG, "split_special_tokens", True, "spell out special tokens"),
    ("byte-level", CONFIG, "fast_tokenizer_files", ["tokenizer.4.0.json"], "replaces a part"),
    ("byte-level", CONFIG, "eos_token", None, "no token that ends a text"),
    ("byte-level", JSON, "model.vocab.far", 320, "'far' has id 320, but the embedding has only"),
    ("byte-level", JSON, "model.vocab.[PAD319]", 300, "tokens 300 and 319 would both be"),
    ("byte-level", JSON, "model.vocab.a\0b", 300, "holds a NUL"),
    ("byte-level", "generation_config.json", "eos_token_id", [1, 2, 3], "[1, 2, 3] all end"),
    ("first", JSON, "pre_tokenizer.split", True, "first, split)"),
    ("first", JSON, "model.byte_fallback", False, "first) + BPE"),
    ("first", JSON, "decoder.decoders.2", REPLACE, "ByteFallback + Replace('a', 'b')"),
    ("first", JSON, "decoder.decoders.2", STRIP, "ByteFallback + Strip(' ', start 1)"),
    ("always", JSON, "model.vocab.lo", 300, "lacks a merge that makes 'lo'"),
    ("always", JSON, "post_processor.special_tokens.<s>.ids", [1, 1], "several tokens before"),
    ("unigram", JSON, "model.byte_fallback", True, "Unigram(byte_fallback)"),
    ("unigram", JSON, "normalizer", {"type": "NFKC"}, "NFKC + WhitespaceSplit"),
    ("unigram", JSON, "model.vocab.4.0", "▁a▁b", "has the token '▁a▁b'"),
    ("unigram", JSON, "model.vocab.9.0", "?", "has no token '▁'"),
    ("unigram", CONFIG, "add_prefix_space", False, "add_prefix_space in tokenizer_config"),
    ("wordpiece", JSON, "normalizer.handle_chinese_chars", False, "no handle_chinese_chars"),
    ("wordpiece", JSON, "model.max_input_chars_per_word", 5, "(max_input_chars_per_word"),
    ("wordpiece", JSON, "post_processor", None, "always puts a token such as [CLS]"),
    ("wordpiece", CONFIG, "do_lower_case", False, "do_lower_case in tokenizer_config"),
]
DAMAGING_CHANGES = [
    ("byte-level", JSON, "model.vocab.twin", 0, "give id 0 to both '!' and 'twin'"),
    ("byte-level", JSON, "model.vocab.a", -1, "$.model.vocab"),
    ("byte-level", JSON, "model.merges.0", "x y", "'x y' does not join two tokens"),
    ("byte-level", JSON, "model.merges.0", ["h", " e"], "does not join two tokens"),
    ("byte-level", JSON, "model.merges.0", 7, "merges in tokenizer.json is damaged"),
    ("byte-level", JSON, "added_tokens.0.id", 270, "two ids, 270 and 261"),
    ("byte-level", JSON, "added_tokens.0.content", "<new>", "id 261 to both '<new>' and"),
    ("byte-level", JSON, "added_tokens", [{"id": 270, "content": "x!"}], "no token has 269"),
    ("byte-level", JSON, "added_tokens", [{"content": "x!"}], "needs both text and an id"),
    ("byte-level", CONFIG, "eos_token", 2, "$.eos_token"),
    ("byte-level", CONFIG, "chat_template", "\ud800", "tokenizer_config.json is damaged"),
    ("unigram", JSON, "model.vocab.4.1", 1e39, "$.model.vocab[4][1]"),
    ("unigram", JSON, "normalizer.precompiled_charsmap", "AAABAAAA", "charsmap is damaged"),
    ("always", JSON, "post_processor.single", [], "exactly once"),
    ("always", JSON, "post_processor.special_tokens", {}, "no id for '<s>'"),
]


@pytest.mark.parametrize(
    ("error", "kind", "file", "place", "value", "message"),
    [(DataError, *case) for case in REFUSED_CHANGES]
    + [(DamagedFileError, *case) for case in DAMAGING_CHANGES],
    ids=lambda value: ascii(value)[:24],
)
def test_refusals_name_the_cause(error, kind, file, place, value, message, tmp_path):
    change(tiny(kind, tmp_path) / file, place, value)
    with pytest.raises(error, match=re.escape(message)):
        metadata_of(tmp_path)


@pytest.mark.parametrize(
    ("kind", "token", "template", "message"),
    [
        ("byte-level", AddedToken("<a>", single_word=True), None, "token's single_word"),
        ("byte-level", AddedToken("word", lstrip=True), None, "token's lstrip"),
        ("byte-level", AddedToken("word", rstrip=True), None, "token's rstrip"),
        ("byte-level", AddedToken("<a>", lstrip=True), "x\n<a>", "token's lstrip"),
        ("byte-level", AddedToken("<a>", rstrip=True), r"{{ '<a>' + '\n' }}", "token's rstrip"),
        ("always", AddedToken("</s>", rstrip=True), "{{ eos_token + ' ' }}", "token's rstrip"),
        ("wordpiece", AddedToken("covid"), None, "one case only"),
        ("always", AddedToken("word"), None, "a space after"),
        ("always", AddedToken("<think>"), None, "a space after"),
        ("always", AddedToken("<a>", special=True, normalized=True), "<a>", "a space after"),
        ("where-missing", AddedToken("<s>", special=True), "{{ bos_token }} [", "a second space"),
        ("where-missing", AddedToken("word", normalized=False), None, "a second space"),
    ],
)
def test_added_tokens_that_would_match_differently(kind, token, template, message, tmp_path):
    tiny(kind, tmp_path, added=[token], chat_template=template)
    with pytest.raises(DataError, match=f"{token.content!r} differently: it .*{message}"):
        metadata_of(tmp_path)


def test_markers_may_strip_where_the_template_leaves_no_white_space(tmp_path):
    marker = AddedToken("<|im_sep|>", lstrip=True, rstrip=True, special=True)
    tiny("byte-level", tmp_path, added=[marker], chat_template="{{ 'user<|im_sep|>' + text }}")
    assert types_of(keys_of(tmp_path))["<|im_sep|>"] == CONTROL


def test_the_name_asks_for_phi_3s_stripping_only_where_it_is_right(tmp_path):
    added = [
        AddedToken("<|endoftext|>", special=True),
        AddedToken("<|end|>", special=True, rstrip=True),
    ]
    like_phi3, other = tiny("always", tmp_path / "a", added=added), tiny("always", tmp_path / "b")
    assert keys_of(like_phi3, name="mine")["general.name"] == "mine (Phi-3)"
    assert keys_of(like_phi3, name="my-phi3")["general.name"] == "my-phi3"
    assert keys_of(other, name="my-Phi-3")["general.name"] == "my-Phi 3"
    change(like_phi3 / CONFIG, "chat_template", "</s>\n")
    with pytest.raises(DataError, match="gives every token Phi-3's rstrip"):
        metadata_of(like_phi3)


def test_a_template_that_prints_a_bos_which_the_tokenizer_lacks(tmp_path):
    tiny("byte-level", tmp_path, chat_template="{{ bos_token }}")
    assert environment().from_string(keys_of(tmp_path)["chat_template"]).render(bos_token="!") == ""
    change(tmp_path / CONFIG, "bos_token", "<|stop|>")
    keys = keys_of(tmp_path)
    assert (keys["bos_token_id"], keys["chat_template"]) == (261, "{{ bos_token }}")


def test_a_template_whose_bos_is_not_the_one_that_is_added(tmp_path):
    tiny("always", tmp_path, around="<unk> $A", chat_template="{{ bos_token }}")
    with pytest.raises(DataError, match="one token for both"):
        metadata_of(tmp_path)


@pytest.mark.parametrize(
    ("kind", "token", "message"),
    [("always", "<0xF0>", "no token <0xF0>"), ("byte-level", "~", "lacks some bytes")],
)
def test_a_vocabulary_without_every_byte(kind, token, message, tmp_path):
    with editing(tiny(kind, tmp_path) / JSON) as content:
        content["model"]["unk_token"] = "a"
        del content["model"]["vocab"][token]
    with pytest.raises(DataError, match=message):
        metadata_of(tmp_path)


@pytest.mark.parametrize(
    ("part", "setting", "value", "message"),
    [
        ("trainer_spec", "model_type", 1, "the UNIGRAM algorithm"),
        ("trainer_spec", "byte_fallback", False, "in place of byte_fallback"),
        ("normalizer_spec", "remove_extra_whitespaces", True, "remove_extra_whitespaces"),
        ("normalizer_spec", "precompiled_charsmap", b"x", "the normalization"),
    ],
)
def test_sentencepiece_features_that_llama_cpp_lacks(part, setting, value, message, tmp_path):
    path = tiny("tokenizer.model", tmp_path) / "tokenizer.model"
    model = ModelProto.FromString(path.read_bytes())
    setattr(getattr(model, part), setting, value)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(DataError, match=message):
        metadata_of(tmp_path)


@pytest.mark.parametrize(("kind", "name"), [("always", JSON), ("tokenizer.model",) * 2])
def test_missing_and_unfinished_files(kind, name, tmp_path):
    path = tiny(kind, tmp_path) / name
    whole = path.read_bytes()
    for length in range(0, len(whole) - 40, 97):
        rewrite(path, whole[:length])
        with pytest.raises(DamagedFileError, match=name):
            metadata_of(tmp_path)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(FileError, match="LFS"):
        metadata_of(tmp_path)
    path.unlink()
    with pytest.raises(FileError, match="Copy the base model's tokenizer"):
        metadata_of(tmp_path)


def test_a_broken_link_to_a_template_is_not_passed_over(tmp_path):
    symlink("gone", tiny("byte-level", tmp_path) / "chat_template.jinja")
    with pytest.raises(FileError, match="chat_template"):
        metadata_of(tmp_path)


@pytest.mark.parametrize("limit", ["FILE_BYTES", "FILE_ITEMS"])
def test_limits_of_a_file(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, limit, 100)
    with pytest.raises(FileError, match="above the limit of 100"):
        metadata_of(tiny("byte-level", tmp_path))


def test_limit_of_the_vocabulary(tmp_path):
    with pytest.raises(DataError, match="1 to 2,000,000 tokens"):
        metadata_of(tiny("always", tmp_path), vocabulary_size=10**12)


def test_seeded_damage_raises_only_our_errors(tmp_path):
    seeds, draw = fuzz_tokenizer.seeds(tmp_path), random.Random(0)
    results = {fuzz_tokenizer.exercise(draw.randbytes(12), seeds, tmp_path) for _ in range(300)}
    assert results == {True, False}
