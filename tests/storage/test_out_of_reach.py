"""A file that could not be fetched is not a file that does not exist."""

import json
import os
from contextlib import suppress

import pytest
from huggingface_hub import constants, errors, hf_hub_download, snapshot_download
from safetensors.numpy import save

from family_goldens import small_model
from mock_hub import files_in
from q8codec import FileError, convert_model, diff_models, quantize_model, verify_model
from q8codec.files.opening import open_model
from q8codec.storage.folders import LocalFolder
from search_models import unnamed
from support import MODELS, TINY_LLAMA, TINY_Q8, normal

FOR_AUTO_MODEL = ["config.json", "model.safetensors", "tokenizer.model", "tokenizer_config.json"]
CARD = b"---\nlicense: mit\n---\n"


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def gemma(hub, tmp_path):
    """EmbeddingGemma, of which the cache has what AutoModel fetches. Gives its conversion."""
    folder = small_model("gemma3-embedding", tmp_path)
    hub.repositories[folder.name] = files_in(folder)
    for name in FOR_AUTO_MODEL:
        hf_hub_download("a/gemma3-embedding", name)
    return convert_model(folder, tmp_path / "expected.gguf").outputs[0]


@pytest.mark.parametrize("action", ["revision", "tree", "resolve"])
def test_one_429_changes_nothing(hub, gemma, tmp_path, action):
    faults = [429]
    hub.fault = lambda request: faults.pop() if faults and request.action == action else None
    convert_model("hf://a/gemma3-embedding", tmp_path / "out.gguf")
    assert not faults
    assert (tmp_path / "out.gguf").read_bytes() == gemma.read_bytes()


@pytest.mark.parametrize("cause", ["status 429", "status 503", "HF_HUB_OFFLINE"])
def test_a_partial_cache_is_not_the_whole_model(hub, gemma, tmp_path, go_offline, cause):
    if cause == "HF_HUB_OFFLINE":
        go_offline()
    else:
        hub.fault = lambda request: int(cause[-3:])
    source, out = "hf://a/gemma3-embedding", tmp_path / "out.gguf"
    for call in (convert_model, quantize_model, lambda *_: verify_model(gemma, source)):
        with pytest.raises(FileError, match=f"cannot tell whether {source} has .*{cause}"):
            call(source, out)
    assert not out.exists()
    with open_model(source) as model:  # which needs only the weights
        assert model.tensors


def test_any_run_online_tells_later_runs_what_is_missing(hub, gemma, tmp_path, go_offline):
    with open_model("hf://a/gemma3-embedding"):
        go_offline()
    with pytest.raises(FileError, match=r"gemma3-embedding/\w+.json is not in the cache"):
        convert_model("hf://a/gemma3-embedding", tmp_path / "out.gguf")


def test_the_caches_own_record_of_an_absence_counts(hub, tmp_path, go_offline):
    hub.repositories["m"] = {"model.safetensors": save({"a.weight": normal(2, 32)})}
    for name in ("model.safetensors", "modules.json"):
        with suppress(errors.EntryNotFoundError):
            hf_hub_download("a/m", name)
    go_offline()
    assert quantize_model("hf://a/m", tmp_path / "out.gguf").outputs


def test_an_address_means_the_same_model_offline(hub, go_offline):
    weights = save({"a.weight": normal(2, 32)})
    hub.repositories["m"] = {"model.safetensors": weights, "q8.gguf": TINY_Q8}
    hub.repositories["n"] = dict.fromkeys(["model.safetensors", "model.fp16.safetensors"], weights)
    snapshot_download("a/m", allow_patterns="*.gguf")
    hf_hub_download("a/n", "model.fp16.safetensors")
    go_offline()
    for address in ("hf://a/m", "hf://a/n"):
        with pytest.raises(FileError, match=r"model\.safetensors.* not in the cache"):
            open_model(address)


def test_a_shard_that_is_not_cached_is_no_damage(hub, go_offline):
    hub.repositories["m"] = {path.name: path for path in MODELS.glob("split-0*")}
    hf_hub_download("a/m", "split-00001-of-00003.gguf")
    go_offline()
    with pytest.raises(FileError, match="cannot tell whether hf://a/m has split-00002"):
        verify_model("hf://a/m")


def test_an_index_that_cannot_be_fetched_is_not_passed_over(hub):
    names = ["model.safetensors", "mtp.safetensors"]
    index = json.dumps({"weight_map": dict(zip(names, names, strict=True))}).encode()
    hub.repositories["m"] = {name: save({name: normal(2, 32)}) for name in names}
    hub.repositories["m"]["model.safetensors.index.json"] = index
    hub.fault = lambda request: 500 if "index" in request.file else None
    with pytest.raises(FileError, match=r"only a shard: .*status 500"):
        open_model("hf://a/m")


def test_a_tokenizer_that_cannot_be_fetched_is_no_difference(hub):
    hub.repositories["m"] = files_in(TINY_LLAMA)
    hub.fault = lambda request: 503 if request.file == "tokenizer.json" else None
    with pytest.raises(FileError, match=r"tokenizer\.json: .*status 503"):
        diff_models("hf://a/m", TINY_LLAMA.with_name("tiny-llama-q8.gguf"))


def test_a_card_is_dispensed_with_only_offline(hub, tmp_path, go_offline):
    hub.repositories["m"] = files_in(TINY_LLAMA) | {"README.md": CARD}
    hub.fault = lambda request: 429 if request.file == "README.md" else None
    with pytest.raises(FileError, match=r"README\.md: .*status 429"):
        convert_model("hf://a/m", tmp_path / "out.gguf")
    snapshot_download("a/m", ignore_patterns="*.md")
    go_offline()
    (note,) = convert_model("hf://a/m", tmp_path / "out.gguf").notes
    assert "README.md is not in the cache" in note


def test_a_card_that_may_name_a_reranker_is_asked_for(hub, tmp_path, go_offline):
    folder = unnamed(small_model("qwen3-reranker", tmp_path))
    hub.repositories["m"] = files_in(folder) | {"README.md": b"# Qwen3-Reranker-0.6B\n"}
    snapshot_download("a/m", ignore_patterns="*.md")
    go_offline()
    with pytest.raises(FileError, match=r"README\.md is not in the cache"):
        convert_model("hf://a/m", tmp_path / "out.gguf")


def test_a_local_file_that_may_not_be_looked_for_is_not_absent(tmp_path, monkeypatch):
    def denied(_):
        raise PermissionError(13, "Permission denied")

    assert not LocalFolder(tmp_path).expects("1_Pooling/config.json")
    with monkeypatch.context() as patch:
        patch.setattr(os, "lstat", denied)
        assert LocalFolder(tmp_path).expects("1_Pooling/config.json")
