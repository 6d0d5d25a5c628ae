"""Reading by ranges: the same results as from a disk, for no more bytes than are needed."""

import copy
import io
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir
from safetensors.numpy import save

import peft_adapters
from family_goldens import GOLDENS, small_model
from importances import uneven_sums, write_imatrix
from mock_hub import COMMIT, files_in
from q8codec import (
    FileError,
    convert_model,
    encode,
    matmul,
    open_gguf,
    quantize_model,
    write_gguf,
)
from q8codec.files import fortran
from q8codec.files.opening import open_model
from q8codec.files.values import values_of
from q8codec.files.walk import Job, walk
from q8codec.storage import read_ahead, spans
from q8codec.transforms import derived
from q8codec.transforms.weights import open_weights
from q8codec.verify.model import verify_each
from q8codec.verify.request import Request
from support import MODELS, TINY, TINY_LLAMA, TINY_Q8, normal

ADAPTER = TINY_LLAMA.with_name("tiny-adapter")
WEIGHTS = (".safetensors", ".gguf", ".npy", ".npz", ".q8")


def cached_weights(hub):
    return [path.name for path in hub.cache.rglob("*") if path.suffix in WEIGHTS]


def share_sent(hub):
    """Of the bytes of all the weights on the Hub."""
    files = [(n, c) for each in hub.repositories.values() for n, c in each.items()]
    sizes = [
        len(c) if isinstance(c, bytes) else c.stat().st_size
        for n, c in files
        if n.endswith(WEIGHTS)
    ]
    return sum(size for name, size in hub.sent.items() if name.endswith(WEIGHTS)) / sum(sizes)


def ranges_asked(hub):
    return sum(request.action == "stored" for request in hub.requests)


@pytest.fixture
def small_memory(monkeypatch):
    """So that small models overflow what is kept, as real ones do."""
    monkeypatch.setattr(spans, "_KEPT_BYTES", 128 << 10)
    monkeypatch.setattr(read_ahead, "_BATCH_BYTES", 32 << 10)


@pytest.mark.parametrize("family", GOLDENS)
def test_every_family_is_read_once(hub, tmp_path, small_memory, family):
    folder = small_model(family, tmp_path)
    hub.repositories[family] = files_in(folder)
    (expected,) = convert_model(folder, tmp_path / "expected.gguf").outputs
    (out,) = convert_model(f"hf://a/{family}", tmp_path / "out.gguf", remote=True).outputs
    assert out.read_bytes() == expected.read_bytes()
    assert share_sent(hub) < 1.1
    assert not cached_weights(hub)


@pytest.mark.parametrize("adapter", ["hf://a/tiny-adapter", ADAPTER])
@pytest.mark.parametrize("as_adapter", [False, True])
def test_an_adapter_and_its_base(hub, tmp_path, adapter, as_adapter):
    hub.repositories |= {"tiny-adapter": files_in(ADAPTER), "tiny-llama": files_in(TINY_LLAMA)}
    options = {"as_adapter": as_adapter, "dtype": "f16"}
    (expected,) = convert_model(ADAPTER, tmp_path / "a.gguf", base=TINY_LLAMA, **options).outputs
    convert_model(adapter, tmp_path / "b.gguf", base="hf://a/tiny-llama", remote=True, **options)
    assert (tmp_path / "b.gguf").read_bytes() == expected.read_bytes()
    assert not cached_weights(hub)
    assert ranges_asked(hub) <= 6


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["experts-stacked", "dora-conv1d", "tied-both", "grown-tokens"])
def test_adapters_as_peft_saves_them(hub, tmp_path, name):
    case = peft_adapters.CASES[name]
    base = peft_adapters.save_base(case.model, tmp_path / "base")
    model = peft_adapters.trained(case, base)
    model.save_pretrained(tmp_path / "tuned", save_embedding_layers=case.saves_embeddings)
    hub.repositories |= {"tuned": files_in(tmp_path / "tuned"), "base": files_in(base)}
    (expected,) = convert_model(tmp_path / "tuned", tmp_path / "a.gguf").outputs
    convert_model("hf://a/tuned", tmp_path / "b.gguf", base="hf://a/base", remote=True)
    assert (tmp_path / "b.gguf").read_bytes() == expected.read_bytes()
    assert share_sent(hub) < 1.1
    assert ranges_asked(hub) < 40


