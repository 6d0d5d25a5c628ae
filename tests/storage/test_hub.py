"""hf:// sources: against a stand-in server on loopback, and against the real hub."""

import io
import json
import struct

import numpy as np
import pytest
from safetensors.numpy import save

from mock_hub import COMMIT, mock_hub
from q8codec import convert_model, quantize_model, verify_model
from support import MODELS, TINY_LLAMA, TINY_Q8, normal, python, string

INDEX = {"weight_map": {"a.weight": "one.safetensors", "b.weight": "two.safetensors"}}
SHARDED = {
    "model.safetensors.index.json": json.dumps(INDEX).encode(),
    "one.safetensors": save({"a.weight": normal(2, 32)}),
    "two.safetensors": save({"b.weight": normal(2, 32)}),
}
SPLIT = {f"f16/{path.name}": path.read_bytes() for path in MODELS.glob("split-0*")}
FILES = SHARDED | SPLIT | {"pytorch_model.bin": b"unwanted", "q8.gguf": TINY_Q8.read_bytes()}
GGUF = TINY_Q8.read_bytes()
np.save(NPY := io.BytesIO(), normal(2, 32))
NUMBERED = {
    f"model-0000{n}-of-00002.safetensors": save({f"{n}.weight": normal(2, 32)}) for n in (1, 2)
}
EXTRAS = dict.fromkeys(["config.json", "1_Pooling/config.json", "templates/tools.jinja"], b"{}")
IMATRIX = (
    b"GGUF"
    + struct.pack("<IQQ", 3, 0, 1)
    + string("general.type")
    + struct.pack("<I", 8)
    + string("imatrix")
)


def adapter_of(base, revision=None):
    files = {
        path.name: path.read_bytes() for path in TINY_LLAMA.with_name("tiny-adapter").iterdir()
    }
    config = json.loads(files["adapter_config.json"])
    config |= {"base_model_name_or_path": base, "revision": revision}
    return files | {"adapter_config.json": json.dumps(config).encode()}


REPOSITORIES = {
    "tiny-llama": {path.name: path.read_bytes() for path in TINY_LLAMA.iterdir()},
    "model": FILES,
    "datasets/arrays": {"x.npy": NPY.getvalue(), "y.npy": b""},
    "quants": dict.fromkeys(
        ["mmproj-F16.gguf", "Qwen2.5-F16/m.gguf", "BF16/m-BF16.gguf", "Q/m.Q8_0.gguf"], GGUF
    )
    | {f"Q4_K_M/{name[4:]}": data for name, data in SPLIT.items()},
    "numbered": NUMBERED | EXTRAS | {"README.md": b"", "pytorch_model.bin": b""},
    "half": dict([min(NUMBERED.items())]),
    "awq": NUMBERED | {"config.json": b'{"quantization_config": {"quant_method": "awq"}}'},
    "imatrix": {"m-Q8_0.gguf": IMATRIX},
    "tiny-bnb-4bit": {
        "config.json": b'{"quantization_config": {"quant_method": "bitsandbytes"}}',
        "model.safetensors": b"unwanted",
    },
    "tuned": adapter_of("a/tiny-llama", "refs/pr/1"),
    "tuned-later": adapter_of("a/tiny-llama", "v9"),
    "qlora": adapter_of("a/tiny-bnb-4bit"),
    "stray": adapter_of(str(TINY_LLAMA)),
    "old": {"m.ggmlv3.q4_0.bin": b"tjgg"},
}


EVALUATE = """
import json, sys
from pathlib import Path
from huggingface_hub import snapshot_download
from q8codec import Q8Error, convert_model
from q8codec.files.opening import open_model
from q8codec.transforms.weights import open_weights
from q8codec.storage.locating import locate

def files(source):
    with open_model(source) as model:
        return sorted(file.path.as_posix().split("1" * 40 + "/")[1] for file in model.files)

def extras(source, names):
    folder = locate(source).folder
    return sorted(name for name in names if folder.expects(name) and folder.open(name))

def outcome(expression):
    try:
        return eval(expression)
    except Q8Error as error:
        return str(error)

print(json.dumps(list(map(outcome, sys.argv[1:]))))
"""


