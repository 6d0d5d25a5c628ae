"""The verdict on a runnable model's keys, against its Hugging Face folder and against a GGUF."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer

import q8codec
from checkpoints import TINY_LLAMA, configure, rewritten
from family_goldens import small_model
from q8codec import DataError, diff_models, verify_model
from tokenizer_folders import CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, tiny, write_json

TEMPLATE = "{% for m in messages %}\n{{ m.role }}: {{ m.content }} 'é' $HOME\n{% endfor %}\n"
TEMPLATES = [{"name": name, "template": TEMPLATE + name} for name in ("default", "tool_use")]


def write_folder(kind, root):
    if kind == "wordpiece":
        return small_model("bert", root)
    folder = shutil.copytree(TINY_LLAMA, root / f"a {kind} model")
    added = [AddedToken(text, normalized=False) for text in ("<|im_end|>", "<done>")]
    tiny(kind, folder, added=added, chat_template=TEMPLATES)
    shutil.copy(TINY_LLAMA / "config.json", folder)
    done = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("<done>")
    write_json(folder / "generation_config.json", {"eos_token_id": done, "temperature": 0.6})
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each kind of tokenizer, a folder and its conversion."""
    root, models = tmp_path_factory.mktemp("keys"), {}
    for kind in ("byte-level", "always", "wordpiece"):
        folder = write_folder(kind, root)
        models[kind] = folder, Path(q8codec.convert_model(folder, root / f"{kind}.gguf").outputs[0])
    return models


def item(token, value):
    """A change to one token's item of a list."""

    def change(keys, key):
        items = keys[key][:]
        items[keys["tokenizer.ggml.tokens"].index(token)] = value
        return np.array(items, np.float32) if key.endswith("scores") else items

    return change


def id_of(token):
    return lambda keys, _: keys["tokenizer.ggml.tokens"].index(token)


def changed(path, changes):
    """A name that starts with a dot is under `tokenizer.ggml`."""
    changes = {("tokenizer.ggml" * key.startswith(".") + key): v for key, v in changes.items()}
    with q8codec.open_gguf(path) as model:
        keys = {k: v(model.metadata, k) if callable(v) else v for k, v in changes.items()}
    return rewritten(path, keys)


def run_mending(q8, failure, path):
    program, *words = shlex.split(failure.partition(" To mend it: ")[2])
    ran = q8(*words)
    assert (program, ran.status) == ("q8", 0), ran.err
    shutil.move("mended.gguf", path)