@pytest.mark.parametrize("balance", [False, True])
def test_a_release_and_its_verification_each_read_the_source_once(
    hub, tmp_path, small_memory, balance
):
    hub.repositories["tiny-llama"] = files_in(TINY_LLAMA)
    (plain,) = convert_model(TINY_LLAMA, tmp_path / "f32.gguf", dtype="f32").outputs
    matrix = write_imatrix(tmp_path / "imatrix.gguf", uneven_sums(plain))
    source, options = "hf://a/tiny-llama", {"dtype": "q8_0,q4_0", "imatrix": matrix}
    expected = convert_model(TINY_LLAMA, tmp_path / "a-{FTYPE}.gguf", balance=balance, **options)
    made = convert_model(source, tmp_path / "{FTYPE}.gguf", balance=balance, remote=True, **options)
    for path, other in zip(made.outputs, expected.outputs, strict=True):
        assert path.read_bytes() == other.read_bytes()
    assert share_sent(hub) < 1.1
    hub.sent.clear()
    reports = verify_each(made.outputs, Request(source, imatrix=matrix, remote=True), None, None)
    assert [report.exact for report in reports] == [True, True]
    assert share_sent(hub) < 1.1


def test_fp8_shards_and_several_types(hub, tmp_path, small_memory):
    for shard in (1, 2):
        tensors = {}
        for name in (f"{shard}.{n}.weight" for n in range(20)):
            tensors[name] = normal(256, 256, seed=len(tensors), dtype=ml_dtypes.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = abs(normal(2, 2, seed=len(tensors)))
        (tmp_path / f"model-0000{shard}-of-00002.safetensors").write_bytes(save(tensors))
    hub.repositories["m"] = files_in(tmp_path)
    options = {"type": "Q8_0,Q4_0", "threads": 3}
    expected = quantize_model(tmp_path, tmp_path / "a-{FTYPE}.gguf", **options).outputs
    outputs = quantize_model(
        "hf://a/m", tmp_path / "b-{FTYPE}.gguf", remote=True, **options
    ).outputs
    assert [path.read_bytes() for path in outputs] == [path.read_bytes() for path in expected]
    assert share_sent(hub) < 1.01


class Reading(Job):
    def work(self, piece, scratch):
        return self.tensor.read(piece).tobytes()

    def record(self, piece, finding):
        self.data = getattr(self, "data", b"") + finding


@pytest.mark.parametrize("threads", [1, 3])
def test_a_tensor_that_is_used_twice_is_fetched_once(hub, monkeypatch, threads):
    monkeypatch.setattr(spans, "_KEPT_BYTES", 4 << 20)
    monkeypatch.setattr(read_ahead, "_BATCH_BYTES", 1 << 20)
    tied, other = normal(4096, 1024, dtype="f2"), normal(4096, 1024, seed=1, dtype="f2")
    hub.repositories["m"] = {"model.safetensors": save({"tied": tied, "other": other})}
    with open_model("hf://a/m", remote=True) as model:
        first, between = model.tensors["tied"], model.tensors["other"]
        jobs = [Reading(t) for t in (first, between, derived.computed(first, np.negative))]
        walk(jobs, threads)
    expected = tied, other, -tied.astype("f4")
    assert [job.data for job in jobs] == [each.tobytes() for each in expected]
    assert share_sent(hub) < 1.01


def test_a_large_transposed_tensor_is_fetched_once(hub, monkeypatch, small_memory):
    monkeypatch.setattr(fortran, "_HELD_BYTES", 1 << 20)
    x = normal(1024, 1024)
    hub.repositories["m"] = {"model.safetensors": save({"x": x})}
    with open_weights("hf://a/m", remote=True) as model:
        assert np.array_equal(values_of(derived.transposed(model.tensors["x"])), x.T)
    assert share_sent(hub) < 1.01


def test_numpy_files(hub):
    x, archive, array = normal(64, 96), io.BytesIO(), io.BytesIO()
    np.savez_compressed(archive, y=-x, x=x)
    np.save(array, np.asfortranarray(x))
    hub.repositories["m"] = {"x.npz": archive.getvalue(), "x.npy": array.getvalue()}
    for name in hub.repositories["m"]:
        with open_model(f"hf://a/m/{name}", remote=True) as model:
            assert np.array_equal(values_of(model.tensors["x"]), x)
    assert not cached_weights(hub)


@pytest.fixture
def published(hub, tmp_path):
    """A GGUF with a header of 200 kB and 1.1 MB of Q8_0."""
    path, tokens = tmp_path / "m.gguf", [f"token {n}" for n in range(10_000)]
    write_gguf(path, {"a.weight": encode(normal(4, 1024, 256))}, {"tokens": tokens})
    hub.repositories["m"] = {"m.gguf": path}
    with open_gguf(path) as model:
        yield model.tensors["a.weight"]


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (2, 1024),
        ((3, -1), 1),
        ((3, 5, slice(7, 9)), 1),
        ((slice(2, None), [900, 3, 900]), 4),
        ((-1, slice(100, 10, -3)), 30),
        ((3, np.arange(1024) < 5), 5),
        ((3, slice(0)), 0),
    ],
)
def test_open_gguf_fetches_only_the_rows_asked_for(hub, published, index, rows):
    with open_gguf("hf://a/m", remote=True) as model:
        hub.sent.clear()
        found = model.tensors["a.weight"][index]
    assert found.shape == published[index].shape
    assert np.array_equal(found, published[index])
    assert sum(hub.sent.values()) == rows * 272