@pytest.fixture
def hub(tmp_path):
    with mock_hub(REPOSITORIES) as hub:

        def evaluate(*expressions, **variables):
            """Each one's value or error, from one process: the client reads its settings once."""
            environment = hub.environment(tmp_path, **variables)
            return json.loads(python(EVALUATE, *expressions, env=environment))

        refusals = {"busy": 418, "gated": (403, {"X-Error-Code": "GatedRepo"})}
        hub.evaluate, hub.fault = evaluate, lambda request: refusals.get(request.repository)
        yield hub


def asked_for(hub):
    return {request.file for request in hub.requests if request.action == "resolve"}


def test_an_adapter_finds_its_base_at_its_revision(hub, tmp_path):
    def call(name, base=None):
        out = str(tmp_path / "out.gguf")
        return f"convert_model('hf://a/{name}', {out!r}, base={base!r}, force=True).notes"

    refusals = hub.evaluate(call("qlora"), call("tuned-later"), call("stray"))
    causes = ["already quantized (bitsandbytes)", "no such revision", "nor a name on Hugging Face"]
    for refusal, cause in zip(refusals, causes, strict=True):
        assert cause in refusal
        assert "with --base" in refusal
    assert not any(name.endswith(".safetensors") for name in asked_for(hub))
    calls = call("tuned"), call("qlora", "hf://a/tiny-llama@v1")
    bases = ["hf://a/tiny-llama@refs%2Fpr%2F1", "hf://a/tiny-llama@v1"]
    notes = [[f"merged the adapter into its base, {base}"] for base in bases]
    assert hub.evaluate(*calls) == hub.evaluate(*calls, HF_HUB_OFFLINE="1") == notes
    adapter = TINY_LLAMA.with_name("tiny-adapter")
    assert verify_model(tmp_path / "out.gguf", adapter, base=TINY_LLAMA).exact


def test_every_form_of_address_online_and_then_offline(hub):
    expected = {
        "hf://models/a/model": SHARDED,
        "hf://a/model@v1/q8.gguf": ["q8.gguf"],
        "hf://a/model@refs/pr/1/f16": SPLIT,
        "hf://a/model/f16/split-00002-of-00003.gguf": SPLIT,
        "hf://a/model/two.safetensors": SHARDED,
        "hf://a/numbered/model-00002-of-00002.safetensors": NUMBERED,
        "hf://datasets/a/arrays/x.npy": ["x.npy"],
        "hf://a/quants:q8_0": ["Q/m.Q8_0.gguf"],
        "hf://a/quants@v1:F16": ["Qwen2.5-F16/m.gguf"],
        "hf.co/a/quants:Q4_K_M": [name for name in REPOSITORIES["quants"] if "Q4_K_M" in name],
        "hf://a/quants/Qwen2.5-F16": ["Qwen2.5-F16/m.gguf"],
        "hf://a/quants/BF16/": ["BF16/m-BF16.gguf"],
        "https://huggingface.co/a/model": SHARDED,
        "https://huggingface.co/a/model/tree/main/f16": SPLIT,
        "https://huggingface.co/a/model/resolve/v1/q8.gguf?download=true": ["q8.gguf"],
    }
    calls = [f"files({address!r})" for address in expected] + ["files(Path('hf://a/model'))"]
    needed = [*map(sorted, expected.values()), sorted(SHARDED)]
    assert hub.evaluate(*calls) == needed
    assert asked_for(hub) == {name for names in needed for name in names}
    assert hub.evaluate(*calls, HF_HUB_OFFLINE="1") == needed


def test_a_refusal_names_the_cause_and_downloads_no_weights(hub):
    expected = {
        "hf://a/gated": "the model is gated",
        "hf://a/gated/q8.gguf": "the model is gated",
        "hf://a/absent": "no such model",
        "hf://a/busy": "answered with status 418",
        "hf://a/model@v9": "no such revision",
        "hf://a/model/absent.gguf": "no such file",
        "hf://a/model/absent/m.gguf": "no such file",
        "hf://a/model/q8.gguf:Q8_0": "no such file",
        "hf://gpt2": "Write hf://owner/name",
        "https://huggingface.co/a/model/discussions/1": "unsupported",
        "hf://buckets/a/b/m.gguf": "in a bucket",
        "hf://a/quants": "name one: BF16/, Q/, Q4_K_M/, Qwen2.5-F16/",
        "hf://a/quants:Q4_K": "no model with the tag Q4_K; name one: BF16/m-BF16.gguf, ",
        "hf://a/quants:m": "several models with the tag m",
        "hf://a/numbered:Q8_0": "has no GGUF model",
        "hf://a/old": "model, only m.ggmlv3.q4_0.bin",
        "hf://a/awq": "already quantized (AWQ)",
    }
    outcomes = hub.evaluate(*(f"open_weights({address!r})" for address in expected))
    for words, outcome in zip(expected.values(), outcomes, strict=True):
        assert words in outcome
    assert asked_for(hub) == {"config.json"}
    half, imatrix = hub.evaluate("files('hf://a/half')", "files('hf://a/imatrix:Q8_0')")
    assert "2 of 2 is missing: hf://a/half/model-00002" in half
    assert "an importance matrix" in imatrix