LONG = (".tokens", ".token_type", ".scores", "chat_template", ".tool_use")
HARMFUL = {
    "byte-level": [
        ({".eom_token_id": None}, "a reply would not stop at '<done>'"),
        ({".eot_token_id": id_of("hello")}, "a reply would stop early, at 'hello'"),
        ({".eos_token_id": id_of("he")}, "not stop at '<|stop|>' and would stop early, at 'he'"),
        ({".eos_token_id": id_of("<|im_end|>")}, "not stop at '<|stop|>'"),
        ({".bos_token_id": 7}, "start of a text"),
        ({".add_bos_token": True}, "start with another token"),
        ({".add_eos_token": True}, "end with another token"),
        *(({".token_type": item("<|stop|>", kind)}, "found whole") for kind in (0, 1, 4, 5, 6)),
        ({".token_type": None}, "found whole"),
        ({".tokens": item("hello", "hullo")}, "stand for other text"),
        ({".tokens": item("[PAD319]", "</s>")}, "stand for other text"),
        ({".merges": lambda keys, key: keys[key][::-1]}, "other tokens"),
        ({".pre": "smollm"}, "digits would split differently: one by one, and not as whole"),
        ({".pre": "llama-bpe", ".add_bos_token": None}, "in threes"),
        ({".pre": "mine"}, "knows no such rule"),
        ({".pre": None}, "other words"),
        ({".model": "gemma4"}, "another kind of tokenizer"),
        ({".clean_spaces": True}, "spaces before punctuation"),
        ({".suppress_tokens": [5]}, "kept out of replies"),
        ({".fim_pad_token_id": 5}, "in another way"),
        ({".padding_token_id": np.int32(5)}, "would not load"),
        ({"tokenizer.chat_template": None}, "another prompt"),
        ({"tokenizer.chat_template.tool_use": "{{ 1 }}"}, "another prompt"),
        ({"tokenizer.chat_template.rag": "{{ 1 }}"}, "another prompt"),
        ({"general.sampling.temp": None}, "sampled with other settings"),
        ({"general.sampling.top_k": np.int32(1)}, "sampled with other settings"),
        ({"general.sampling.mirostat": np.int32(2)}, "sampled with other settings"),
        ({"general.type": "adapter"}, "another kind of thing"),
        ({"general.name": 3}, "would not load"),
        ({"general.file_type": "Q8_0"}, "would not load"),
        ({"general.architecture": "qwen2"}, "compute something else"),
        ({"general.architecture": None}, "compute something else"),
        ({"llama.rope.freq_base": None}, "positions"),
        ({"llama.rope.scaling.factor": 2.0}, "positions"),
        ({"llama.rope.scaling.factor": 1}, "would not load"),
        ({"llama.attention.head_count": 8, "llama.attention.key_length": None}, "something else"),
        ({"llama.attention.head_count_kv": None}, "compute something else"),
        ({"llama.attention.causal": False}, "compute something else"),
        ({"llama.context_length": 7}, "texts of another length"),
        ({"llama.block_count": np.uint64(2)}, "not load"),
        ({".pre": "mellum2"}, "b9222 would not load"),
        ({"llama.classifier.output_labels": [0.5]}, "would not load"),
        ({"llama.rope.scaling.finetuned": 1}, "would not load"),
        ({"llama.rope.scaling.type": "mine"}, "would not load"),
        ({"llama.rope.scaling.type": "yarn"}, "positions"),
        ({"general.sampling.temp": "0.7"}, "sampled with other settings"),
    ],
    "always": [
        ({"general.name": "distilled-from-phi-3"}, "white space beside special tokens"),
        ({".eos_token_id": id_of("<|im_end|>")}, "stand for the end of a text"),
        ({".metaspace.prepend_scheme": "mine"}, "would not load"),
        ({".add_space_prefix": False}, "after special tokens"),
        ({".add_bos_token": False}, "start with another token"),
        ({".scores": item("hello", -1000)}, "other tokens"),
        ({".token_type": item("hello", CONTROL)}, "hidden in a reply"),
        ({".token_type": item("[PAD319]", NORMAL)}, "hidden in a reply"),
    ],
    "wordpiece": [
        ({".seperator_token_id": 5}, "close a text"),
        ({".seperator_token_id": None}, "close a text"),
        ({".unknown_token_id": 5}, "unknown word"),
        ({".bos_token_id": None}, "start of a text"),
        ({".normalizer.lowercase": False}, "capitals"),
        ({".normalizer.strip_accents": False}, "accents"),
        ({"bert.pooling_type": None}, "pooled in another way"),
        ({"bert.pooling_type": 2}, "pooled in another way"),
    ],
}
HARMLESS = {
    "byte-level": [
        {"general.license": "mit", "general.tags": ["a"], "general.name": "Mine"},
        {"general.name": None, "general.type": None, "general.size_label": None},
        {".pre": "phi-2", ".add_bos_token": None, ".add_eos_token": None, ".clean_spaces": None},
        {".eom_token_id": None, ".eot_token_id": id_of("<done>")},
        {".eot_token_id": id_of("<|im_end|>"), ".token_type": item("<|im_end|>", USER_DEFINED)},
        {".padding_token_id": 9, ".unknown_token_id": 9, ".scores": np.zeros(320, np.float32)},
        {".tokens": item("[PAD319]", "▁[PAD319]"), ".add_space_prefix": False},
        {"tokenizer.chat_template": (TEMPLATE + "default").replace("\n", "\r\n")},
        {"general.sampling.top_p": 0.95, "tokenizer.chat_templates": None},
        {"llama.attention.key_length": None, "llama.vocab_size": None, "llama.expert_count": 0},
        {"llama.attention.head_count_kv": [2, 2], "llama.rope.scaling.yarn_beta_fast": 32.0},
        {".padding_token_id": 2**32 - 1, ".unknown_token_id": 320, ".mask_token_id": 999},
        {"general.sampling.top_k": np.uint32(40), "general.sampling.temp": np.float64(0.6)},
        {"general.sampling.mirostat": 0, "general.sampling.penalty_repeat": "1"},
        {"llama.attention.sliding_window": 4, "llama.logit_scale": 2.0, "llama.vocab_size": 7},
        {"llama.attention.sliding_window": np.int64(4), "llama.rope.freq_base_swa": 1},
        {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0},
        {"llama.rope.scaling.factor": 0.0, "llama.rope.scaling.original_context_length": 9},
        {"llama.classifier.output_labels": ["LABEL_0"], "llama.rope.scaling.finetuned": True},
    ],
    "always": [
        {".bos_token_id": None, ".eos_token_id": None, ".add_bos_token": None, ".pre": "any"},
        {".scores": lambda keys, key: np.array(keys[key], np.float32) * 2},
        {".scores": item("</s>", 0), ".token_type": item("<unk>", UNKNOWN)},
    ],
    "wordpiece": [
        {".normalizer.lowercase": None, ".normalizer.strip_accents": None, ".pre": "jina-v2-en"},
        {".eos_token_id": None, ".add_eos_token": None, ".add_sep_token": None},
    ],
}


