"""Embedders and rerankers: what is refused, what is written, and what the caller is told."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from checkpoints import editing_weights
from family_goldens import small_model
from q8codec import DataError, FileError, convert_model, open_gguf, verify_model
from q8codec.convert.embedders_rerankers import messages
from search_models import (
    CHAT,
    MODEL,
    PAIRS,
    POOLING,
    SCORE,
    TEXT,
    add,
    answer_ids,
    calls,
    chain,
    unnamed,
    with_logit_score,
)
from tokenizer_folders import tiny

GEMMA, CLASSIFIER, QWEN3 = "gemma3-embedding", "xlm-roberta-reranker", "qwen3-reranker"
RERANK = "tokenizer.chat_template.rerank"


@pytest.fixture
def model(tmp_path):
    return lambda name: small_model(name, tmp_path)


def notes(folder):
    found = convert_model(folder, folder.parent / "out.gguf", force=True).notes
    return [note for note in found if not note.startswith("left out")]


def keys(folder):
    notes(folder)
    with open_gguf(folder.parent / "out.gguf") as file:
        return dict(file.metadata)


def refusal(folder, error=DataError):
    with pytest.raises(error) as raised:
        convert_model(folder, folder.parent / "out.gguf")
    assert not (folder.parent / "out.gguf").exists()
    return str(raised.value)


@pytest.mark.parametrize(
    ("name", "file", "settings", "words"),
    [
        ("bert", TEXT, {"config_kwargs": {"num_hidden_layers": 1}}, "config_kwargs.num_hidden"),
        ("bert", TEXT, {"config_args": {"hidden_act": "relu"}}, "config_args.hidden_act"),
        ("bert", TEXT, {"model_kwargs": {"variant": "fp16"}}, "model_kwargs.variant"),
        ("bert", TEXT, {"tokenizer_args": {"do_lower_case": False}}, "args.do_lower_case"),
        ("bert", TEXT, {"processing_kwargs": {"text": {"add_special_tokens": 0}}}, "add_special"),
        ("bert", TEXT, {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        ("bert", TEXT, {"transformer_task": "fill-mask"}, "fill-mask"),
        ("bert", TEXT, calls(["hidden_states", -2]), "method_output_name"),
        ("bert", TEXT, calls(None), "method_output_name"),
        ("bert", TEXT, calls(name="sentence_embedding"), "module_output_name"),
        ("bert", TEXT, calls(method="embeddings"), "message.method"),
        ("bert", TEXT, {"config_kwargs": 3}, "must be an object"),
        ("bert", "sentence_roberta_config.json", {"new": 1}, '"new"'),
        ("bert", MODEL, {"new": 1}, '"new"'),
        ("bert", MODEL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("bert", POOLING, {"new": 1}, '"new"'),
        ("bert", POOLING, {"include_prompt": False}, "include_prompt is false"),
        ("roberta", POOLING, {"include_prompt": False}, "include_prompt is false"),
        ("bert", POOLING, {"pooling_mode_max_tokens": True}, '"max", "mean"'),
        ("bert", POOLING, {"pooling_mode": ["mean", "cls"]}, '"mean", "cls"'),
        ("bert", "2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "input"),
        ("roberta", "config.json", {"pad_token_id": None}, "pad_token_id"),
        (GEMMA, "2_Dense/config.json", {"bias": True}, "bias is true"),
        (GEMMA, "3_Dense/config.json", {"activation_function": "torch.nn.Tanh"}, "Tanh"),
        (GEMMA, "3_Dense/config.json", {"use_residual": True}, "use_residual"),
        (GEMMA, "3_Dense/config.json", {"out_features": 32}, "out_features is 32"),
        (GEMMA, "config.json", {"use_bidirectional_attention": False}, "Dense module"),
        (GEMMA, "config.json", {"query_pre_attn_scalar": 64}, "query_pre_attn_scalar"),
        (CLASSIFIER, "config.json", {"id2label": {"0": "a", "1": "b"}}, "one label"),
        (CLASSIFIER, TEXT, calls("logits", "scores", format="flat"), "modality_config.message"),
        ("bert", "config.json", {"model_type": "mpnet"}, "relative positions"),
        ("bert", "config.json", {"architectures": ["BertForSequenceClassification"]}, "segment"),
        (QWEN3, "config.json", {"architectures": ["Qwen3ForSequenceClassification"]}, "prompt"),
    ],
)
def test_settings_that_would_give_another_model(model, name, file, settings, words):
    folder = model(name)
    add(folder, file, settings)
    message = refusal(folder)
    assert words in message
    assert "convert_hf_to_gguf" not in message  # which fails on these, or gives a wrong file


def test_modules_that_llama_cpp_lacks(model):
    folder = model("bert")
    for kinds, words in {
        ("Transformer", "Pooling", "LayerNorm"): "LayerNorm",
        ("Transformer", "Normalize"): "no such order",
        ("Transformer", "Pooling", "Dense"): "no such folder",
    }.items():
        chain(folder, *kinds)
        assert words in refusal(folder)
    chain(folder, "Transformer", "Pooling", package="custom_st")
    assert "custom_st.Transformer" in refusal(folder)
    chain(folder, "Transformer", "Pooling")
    (folder / POOLING).unlink()
    assert "is missing" in refusal(folder, FileError)


@pytest.mark.parametrize("prompt", [3, "\ud800"])
def test_a_prompt_that_is_not_text(model, prompt):
    folder = model(QWEN3)
    (folder / MODEL).write_text(json.dumps({"prompts": {"a": prompt}, "default_prompt_name": "a"}))
    assert "prompts is damaged" in refusal(folder, FileError)


def test_a_bidirectional_language_model_is_no_embedder(model):
    folder = model(GEMMA)
    (folder / "modules.json").unlink()
    add(folder, "config.json", {"architectures": ["Gemma3ForCausalLM"]})
    assert "use_bidirectional_attention is true" in refusal(folder)


def test_harmless_settings_need_no_word(model):
    folder = model("bert")
    chain(folder, "Transformer", "Pooling", "Dropout", "Normalize")
    add(folder, TEXT, calls() | {"max_seq_length": 256, "model_args": {"torch_dtype": "float16"}})
    add(folder, MODEL, {"prompts": {"query": "", "document": None}, "default_prompt_name": None})
    add(folder, MODEL, {"similarity_fn_name": "dot", "__version__": {"pytorch": "2"}})
    add(folder, POOLING, {"pooling_mode": "lasttoken", "include_prompt": False})
    assert notes(folder) == []


@pytest.mark.parametrize(
    ("file", "settings", "words"),
    [
        (MODEL, {"prompts": {"a": "Q:\n"}, "default_prompt_name": "a"}, r"'Q:\n' before each text"),
        (MODEL, {"prompts": {"query": "q: "}}, "'q: ' before each query"),
        (MODEL, {"prompts": {"passage": "p: "}}, "'p: ' before each document"),
        (MODEL, {"prompts": {"STS": "s: "}}, "'STS'"),
        (MODEL, {"truncate_dim": 16}, "first 16 values"),
        (MODEL, {"similarity_fn_name": "dot"}, '"embd_normalize": -1'),
        (TEXT, {"max_seq_length": 100}, "to 100 tokens"),
        (TEXT, {"max_seq_length": 100, "tokenizer_args": {"model_max_length": 50}}, "to 50 tokens"),
        ("tokenizer_config.json", {"model_max_length": 90, "truncation_side": "left"}, "its start"),
    ],
)
def test_the_caller_is_told_what_lies_outside_the_network(model, file, settings, words):
    folder = model("bert")
    chain(folder, "Transformer", "Pooling")
    add(folder, file, settings)
    (note,) = notes(folder)
    assert words in note


def test_a_model_that_takes_messages(model):
    folder = model("bert")
    add(folder, TEXT, calls(format="flat"))
    assert "no chat template" in notes(folder)[0]
    add(folder, MODEL, {"prompts": {"a": "find"}, "default_prompt_name": "a"})
    (folder / "chat_template.jinja").write_text(CHAT)
    pattern, special = notes(folder)
    assert "'[system]find[user]{text}'" in pattern
    assert "/tokenize" in special
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content | trim }}")
    assert "through the chat template" in notes(folder)[0]
    marked = "{% generation %}<{{ messages[-1].content }}>{% endgeneration %}"
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%%') }}" + marked)
    assert "'%<{text}>'" in notes(folder)[0]


@pytest.mark.parametrize(
    ("file", "settings", "words"),
    [
        (TEXT, {"max_seq_length": "long"}, "max_seq_length"),
        (MODEL, {"truncate_dim": 0}, "truncate_dim"),
        (MODEL, {"prompts": {"query": ["a"]}}, "prompts"),
        (TEXT, calls(format="flat"), "no system role"),
    ],
)
def test_advice_that_cannot_be_worked_out_stops_nothing(model, file, settings, words):
    folder = model("bert")
    add(folder, file, settings)
    (folder / "chat_template.jinja").write_text("{{ raise_exception('no system role') }}")
    assert any("is missing here" in note and words in note for note in notes(folder))


@pytest.mark.parametrize("name", ["roberta", CLASSIFIER, GEMMA, QWEN3])
@pytest.mark.parametrize("dtype", ["q8_0", "q4_k_m"])
def test_verify_proves_the_file(model, tmp_path, name, dtype):
    folder = model(name)
    convert_model(folder, tmp_path / "out.gguf", dtype=dtype)
    assert verify_model(tmp_path / "out.gguf", folder, require_exact=True).failures == []


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        (CLASSIFIER, "tokenizer.ggml.add_sep_token", False),
        (CLASSIFIER, "tokenizer.ggml.seperator_token_id", 5),
        (CLASSIFIER, "tokenizer.ggml.add_eos_token", False),
        (CLASSIFIER, "bert.classifier.output_labels", ["a", "b"]),
        (QWEN3, RERANK, "{query} {document}"),
        (QWEN3, "qwen3.pooling_type", 3),
        (GEMMA, "gemma-embedding.attention.sliding_window", 4),
    ],
)
def test_verify_fails_a_key_that_changes_the_scores(model, tmp_path, name, key, value):
    folder = model(name)
    convert_model(folder, tmp_path / "out.gguf", set={key: value})
    assert not verify_model(tmp_path / "out.gguf", folder).ok


def test_the_dense_layers_are_inputs_like_any_other(model, tmp_path):
    folder = model(GEMMA)
    notes(folder)
    layer = folder / "3_Dense/model.safetensors"
    layer.write_bytes(layer.read_bytes()[:-64] + bytes(64))
    (failure,) = verify_model(tmp_path / "out.gguf", folder, require_exact=True).failures
    assert "dense_3.weight" in failure
    layer.unlink()
    with pytest.raises(FileError, match="3_Dense"):
        notes(folder)


def test_a_classifier_says_how_its_scores_relate(model):
    folder = model(CLASSIFIER)
    assert notes(folder)[0].endswith("logit, to which CrossEncoder applies Sigmoid")
    add(folder, MODEL, {"activation_fn": "torch.nn.modules.linear.Identity"})
    assert notes(folder)[0].endswith("transformers' logit")


def test_a_classifier_whose_tokenizer_marks_segments(model):
    folder = model(CLASSIFIER)
    config = (folder / "config.json").read_bytes()
    tiny("wordpiece", folder)
    (folder / "config.json").write_bytes(config)
    add(folder, "config.json", {"type_vocab_size": 2})
    assert "segment ids" in refusal(folder)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("README.md", "---\nlicense: mit\n---\r\n# Qwen3-Reranker-0.6B\n"),
        ("README.md", "---\nbase_model: Qwen/Qwen3-Reranker-4B\n---\n"),
        ("chat_template.jinja", PAIRS),
    ],
)
def test_signs_of_a_qwen3_reranker(model, file, text):
    folder = unnamed(model(QWEN3))
    (folder / "README.md").write_text("Not one of the Qwen3-Reranker models.")
    assert RERANK not in keys(folder)
    (folder / file).write_text(text)
    found = keys(folder)
    assert (found["qwen3.pooling_type"], found["tokenizer.chat_templates"]) == (4, ["rerank"])
    assert found[RERANK].count("{query}") == found[RERANK].count("{document}") == 1


def test_a_reranker_that_gets_no_head_says_so(model):
    folder = unnamed(model(QWEN3))
    (folder / "README.md").write_text("---\npipeline_tag: text-ranking\n---\n")
    assert "no ranking head" in notes(folder)[0]


@pytest.mark.parametrize("source", ["lm_head", "model.embed_tokens"])
def test_logit_score_gives_the_answers_and_the_template_gives_the_prompt(model, tmp_path, source):
    folder = with_logit_score(unnamed(model(QWEN3)))
    no, yes = answer_ids(folder)
    add(folder, SCORE, {"true_token_id": yes, "false_token_id": no})
    add(folder, MODEL, {"prompts": {"a": "is it?"}, "default_prompt_name": "a"})
    if source != "lm_head":
        add(folder, "config.json", {"tie_word_embeddings": True})
        with editing_weights(folder) as weights:
            del weights["lm_head.weight"]
    rows = load_file(folder / "model.safetensors")[f"{source}.weight"][[yes, no]]
    convert_model(folder, tmp_path / "out.gguf", dtype="f32")
    with open_gguf(tmp_path / "out.gguf") as file:
        assert file.metadata[RERANK] == "is it?\nQ: {query} D: {document}\nA:"
        assert np.array_equal(file.tensors["cls.output.weight"][:], rows.astype(np.float32))


@pytest.mark.parametrize(
    ("template", "file", "settings", "words"),
    [
        (PAIRS, SCORE, {"false_token_id": None}, "false_token_id"),
        (PAIRS, SCORE, {"true_token_id": 320}, "true_token_id"),
        (PAIRS, "config.json", {"model_type": "qwen2", "architectures": None}, "only for Qwen3"),
        (PAIRS, TEXT, calls("logits", "causal_logits"), "needs a prompt"),
        ("{{ messages[0].content }}", TEXT, {}, "unchanged"),
        (PAIRS.replace("D: {{ m.content", "D: {{ m.content[:4000]"), TEXT, {}, "unchanged"),
        ("{{ raise_exception('no such role') }}", TEXT, {}, "no such role"),
        ("{{ messages.__class__.__mro__ }}", TEXT, {}, "unsafe"),
    ],
)
def test_questions_that_llama_server_cannot_ask(model, template, file, settings, words):
    folder = with_logit_score(model(QWEN3), template)
    add(folder, file, settings)
    assert words in refusal(folder)


def test_a_template_that_never_ends_is_stopped(model, monkeypatch):
    monkeypatch.setattr(messages, "_SECONDS", 0.3)
    endless = "{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3
    assert "did not finish" in refusal(with_logit_score(model(QWEN3), endless))
