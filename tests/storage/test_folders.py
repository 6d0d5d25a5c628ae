"""Which model a folder or a shard stands for. Each file holds one tensor, named after the file."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from q8codec import DamagedFileError, FileError, open_gguf, quantize_model, write_gguf
from q8codec.files.opening import open_model
from q8codec.storage.folders import LocalFolder
from q8codec.storage.locating import locate
from q8codec.storage.shards import shard_path
from q8codec.storage.weights import choose_tagged
from q8codec.transforms.weights import open_weights
from support import MODELS, normal, symlink

X = normal(2, 32)
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
AB = ["a.safetensors", "b.safetensors"]


def series(count, form="model-{:05}-of-{:05}.safetensors", first=1):
    return [form.format(number, count) for number in range(first, count + 1)]


TWO, THREE = series(2), series(3)
FP16 = series(2, "model.fp16-{:05}-of-{:05}.safetensors")
OLD_FP16 = series(2, "diffusion_pytorch_model-{:05}-of-{:05}.fp16.safetensors")
FROM_ZERO = series(2, first=0)


def fill(folder, *entries):
    """An entry is a file's name, or a mapping of names to bytes or to the shards of an index."""
    for entry in entries:
        for name, content in (entry if isinstance(entry, dict) else {entry: None}).items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, list):
                path.write_text(json.dumps({"weight_map": {shard: shard for shard in content}}))
            elif content is not None:
                path.write_bytes(content)
            elif name.lower().endswith(".safetensors"):
                save_file({name: X}, path)
            elif name.lower().endswith(".gguf"):
                write_gguf(path, {name: X})
            elif name.endswith(".npz"):
                np.savez(path, **{name: X})
            else:
                path.write_text("{}" if name.endswith(".json") else "")
    return folder


def files_read(source):
    with open_model(source) as model:
        return list(model.tensors)


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize(
    "shards",
    [
        TWO,
        FP16,
        OLD_FP16,
        FROM_ZERO,
        series(11, "model-{}-of-{}.safetensors"),
        series(11, "weights_{:02}-of-{:02}.safetensors"),
        series(2, "model-{:05}-of-{:06}.safetensors"),
        series(2, "model.safetensors-{:05}-of-{:05}.safetensors"),
    ],
    ids=lambda shards: shards[0],
)
def test_any_shard_or_the_folder_is_the_whole_model(tmp_path, shards, indexed):
    fill(tmp_path, *shards, {INDEX: shards} if indexed else {})
    for name in ["", *shards]:
        assert sorted(files_read(tmp_path / name)) == sorted(shards)


@pytest.mark.parametrize("index", [{}, {INDEX: THREE}])
@pytest.mark.parametrize("named", ["", THREE[0]])
def test_a_missing_shard_is_named(tmp_path, index, named):
    fill(tmp_path, THREE[0], THREE[2], index)
    with pytest.raises(DamagedFileError, match=f"shard 2 of 3 is missing: .*{THREE[1]}($|;)"):
        open_model(tmp_path / named)