def test_the_hubs_answer_is_given_when_the_cache_has_other_files(hub):
    _, absent = hub.evaluate("files('hf://a/model')", "files('hf://a/model/absent/m.gguf')")
    assert "no such file" in absent


def test_offline_with_nothing_in_the_cache(hub):
    (refusal,) = hub.evaluate("files('hf://a/model')", HF_HUB_OFFLINE="1")
    assert refusal == "hf://a/model is not in the cache, and HF_HUB_OFFLINE is set"


def test_the_files_beside_the_weights(hub):
    wanted = ["config.json", "1_Pooling/config.json", "templates/tools.jinja", "absent.json"]
    calls = [
        f"extras('hf://a/numbered', {wanted})",
        f"extras('hf://a/numbered/{min(NUMBERED)}', {wanted})",
        "extras('hf://a/numbered/1_Pooling', ['config.json'])",
    ]
    expected = [sorted(EXTRAS), sorted(EXTRAS), ["config.json"]]
    assert hub.evaluate(*calls) == expected
    assert asked_for(hub) == set(EXTRAS)
    assert hub.evaluate(*calls[::2], HF_HUB_OFFLINE="1") == expected[::2]
    absent, bare = hub.evaluate(
        "extras('hf://a/numbered/absent', [])", "convert_model('hf://a/old', 'out.gguf')"
    )
    assert "no such file" in absent
    assert "has no config.json" in bare


def test_a_branch_that_moves_meanwhile_gives_no_mixture(hub, tmp_path):
    (tmp_path / "expected").mkdir()
    (expected,) = convert_model(TINY_LLAMA, tmp_path / "expected/out.gguf").outputs
    hub.evaluate(f"convert_model('hf://a/tiny-llama', {str(tmp_path / 'out.gguf')!r}).bytes")
    assert (tmp_path / "out.gguf").read_bytes() == expected.read_bytes()
    assert [request.action for request in hub.requests if request.revision != COMMIT] == [
        "revision"
    ]


def test_offline_after_a_filtered_download(hub):
    hub.evaluate(
        "snapshot_download('a/numbered', allow_patterns='*.safetensors')",
        "snapshot_download('a/quants', allow_patterns='*Q8_0*')",
        "snapshot_download('a/model', allow_patterns='one.*')",
    )
    weights, tagged, dispensed, needed, half = hub.evaluate(
        "files('hf://a/numbered')",
        "files('hf://a/quants:Q8_0')",
        "extras('hf://a/numbered', ['absent.json'])",
        "extras('hf://a/numbered', ['templates/tools.jinja'])",
        "files('hf://a/model')",
        HF_HUB_OFFLINE="1",
    )
    assert (weights, dispensed) == (sorted(NUMBERED), [])
    assert tagged == ["Q/m.Q8_0.gguf"]
    assert "hf://a/numbered/templates/tools.jinja is not in the cache" in needed
    assert "model.safetensors.index.json is not in the cache" in half


@pytest.mark.download
def test_minilm(tmp_path):
    source, rmse = "hf://sentence-transformers/all-MiniLM-L6-v2", {}
    for method in ("reference", "refined"):
        quantize_model(source, tmp_path / method, method=method)
        report = verify_model(tmp_path / method, source)
        assert report.exact
        assert {tensor.method for tensor in report.tensors if tensor.check} == {method}
        rmse[method] = max(tensor.check.rmse for tensor in report.tensors if tensor.check)
    assert rmse["refined"] < rmse["reference"]