def rows(table):
    return [(kind, row) for kind in table for row in table[kind]]


@pytest.mark.parametrize(("kind", "case"), rows(HARMFUL))
def test_a_harmful_change_fails_and_its_command_mends_it(q8, models, kind, case):
    changes, effect = case
    folder, sound = models[kind]
    for source in (folder, sound):
        path = changed(sound, changes)
        report = verify_model(path, source)
        (failure,) = [each for each in report.failures if "' was " in each]
        assert effect in failure
        assert diff_models(source, path).metadata
        if any(key.endswith(LONG) for key in changes):
            assert "Make the file again" in failure
        else:
            run_mending(q8, failure, path)
            assert verify_model(path, source).failures == []


@pytest.mark.parametrize(("kind", "changes"), rows(HARMLESS))
def test_a_harmless_change_passes_either_way(models, kind, changes):
    folder, sound = models[kind]
    path = changed(sound, changes)
    for pair in [(path, folder), (path, sound), (sound, path)]:
        assert verify_model(*pair).failures == []
    assert diff_models(folder, path).metadata == diff_models(path, folder).metadata == []
    assert not diff_models(sound, path).same


def test_a_wrong_key_is_not_blamed_on_those_that_follow_from_it(models):
    folder, sound = models["always"]
    path = changed(
        sound, {".model": "gpt2", ".merges": ["x y"], ".scores": None, ".eos_token_id": None}
    )
    failures = verify_model(path, folder).failures
    assert [failure.split("'")[1] for failure in failures] == [
        "tokenizer.ggml.model",
        "tokenizer.ggml.scores",
    ]


def test_another_architecture_has_no_defaults(tmp_path):
    keys = {"general.architecture": "olmo", "olmo.attention.causal": True}
    q8codec.write_gguf(tmp_path / "m.gguf", {}, keys)
    assert not verify_model(
        rewritten(tmp_path / "m.gguf", {"olmo.attention.causal": None}), tmp_path / "m.gguf"
    )


def test_a_context_that_was_not_cut_to_the_window_passes_with_a_note(tmp_path):
    folder = small_model("mistral", tmp_path)
    configure(folder, {"sliding_window": 48})
    q8codec.convert_model(folder, tmp_path / "m.gguf")
    report = verify_model(rewritten(tmp_path / "m.gguf", {"llama.context_length": 256}), folder)
    assert (report.ok, report.notes[0][:14]) == (True, "past 48 tokens")
    assert not verify_model(rewritten(tmp_path / "m.gguf", {"llama.context_length": 99}), folder)


def test_xlm_robertas_mask_may_be_padding_as_llama_cpps_converter_has_it(tmp_path):
    folder = small_model("xlm-roberta-reranker", tmp_path)
    config, size = (folder / "config.json").read_bytes(), 320
    tiny("unigram", folder)
    spare = size - Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    tiny("unigram", folder, added=[f"<{n}>" for n in range(spare - 1)] + ["<mask>"])
    (folder / "config.json").write_bytes(config)
    sound = Path(q8codec.convert_model(folder, tmp_path / "m.gguf").outputs[0])
    name, kind = {".tokens": item("<mask>", "[PAD318]")}, {".token_type": item("<mask>", UNUSED)}
    report = verify_model(changed(sound, name | kind), folder)
    assert (report.ok, "no token <mask>" in report.notes[0]) == (True, True)
    assert not verify_model(changed(sound, name), folder)
    assert not verify_model(changed(sound, kind), folder)