def test_a_remote_tensor_does_what_a_local_one_does(hub, published):
    with open_gguf("hf://a/m", remote=True) as model:
        tensor = model.tensors["a.weight"]
        assert (tensor.path, tensor.offset) == (f"hf://a/m@{COMMIT}/m.gguf", published.offset)
        assert np.array_equal(tensor.decode(threads=2), published.decode())
        assert np.array_equal(tensor.raw, published.raw)
        assert not tensor.raw.flags.writeable
        assert np.array_equal(
            matmul(normal(256), tensor.raw[1]), matmul(normal(256), published.raw[1])
        )
        with pytest.raises(IndexError):
            tensor[4]
        pickled, twin = pickle.dumps(tensor), copy.copy(model)
    with pytest.raises(FileError, match=r"hf://a/m/m\.gguf: its model is closed"):
        tensor[0]
    for other in (pickle.loads(pickled), twin.tensors["a.weight"]):
        assert np.array_equal(other[1, 2], published[1, 2])
    assert not cached_weights(hub)


def test_inspect_fetches_the_header(hub, published, q8):
    facts = json.loads(q8("inspect", "hf://a/m", "--json").out)
    assert facts["files"] == ["hf://a/m/m.gguf"]
    assert hub.sent["m.gguf"] < 2 * published.offset
    assert not scan_cache_dir(hub.cache).warnings


def test_a_cached_file_is_not_fetched_again(hub, published, q8):
    hf_hub_download("a/m", "m.gguf")
    hub.sent.clear()
    assert q8("inspect", "hf://a/m").status == 0
    assert q8("dequantize", "hf://a/m", "out.safetensors", "--remote").status == 0
    assert not hub.sent


@pytest.mark.parametrize(
    "command",
    [
        "inspect hf://a/m/split-00002-of-00003.gguf",
        "convert hf://a/tiny-llama --dry-run",
        "quantize hf://a/m/f16.gguf --dry-run",
        "dequantize hf://a/m/q8.gguf out.safetensors --dry-run",
        "edit hf://a/m/q8.gguf out.gguf --dry-run",
        "quantize LOCAL out.gguf --like hf://a/m/q8.gguf",
    ],
)
def test_work_on_headers_fetches_no_weights(hub, q8, command):
    hub.repositories["m"] = {path.name: path for path in MODELS.glob("split-0*")}
    hub.repositories["m"] |= {"f16.gguf": TINY, "q8.gguf": TINY_Q8}
    hub.repositories["tiny-llama"] = files_in(TINY_LLAMA)
    done = q8(*(TINY if word == "LOCAL" else word for word in command.split()))
    assert done.status == 0, done.err
    assert 0 < max(size for name, size in hub.sent.items() if name.endswith(WEIGHTS)) <= 16 << 10
    assert not cached_weights(hub)


@pytest.mark.parametrize(
    "command",
    [
        "quantize {}f16.gguf out.gguf",
        "quantize {}split-00003-of-00003.gguf out.gguf",
        "dequantize {}q8.gguf out.safetensors",
        "edit {}q8.gguf out.gguf --set general.name=x",
        "encode {}x.npy out.q8 --pad",
        "decode {}x.q8 out.npy",
        "verify {}q8.gguf --json",
        "verify {0}q8.gguf --source {0}f16.gguf --json",
        "verify {0}q8.gguf {0}f16.gguf --source {0}f16.gguf --json",
        "diff {0}f16.gguf {0}q8.gguf --json",
        "lab {}f16.gguf --json",
        "inspect {}q8.gguf --tensor output.weight --block 3",
    ],
)
def test_every_command_streams(hub, q8, tmp_path, command):
    folder = tmp_path / "m"
    folder.mkdir()
    files = {path.name: path for path in MODELS.glob("split-0*")}
    for name, path in (files | {"f16.gguf": TINY, "q8.gguf": TINY_Q8}).items():
        (folder / name).write_bytes(path.read_bytes())
    np.save(folder / "x.npy", normal(300, 70))
    encode(normal(300, 64)).tofile(folder / "x.q8")
    hub.repositories["m"] = files_in(folder)

    def outcome(place, *flags):
        done = q8(*command.format(place).split(), *flags)
        outputs = [(path.read_bytes(), path.unlink()) for path in tmp_path.glob("out.*")]
        return done.status, outputs or done.out.replace("\\\\", "/").replace(place, "")

    local = outcome("m/")
    assert local[0] == command.startswith("diff")
    assert outcome("hf://a/m/", "--remote") == local
    assert not cached_weights(hub)