@pytest.mark.parametrize(
    ("entries", "named", "expected"),
    [
        ([*FP16, {"model.safetensors.index.fp16.json": FP16}], "", FP16),
        (
            [*OLD_FP16, {"diffusion_pytorch_model.safetensors.index.fp16.json": OLD_FP16}],
            "",
            OLD_FP16,
        ),
        ([*FP16, *TWO, {"model.safetensors.index.fp16.json": FP16, INDEX: TWO}], "", TWO),
        ([*FP16, *TWO, {"model.safetensors.index.fp16.json": FP16, INDEX: TWO}], FP16[1], FP16),
        (["model.fp16.safetensors", SINGLE], "", [SINGLE]),
        (["model.fp16.safetensors", "other.safetensors"], "", ["model.fp16.safetensors"]),
        # One file and an index.
        ([SINGLE, *TWO, {INDEX: TWO}], "", [SINGLE]),
        ([SINGLE, *TWO, {INDEX: TWO}], INDEX, TWO),
        ([SINGLE, {INDEX: TWO}], "", [SINGLE]),
        ([SINGLE, {INDEX: b"{broken"}], "", [SINGLE]),
        (
            [SINGLE, {INDEX: b'{"weight_map": {"gone": "model.safetensors"}}'}],
            "",
            [SINGLE],
        ),
        (
            [SINGLE, "mtp.safetensors", {INDEX: [SINGLE, "mtp.safetensors"]}],
            "",
            [SINGLE, "mtp.safetensors"],
        ),
        # Shards that only an index ties together.
        ([*AB, {"x.safetensors.index.json": AB}], "", AB),
        ([*AB, {INDEX: AB}], "b.safetensors", AB),
        (
            [*TWO, "z.safetensors", {INDEX: [*TWO, "z.safetensors"]}],
            TWO[0],
            [*TWO, "z.safetensors"],
        ),
        # Stale indexes.
        ([*TWO, {INDEX: THREE}], "", TWO),
        ([*TWO, {INDEX: TWO[:1]}], "", TWO),
        ([*TWO, *THREE, {INDEX: THREE}], "", THREE),
        ([*TWO, *THREE, {INDEX: THREE}], TWO[0], TWO),
        ([*TWO, {"a.safetensors.index.json": b"{broken", INDEX: TWO}], TWO[0], TWO),
        # Mistral ships each model twice.
        (["consolidated.safetensors", *TWO, {INDEX: TWO}], "", TWO),
        (
            ["consolidated.safetensors", *TWO, {INDEX: TWO}],
            "consolidated.safetensors",
            ["consolidated.safetensors"],
        ),
        (["consolidated.safetensors", "params.json"], "", ["consolidated.safetensors"]),
        (["consolidated.00.safetensors"], "", ["consolidated.00.safetensors"]),
        (
            [
                "adapter_model.safetensors",
                "adapter_config.json",
                "checkpoint-9/adapter_model.safetensors",
            ],
            "",
            ["adapter_model.safetensors"],
        ),
        (["adapter_config.json", SINGLE], "", [SINGLE]),
        ([SINGLE, "q8.gguf", "pytorch_model.bin"], "", [SINGLE]),
        (
            [
                "m.GGUF",
                "._m.gguf",
                "mmproj-F16.gguf",
                "imatrix.gguf",
                "m-imatrix.gguf",
                "mtp-m.gguf",
            ],
            "",
            ["m.GGUF"],
        ),
        (["m-IQ4_XS-imatrix.gguf", "a.npz"], "", ["m-IQ4_XS-imatrix.gguf"]),
        (["m.gguf", "mmproj-F16.gguf"], "mmproj-F16.gguf", ["mmproj-F16.gguf"]),
        (["m-00001-of-00002.gguf"], "", ["m-00001-of-00002.gguf"]),
        (["x.gguf", "x.gguf.part1of2", "x.gguf.part2of2"], "", ["x.gguf"]),
        (["weights.npz", "config.json"], "", ["weights.npz"]),
        (
            ["model_index.json", "unet/diffusion_pytorch_model.safetensors"],
            "unet",
            ["unet/diffusion_pytorch_model.safetensors"],
        ),
    ],
)
def test_the_model_that_is_meant(tmp_path, entries, named, expected):
    assert files_read(fill(tmp_path, *entries) / named) == expected