def test_a_rerankers_pair_is_judged(tmp_path):
    folder = small_model("xlm-roberta-reranker", tmp_path)
    sound = Path(q8codec.convert_model(folder, tmp_path / "m.gguf").outputs[0])
    for change in (
        {".add_sep_token": False},
        {".seperator_token_id": 7},
        {".add_eos_token": False},
    ):
        assert not verify_model(changed(sound, change), folder)
    assert not verify_model(changed(sound, {"bert.classifier.output_labels": None}), folder)
    # llama-server --reranking ranks with a file that names neither a pooling nor labels.
    bare = changed(sound, {"bert.pooling_type": None, "bert.classifier.output_labels": None})
    bare = bare.replace(tmp_path / "bare.gguf")
    assert not verify_model(changed(bare, {".add_sep_token": False}), bare)


def test_no_scaling_in_place_of_linear_scaling_fails(models, tmp_path):
    _, sound = models["always"]
    scaled = changed(sound, {"llama.rope.scaling.factor": 2.0}).replace(tmp_path / "scaled.gguf")
    (failure,) = verify_model(changed(scaled, {"llama.rope.scaling.type": "none"}), scaled).failures
    assert "positions" in failure


def test_two_rows_of_padding_may_not_have_one_name(models):
    folder, sound = models["byte-level"]
    for source in (None, folder):
        (failure,) = verify_model(
            changed(sound, {".tokens": item("[PAD319]", "[PAD318]")}), source
        ).failures
        assert (failure.kind, "one text" in failure) == ("contradiction", True)


def test_of_two_names_for_a_splitting_rule_only_the_one_that_b9222_lacks_fails(models, tmp_path):
    _, sound = models["byte-level"]
    old, new = (changed(sound, {".pre": n}).replace(tmp_path / n) for n in ("smollm", "mellum2"))
    assert (verify_model(old, new).ok, verify_model(new, old).ok) == (True, False)


def test_an_end_that_only_later_builds_find_by_its_text_needs_its_key(models, tmp_path):
    _, sound = models["byte-level"]
    named = changed(sound, {".tokens": item("<done>", "[e~[")}).replace(tmp_path / "named.gguf")
    (failure,) = verify_model(changed(named, {".eom_token_id": None}), named).failures
    assert "would not stop at '[e~[' in llama.cpp b9222" in failure


@pytest.mark.parametrize("fault", ["absent", "refused"])
def test_a_source_without_a_usable_tokenizer_gives_no_verdict(q8, tmp_path, fault):
    folder = shutil.copytree(TINY_LLAMA, tmp_path / "source")
    q8codec.convert_model(folder, "m.gguf", dtype="f32")
    if fault == "absent":
        (folder / "tokenizer.json").unlink()
    else:
        configure(folder, {"normalizer": {"type": "NFKD"}}, "tokenizer.json")
    ran = q8("verify", "m.gguf", "--source", folder)
    assert (ran.status, "--tensors-only" in ran.err) == (2, True)
    assert q8("verify", "m.gguf", "--source", folder, "--tensors-only").status == 0
    assert "the tokenizer could not be compared" in diff_models(folder, "m.gguf").notes[0]


def test_bare_weights_give_no_verdict_on_a_model(models, tmp_path):
    _, sound = models["always"]
    q8codec.dequantize_model(sound, tmp_path / "weights.safetensors")
    with pytest.raises(DataError, match=r"holds only weights.*--tensors-only"):
        verify_model(sound, tmp_path / "weights.safetensors")


def test_a_key_that_llama_cpp_cannot_read_is_harmless(models):
    folder, path = models["byte-level"]
    marked = rewritten(path, {"myorg.commit": "abc"})
    for model, source in [(marked, folder), (marked, path), (path, marked)]:
        report = verify_model(model, source)
        assert (report.ok, "myorg.commit" in "".join(report.notes)) == (True, True)
    for key in ("llama.commit", "tokenizer.commit", "adapter.commit"):
        assert not verify_model(rewritten(path, {key: "abc"}), folder).ok
