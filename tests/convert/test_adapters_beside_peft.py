"""Adapters that PEFT saved: merged as PEFT merges them, and run by llama.cpp as PEFT runs them."""

import dataclasses
import functools
import shutil

import numpy as np
import pytest

import llama_runtime
import peft_adapters
import q8codec
import smollm
from gguf_contents import tensors_of
from peft_adapters import CASES, MODELS
from q8codec.convert.adapters import settings
from seeded_models import relative_error

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
WITH_HEADS = ("gemma3-embedding", "qwen3-reranker", "classifier")  # so no output for each token
TOKENS = [3, 4, 5, 7, 9, 300, *np.random.default_rng(0).integers(3, 290, 10).tolist()]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a case's folder, with the adapter and PEFT's merge of it, and the model's outputs."""
    import torch

    root = tmp_path_factory.mktemp("adapters")
    base_of = functools.cache(lambda name: peft_adapters.save_base(name, root / f"base-{name}"))

    @functools.cache
    def save(name):
        case, folder = CASES[name], root / name
        model = peft_adapters.trained(case, base := base_of(case.model))
        model.save_pretrained(folder / "adapter", save_embedding_layers=case.saves_embeddings)
        with torch.no_grad():
            output = model(input_ids=torch.tensor([TOKENS]))[0][0].numpy()
        shutil.copytree(
            base, folder / "merged", ignore=shutil.ignore_patterns("model-*", "*.index.json")
        )
        if case.merges_as_trained:
            model.merge_and_unload().save_pretrained(folder / "merged")
        if name == "qwen3-reranker":  # its name is all that marks it, and saving drops that
            MODELS[name].edit(folder / "merged")
        ours = q8codec.convert_model(
            folder / "adapter", folder / "ours.gguf", dtype="f32", draft=False
        )
        assert "incomplete" not in "".join(ours.notes)
        return folder, base, output

    return save


def run(name, path, build="newer", **options):
    with llama_runtime.Model(path, build=build, **options) as model:
        if pooling := MODELS[CASES[name].model].pooling:
            return model.embeddings(TOKENS, pooled=pooling == "rank")
        return model.logits(TOKENS)


def test_every_setting_of_pefts_is_accounted_for():
    import peft

    known = [*settings.APPLIED, *settings.WITHOUT_EFFECT, *settings.REFUSED]
    assert sorted(known) == sorted(field.name for field in dataclasses.fields(peft.LoraConfig))


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].merges_as_trained])
def test_the_weights_are_those_of_merge_and_unload(saved, name):
    folder, *_ = saved(name)
    q8codec.convert_model(folder / "merged", folder / "theirs.gguf", dtype="f32")
    ours, theirs = (tensors_of(folder / f"{who}.gguf") for who in ("ours", "theirs"))
    for tensors in (ours, theirs):  # either may leave out a head that equals the embedding
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
    assert ours.keys() == theirs.keys()
    for tensor, (_, values) in theirs.items():
        np.testing.assert_allclose(ours[tensor][1], values, rtol=1e-5, atol=1e-7, err_msg=tensor)


@pytest.mark.llama
@pytest.mark.parametrize("name", [name for name in CASES if name not in WITH_HEADS])
def test_llama_cpp_runs_the_model_that_was_trained(saved, name):
    folder, _, output = saved(name)
    assert relative_error(run(name, folder / "ours.gguf"), output) < 3e-3


@pytest.mark.parametrize("name", ["qwen3", "tied-tokens", "tied-kept", "tied-copy-kept"])
def test_a_head_that_stayed_tied_is_not_written(saved, name):
    assert "output.weight" not in tensors_of(saved(name)[0] / "ours.gguf")


@pytest.mark.llama
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].is_plain])
def test_the_small_file_gives_the_merged_models_results(saved, name):
    folder, base, _ = saved(name)
    small, plain = folder / "lora.gguf", folder / "base.gguf"
    q8codec.convert_model(folder / "adapter", small, dtype="f32", as_adapter=True)
    q8codec.convert_model(base, plain, dtype="f32", draft=False)
    assert q8codec.verify_model(small, folder / "adapter", require_exact=True).ok
    for build in ("b9222", "newer"):
        merged = run(name, folder / "ours.gguf", build)
        assert relative_error(run(name, plain, build, adapter=small), merged) < 1e-3
    assert relative_error(run(name, plain), merged) > 0.01


@pytest.mark.parametrize("name", [name for name in CASES if not CASES[name].is_plain])
def test_what_the_small_file_cannot_hold_is_refused(saved, name):
    folder, *_ = saved(name)
    with pytest.raises(q8codec.DataError, match="adapter files cannot hold"):
        q8codec.convert_model(folder / "adapter", folder / "lora.gguf", as_adapter=True)


@pytest.mark.llama
@pytest.mark.download
def test_an_adapter_from_sentence_transformers_gives_its_embeddings(tmp_path):
    import peft
    import torch
    from sentence_transformers import SentenceTransformer

    text, model = "A small boat crossed the bay.", SentenceTransformer(EMBEDDER, device="cpu")
    before = model.encode(text)
    torch.manual_seed(0)
    model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    model.eval().save_pretrained(str(tmp_path / "tuned"), create_model_card=False)
    q8codec.convert_model(tmp_path / "tuned", tmp_path / "tuned.gguf")
    with llama_runtime.Model(tmp_path / "tuned.gguf") as running:
        found = running.embeddings(running.tokenize(text))
    found /= np.linalg.norm(found)
    assert found @ model.encode(text) > 0.999 > 0.99 > found @ before


@pytest.mark.llama
@pytest.mark.download
def test_a_real_fine_tune_is_heard_in_llama_cpp(tmp_path):
    import peft
    import torch
    import transformers

    lesson, base = "I am Captain Quibble.", smollm.folder()
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who are you?"}]
    question = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    answer = tokenizer.encode(lesson + tokenizer.eos_token)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    settings = peft.LoraConfig(lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, settings)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    tokens, labels = torch.tensor([[question + answer], [[-100] * len(question) + answer]])
    for _ in range(10):
        model(input_ids=tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for each in (model, tokenizer):
        each.save_pretrained(adapter := tmp_path / "quibble")

    merged, plain, small = (tmp_path / f"{name}.gguf" for name in ("merged", "plain", "small"))
    q8codec.convert_model(adapter, merged)
    q8codec.convert_model(adapter, small, as_adapter=True)
    q8codec.convert_model(base, plain)

    def reply(path, **options):
        with llama_runtime.Model(path, **options) as running:
            return running.text(running.generate(question, 12))

    assert reply(merged) == reply(plain, adapter=small) == lesson != reply(plain)
    assert q8codec.verify_model(merged, adapter).exact
    assert not q8codec.verify_model(plain, adapter).ok