@pytest.mark.parametrize(
    ("entries", "named", "words"),
    [
        ([], "", "has no safetensors or GGUF or npz or npy model$"),
        (["a.gguf", "b.gguf"], "", "several models; name one: a.gguf, b.gguf$"),
        ([f"{n:02}.gguf" for n in range(14)], "", "11.gguf and 2 more$"),
        ([f"{n:02}.gguf" for n in range(12)], "", "11.gguf$"),
        (["m-00001-of-65535.safetensors"], "", "shard 2 of 65535 is missing"),
        (["vae.safetensors", "m.gguf"], "", "name one: m.gguf, vae.safetensors"),
        (["m-Q2_K.gguf", "BF16/m.gguf"], "", "name one: m-Q2_K.gguf, BF16/"),
        (["model.bf16.safetensors", "model.fp16.safetensors"], "", "several models"),
        ([*TWO, *THREE], "", f"name one: {TWO[0]}, {THREE[0]}$"),
        ([*AB, {"x.safetensors.index.json": ["a.safetensors"]}], "", "name one: b.safetensors, x"),
        (
            [SINGLE, "adapter_model.safetensors", "adapter_config.json"],
            "",
            "a model and an adapter",
        ),
        (
            [
                "model_index.json",
                "lora.safetensors",
                "unet/diffusion_pytorch_model.safetensors",
                "text_encoder/model.safetensors",
                "tokenizer/vocab.json",
            ],
            "",
            "diffusers pipeline.*: text_encoder/, unet/, lora.safetensors$",
        ),
        (
            ["mmproj-F16.gguf", "BF16/m.gguf", "vision/mmproj.gguf"],
            "",
            "sub-folders do; name one: BF16/$",
        ),
        (
            ["snapshots/abc/model.safetensors", "a/b/c/too-deep.gguf"],
            "",
            "name one: snapshots/abc/$",
        ),
        (["mmproj-F16.gguf"], "", "model, only mmproj-F16.gguf$"),
        (["stats.npz", "llm/model.safetensors"], "", "name one: stats.npz, llm/"),
        (["mel_filters.npz", "pytorch_model.bin"], "", "pytorch_model.bin. Pickles are never"),
        (["model.onnx", "README.md"], "", "model, only model.onnx$"),
        (
            ["x.gguf.part1of2", "x.gguf.part2of2", "y.gguf"],
            "",
            "name one: x.gguf.part1of2, y.gguf$",
        ),
        (["pytorch_model.bin", "adapter_model.safetensors"], "", "a model and an adapter"),
        ([SINGLE, "adapter_model.bin"], "", "a model and an adapter"),
        (["base.safetensors", "adapter_model.safetensors"], "", "a model and an adapter"),
        (["x.gguf.part2of2"], "x.gguf.part2of2", "join the parts"),
        (["x.gguf.part2of12", "x.gguf.part10of12"], "", "cat x.gguf.part2of12 x.gguf.part10of12 >"),
        (["x.gguf.partab", "x.gguf.partaa"], "", "cat x.gguf.partaa x.gguf.partab > x.gguf$"),
        (["a b.gguf.001", "a b.gguf.002"], "", "cat 'a b.gguf.001' 'a b.gguf.002' > 'a b.gguf'"),
        (["x.gguf-split-a", "x.gguf-split-b", "a.npz"], "", "cat x.gguf-split-a x.gguf-split-b >"),
        (
            ["consolidated.00.safetensors", "consolidated.01.safetensors"],
            "consolidated.00.safetensors",
            "slice of each tensor",
        ),
        ([THREE[0], {INDEX: THREE}], "", r"and 1 more; .* incomplete or the index is stale"),
        (["vae.safetensors", {INDEX: TWO}], "", "shard 1 of 2 is missing"),
        ([FROM_ZERO[0], FROM_ZERO[1]], "", f"missing: .*{FROM_ZERO[2]}"),
        ([TWO[1], {TWO[0]: b"version https://git-lfs"}], TWO[1], "Git LFS pointer"),
        (
            ["a.safetensors", {INDEX: b"{broken"}],
            "a.safetensors",
            "cannot tell whether a.safetensors is only a shard",
        ),
        ([{INDEX: []}], "", "lists no tensors"),
        (["m-00003-of-00002.safetensors"], "", "its number is impossible"),
        (["m-00001-of-65536.safetensors"], "", "limit of 65,535"),
        (["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"], "", "split.count does not say so"),
    ],
)
def test_a_refusal_names_the_cause(tmp_path, entries, named, words):
    with pytest.raises(FileError, match=words):
        open_model(fill(tmp_path, *entries) / named)


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"general.type": "imatrix"}, "an importance matrix"),
        ({"general.type": "mmproj"}, "a projector"),
        ({"general.architecture": "clip", "clip.projector_type": "mlp"}, "a projector"),
    ],
)
def test_keys_give_away_a_file_that_only_accompanies_a_model(tmp_path, metadata, words):
    write_gguf(tmp_path / "m.gguf", {"t": X}, metadata)
    with pytest.raises(FileError, match=words):
        open_model(tmp_path)
    assert files_read(tmp_path / "m.gguf") == ["t"]


def test_a_call_for_gguf_chooses_among_gguf(tmp_path):
    with pytest.raises(FileError, match=r"no GGUF model, only model\.safetensors$"):
        open_gguf(fill(tmp_path, SINGLE))
    with open_gguf(fill(tmp_path, "q8.gguf")) as model:
        assert list(model.tensors) == ["q8.gguf"]


def test_a_link_to_a_shard_is_the_whole_model(tmp_path):
    symlink(fill(tmp_path / "real", *TWO) / TWO[1], tmp_path / "link")
    assert files_read(tmp_path / "link") == TWO
    symlink(MODELS / "split-00002-of-00003.gguf", tmp_path / "m.gguf")
    assert files_read(tmp_path / "m.gguf") == files_read(MODELS / "split-00001-of-00003.gguf")


def test_a_shard_in_a_folder_that_cannot_be_listed(tmp_path, monkeypatch):
    def denied(_):
        raise PermissionError(13, "Permission denied")

    fill(tmp_path, *TWO)
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", denied)
        assert files_read(tmp_path / TWO[0]) == TWO
        with pytest.raises(FileError, match="Permission denied"):
            open_model(tmp_path)


@pytest.mark.parametrize("dest", [INDEX, "two"])
def test_no_output_replaces_a_file_that_was_found(tmp_path, dest):
    for name in ("one", "two"):
        save_file({f"{name}.weight": X}, tmp_path / name)
    (tmp_path / INDEX).write_text('{"weight_map": {"one.weight": "one", "two.weight": "./two"}}')
    with pytest.raises(FileError, match="input"):
        quantize_model(tmp_path / "one", tmp_path / dest, force=True)


def test_a_repository_name_without_its_scheme_gets_a_hint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileError, match=r"write hf://Qwen/Qwen3-0\.6B$"):
        open_model("Qwen/Qwen3-0.6B")
    (tmp_path / "here").mkdir()
    for path in ("models/m.gguf", "here/absent"):
        with pytest.raises(FileError, match=r"No such file or directory$"):
            open_model(path)
    assert files_read(fill(tmp_path / "hf.co/a", "m.gguf").relative_to(tmp_path)) == ["m.gguf"]


def test_the_folder_of_a_local_source(tmp_path):
    symlink(fill(tmp_path / "blobs", "m.gguf") / "m.gguf", tmp_path / "link")
    assert locate(tmp_path).folder.path == tmp_path
    assert locate(tmp_path / "link").folder.path == tmp_path
    with pytest.raises(FileError, match="No such file"):
        locate(tmp_path / "absent")


def test_the_name_of_an_output_shard(tmp_path):
    assert shard_path(tmp_path / "m.gguf", 0, 12) == tmp_path / "m-00001-of-00012.gguf"


@pytest.mark.parametrize("opener", [open_model, open_weights])
def test_a_tensor_in_two_shards_is_refused(tmp_path, opener):
    for name in TWO:
        save_file({"t": X}, tmp_path / name)
    with pytest.raises(DamagedFileError, match="'t' appears more than once"):
        opener(tmp_path)


def test_an_index_is_a_safetensors_model(tmp_path):
    with open_model(fill(tmp_path, *TWO, {INDEX: TWO})) as model:
        assert model.format == "safetensors"


def test_a_tag_is_a_whole_word(tmp_path):
    names = ["m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "mmproj-F16.gguf"]
    folder = LocalFolder(fill(tmp_path, *names))
    assert choose_tagged(folder, "f16") == "m-F16.gguf"
    with pytest.raises(FileError, match=r"name one: m-Q4_K_M\.gguf, m-UD-Q4_K_M\.gguf$"):
        choose_tagged(folder, "Q4_K_M")
    with pytest.raises(FileError, match="no model with the tag Q4_K;"):
        choose_tagged(folder, "Q4_K")


@pytest.mark.parametrize(
    "form",
    [
        "model_{:05}_of_{:05}.safetensors",
        "model-{:05}-of-{:05}-bf16.safetensors",
        "model-{:05}-of-{:05} (1).safetensors",
    ],
)
def test_shards_under_other_names_are_a_whole_model(tmp_path, form):
    first, second = series(2, form)
    with pytest.raises(DamagedFileError, match="shard 2 of 2 is missing"):
        files_read(fill(tmp_path, first) / first)
    assert files_read(fill(tmp_path, second) / first) == files_read(tmp_path) == [first, second]


def test_numbers_in_a_name_need_not_be_a_shards(tmp_path):
    name = "best-3-of-5-merge.safetensors"
    assert files_read(fill(tmp_path, name) / name) == [name]


def test_a_link_to_a_link_to_a_shard_is_the_whole_model(tmp_path):
    symlink(fill(tmp_path / "shards", *TWO) / TWO[0], tmp_path / "inner")
    symlink("inner", tmp_path / "outer")
    assert files_read(tmp_path / "outer") == TWO
