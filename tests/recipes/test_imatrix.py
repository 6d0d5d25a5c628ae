"""`quantize --imatrix`: both of llama-imatrix's formats, and which weights each tensor gets."""

import math
import random

import numpy as np
import pytest
from safetensors.numpy import save_file

import fuzz_imatrix
import llama_cpp
from fuzz_imatrix import dat_bytes
from importances import write_imatrix
from q8codec import (
    DamagedFileError,
    DataError,
    FileError,
    convert_model,
    dequantize_model,
    encode,
    open_gguf,
    quantize_model,
    verify_model,
    write_gguf,
)
from support import ROOT, TINY, f32, normal, raw_gguf

UP, EXPERTS, EMBEDDING = "blk.1.ffn_up.weight", "blk.1.ffn_down_exps.weight", "token_embd.weight"
TENSORS = {
    EMBEDDING: normal(50, 64, seed=1),
    "output_norm.weight": normal(64, seed=2),
    "blk.0.ffn_up.weight": normal(40, 64, seed=3),
    UP: normal(40, 64, seed=4),
    EXPERTS: normal(3, 2000, 96, seed=5),  # two pieces, which meet within a row
}
SUMS = {
    name: np.exp(2 * normal(*values.shape[:-2], values.shape[-1], seed=len(values)))
    for name, values in TENSORS.items()
    if name.startswith("blk.")
}
SUMS[EXPERTS][1] = 0  # an expert that no token was routed to


def write_dat(path, sums, **options):
    path.write_bytes(dat_bytes(sums, **options))
    return path


@pytest.fixture(params=[write_dat, write_imatrix])
def write(request):
    return request.param


@pytest.fixture
def quantize(tmp_path):
    """Gives the notes, the stored bytes and the stamp of an output that verifies."""

    def run(matrix, tensors=TENSORS, metadata=(), **options):
        source, dest = tmp_path / "source.gguf", tmp_path / "q8.gguf"
        write_gguf(source, tensors, {"general.architecture": "test", **dict(metadata)})
        notes = quantize_model(source, dest, imatrix=matrix, force=True, **options).notes
        assert verify_model(dest, source).ok
        with open_gguf(dest) as model:
            packed = {name: tensor.raw.tobytes() for name, tensor in model.tensors.items()}
            return notes, packed, stamp_of(model)

    return run


def stamp_of(model):
    keys = [key for key in model.metadata if key.startswith("quantize.imatrix.")]
    return {key.removeprefix("quantize.imatrix."): model.metadata[key] for key in keys}


def weighted(name, importance):
    return encode(TENSORS[name], importance=importance).tobytes()


@pytest.mark.parametrize("threads", [1, 3])
def test_each_tensor_and_expert_gets_its_own_entry(tmp_path, write, quantize, threads):
    _, packed, stamp = quantize(write(tmp_path / "any.name", SUMS), threads=threads)
    assert all(packed[name] == weighted(name, sums) for name, sums in SUMS.items())
    assert stamp == {
        "file": "any.name",
        "dataset": "text.txt",
        "entries_count": 3,
        "chunks_count": 10,
    }


def test_tensors_with_no_entry_are_refined_and_listed(tmp_path, quantize):
    tensors = TENSORS | {"output.weight": TENSORS[EMBEDDING]}
    notes, packed, _ = quantize(write_dat(tmp_path / "m", {UP: SUMS[UP]}), tensors)
    missing = [EMBEDDING, "blk.0.ffn_up.weight", EXPERTS]
    assert all(packed[n] == encode(TENSORS[n], method="refined").tobytes() for n in missing)
    assert packed["output.weight"] == weighted(
        EMBEDDING, TENSORS["output_norm.weight"].astype(float) ** 2
    )
    assert notes == [
        "not in the importance matrix, so weighted from the final norm: output.weight",
        f"not in the importance matrix, so packed without weights: {', '.join(missing)}",
    ]


def test_a_tied_embedding_is_weighted_by_the_last_hidden_state_and_the_final_norm(
    tmp_path, quantize
):
    gain, bias = normal(64, seed=6), normal(64, seed=7)
    norms = {"blk.1.ffn_norm.weight": gain, "output_norm.bias": bias}
    _, packed, _ = quantize(write_dat(tmp_path / "m", SUMS), TENSORS | norms)
    hidden = SUMS[UP] / gain.astype(float) ** 2
    hidden *= 64 / math.fsum(hidden)
    final = TENSORS["output_norm.weight"].astype(float)
    assert packed[EMBEDDING] == weighted(EMBEDDING, final**2 * hidden + bias.astype(float) ** 2)


@pytest.mark.parametrize("entry", [EMBEDDING, "output.weight"])
def test_a_measured_output_layer_needs_no_estimate(tmp_path, quantize, entry):
    notes, packed, _ = quantize(write_dat(tmp_path / "m", SUMS | {entry: SUMS[UP]}))
    assert (notes, packed[EMBEDDING]) == ([], weighted(EMBEDDING, SUMS[UP]))


@pytest.mark.parametrize(
    ("trailer", "more"),
    [
        ((), {}),
        ((7,), {"chunks_count": 7}),
        ((0, ""), {}),
        ((0, "C:\\t\\" + "é" * 99), {"dataset": "é" * 63}),
    ],
)
def test_the_stamp_replaces_an_earlier_one(tmp_path, quantize, trailer, more):
    earlier = {"quantize.imatrix.dataset": "old", "quantize.imatrix.chunks_count": 3}
    _, _, stamp = quantize(write_dat(tmp_path / "m", SUMS, trailer=trailer), metadata=earlier)
    assert stamp == {"file": "m", "entries_count": 3} | more


@pytest.mark.parametrize(
    ("sums", "reason"),
    [
        (
            SUMS | {"blk.2.ffn_up.weight": SUMS[UP]},
            "entry for 'blk.2.ffn_up.weight', and the model has no",
        ),
        (
            SUMS | {UP: np.ones(96, "f4")},
            r"has the shape \(96,\), and a tensor of shape \(40, 64\) needs \(64,\)",
        ),
        (SUMS | {EXPERTS: np.ones((4, 96), "f4")}, r"needs \(3, 96\)"),
        ({"blk.0.ffn_up.weight": SUMS[UP]}, "ends with layer 0, and the model with layer 1"),
        ({"something": SUMS[UP]}, "none of its entries"),
    ],
)
def test_another_models_matrix_is_refused(tmp_path, write, quantize, sums, reason):
    with pytest.raises(
        DataError, match=f"m: this importance matrix is for another model: .*{reason}"
    ):
        quantize(write(tmp_path / "m", sums))
    assert not (tmp_path / "q8.gguf").exists()


def test_layers_that_calibration_does_not_run_need_no_entries(tmp_path, quantize):
    idle = dict.fromkeys(["blk.2.ffn_up.weight", "blk.2.nextn.eh_proj.weight"], TENSORS[UP])
    notes, _, _ = quantize(write_dat(tmp_path / "m", SUMS), TENSORS | idle)
    assert notes[-1].endswith(", ".join(idle))


@pytest.mark.parametrize("value", [np.nan, np.inf, -1])
def test_impossible_sums_are_refused_even_in_a_dry_run(tmp_path, write, quantize, value):
    sums = SUMS | {UP: np.where(np.arange(64) == 9, value, 1).astype("f4")}
    with pytest.raises(DataError, match=f"the entry for '{UP}': .*number 9 is"):
        quantize(write(tmp_path / "m", sums), dry_run=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "neither GGUF nor a .dat file"),
        (b"some calibration text\n" * 9, "neither GGUF nor a .dat file"),
        (b"version https://git-lfs.github.com/spec/v1", "a Git LFS pointer"),
        (b"<!DOCTYPE html>", "an HTML or XML page"),
        (TINY.read_bytes(), "GGUF, but no importance matrix"),
        (dat_bytes(SUMS)[:-200], f"truncated: the file ends within the sums of '{EXPERTS}'"),
        (dat_bytes(SUMS).replace(b"blk.0", b"blk.1"), "appears more than once"),
    ],
    ids=range(7),
)
def test_other_files_are_refused(tmp_path, quantize, data, message):
    (tmp_path / "m").write_bytes(data)
    with pytest.raises(FileError, match=f"m: .*{message}"):
        quantize(tmp_path / "m")


def test_sums_without_counts_are_damage(tmp_path, quantize):
    with pytest.raises(DamagedFileError, match="has only one of"):
        quantize(raw_gguf(tmp_path / "m", [f32(f"{UP}.in_sum2", SUMS[UP])]))


def test_seeded_mutations(tmp_path):
    seed, chance = fuzz_imatrix.prepare(tmp_path), random.Random(0)
    accepted = []
    for _ in range(150):
        data = bytearray(seed[: chance.choice([len(seed), chance.randrange(1, len(seed))])])
        data[chance.randrange(len(data))] = chance.choice([0, 1, 0x7F, 0x80, 0xFF])
        accepted.append(fuzz_imatrix.exercise(bytes(data), tmp_path))
    assert 0 < sum(accepted) < len(accepted)


@pytest.mark.parametrize(
    ("measured", "stored"), [(["gate_up"], ["gate", "up"]), (["gate", "up"], ["gate_up"])]
)
def test_entries_serve_experts_that_are_joined_or_apart(tmp_path, quantize, measured, stored):
    values, sums = normal(3, 8, 96), np.exp(2 * normal(3, 96))
    tensors = {f"blk.0.ffn_{part}_exps.weight": values for part in stored}
    entries = {f"blk.0.ffn_{part}_exps.weight": sums for part in measured}
    notes, packed, _ = quantize(write_imatrix(tmp_path / "i", entries), tensors)
    assert notes == []
    assert all(packed[name] == encode(values, importance=sums).tobytes() for name in tensors)


def test_entries_for_a_draft_layer_that_the_model_lacks_are_passed_over(tmp_path, quantize):
    draft = {"blk.2.ffn_up.weight": SUMS[UP], "blk.2.nextn.eh_proj.weight": SUMS[UP]}
    with_draft = quantize(write_imatrix(tmp_path / "i", SUMS | draft))
    assert with_draft[:2] == quantize(write_imatrix(tmp_path / "i", SUMS))[:2]


def test_the_keys_of_a_matrix_go_with_the_last_tensor_that_it_made(tmp_path, quantize):
    def names_one(call, **options):
        call(tmp_path / "q8.gguf", tmp_path / "next.gguf", force=True, **options)
        with open_gguf(tmp_path / "next.gguf") as model:
            return "quantize.imatrix.file" in model.metadata

    quantize(write_imatrix(tmp_path / "i", SUMS))
    again = {"type": "Q4_0", "pure": True, "allow_requantize": True}
    assert not names_one(dequantize_model)
    assert not names_one(quantize_model, **again)
    assert names_one(quantize_model, keep=UP, **again)
    assert names_one(quantize_model, type="COPY")


def test_a_matrix_that_would_change_nothing_is_refused(tmp_path, quantize):
    with pytest.raises(DataError, match="for the tensors that would be packed"):
        quantize(write_dat(tmp_path / "m", SUMS), keep="blk.*")
    with pytest.raises(DataError, match="only zeros"):
        quantize(write_dat(tmp_path / "m", {name: sums * 0 for name, sums in SUMS.items()}))


def test_an_entry_of_zeros_is_listed_as_missing(tmp_path, quantize):
    notes, _, _ = quantize(write_dat(tmp_path / "m", SUMS | {UP: SUMS[UP] * 0}))
    assert notes[-1].endswith(f"packed without weights: {UP}")


def test_an_embeddings_entry_of_another_size_is_passed_over(tmp_path, quantize):
    notes, _, _ = quantize(write_dat(tmp_path / "m", SUMS | {EMBEDDING: np.ones(7)}))
    assert notes[0].endswith(f"final norm: {EMBEDDING}")


def test_convert_gives_what_quantize_makes_of_its_floats(tmp_path):
    checkpoint = ROOT / "fixtures/convert/tiny-llama"
    floats, direct, staged = (tmp_path / f"{name}.gguf" for name in ("f32", "direct", "staged"))
    convert_model(checkpoint, floats, dtype="f32")
    with open_gguf(floats) as model:
        layers = [t for t in model.tensors.values() if t.name.startswith("blk.") and t.ndim > 1]
        sums = {t.name: np.exp(normal(t.shape[-1], seed=n)) for n, t in enumerate(layers)}
    convert_model(checkpoint, direct, imatrix=write_imatrix(tmp_path / "m", sums))
    quantize_model(floats, staged, imatrix=tmp_path / "m")
    with open_gguf(direct) as ours, open_gguf(staged) as other, open_gguf(floats) as source:
        assert stamp_of(ours) == stamp_of(other) != {}
        for name, tensor in ours.tensors.items():
            assert tensor.raw.tobytes() == other.tensors[name].raw.tobytes()
        assert (ours.tensors[UP].raw == encode(source.tensors[UP], importance=sums[UP])).all()


def test_the_command(tmp_path, q8):
    write_gguf("source.gguf", TENSORS, {"general.architecture": "test"})
    save_file({"model.layers.0.mlp.up_proj.weight": TENSORS[UP]}, "model.safetensors")
    matrix = "--imatrix", write_dat(tmp_path / "m.dat", SUMS)
    ran = q8("quantize", *matrix, "source.gguf", "q8.gguf", "Q8_0")
    assert (ran.status, f"final norm: {EMBEDDING}" in ran.err) == (0, True)
    for arguments, message in [
        (("model.safetensors", "a.gguf"), "q8 convert --imatrix"),
        (("source.gguf", "a.gguf", "--method", "reference"), "cannot use importances"),
        (("source.gguf", "m.dat", "--force"), "m.dat"),
    ]:
        ran = q8("quantize", *matrix, *arguments)
        assert (ran.status != 0, message in ran.err) == (True, True)
    assert (tmp_path / "m.dat").read_bytes() == dat_bytes(SUMS)


@pytest.mark.llama
@pytest.mark.download
def test_llama_imatrixs_own_files(tmp_path, monkeypatch, smollm_gguf):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("A wet dog sat by the stove and thought of dinner. " * 20)
    sizes = "-c", 64, "-b", 64, "--chunks", 1, "--no-ppl"
    llama_cpp.run("llama-imatrix", "-m", smollm_gguf, "-f", "text.txt", "-o", "m.gguf", *sizes)
    older = "--in-file", "m.gguf", "--output-format", "dat", "-o", "m.dat"
    llama_cpp.run("llama-imatrix", "-m", smollm_gguf, *older)
    scales = []
    for matrix in ("m.gguf", "m.dat"):
        llama_cpp.run("llama-quantize", "--imatrix", matrix, smollm_gguf, "theirs.gguf", "Q8_0")
        summary = quantize_model(smollm_gguf, "ours.gguf", imatrix=matrix, force=True)
        assert [note.split(": ")[-1] for note in summary.notes] == [EMBEDDING]
        assert verify_model("ours.gguf", smollm_gguf).ok
        with open("ours.gguf", "rb") as ours, open("theirs.gguf", "rb") as theirs:
            header = summary.bytes - sum(tensor.bytes for tensor in summary.tensors)
            assert ours.read(header) == theirs.read(header)
        with open_gguf("ours.gguf") as model:
            scales.append(model.tensors[UP].raw.copy())
    assert (scales[0] == scales[1]).mean() > 0.99  # the .dat file's sums are rescaled, and rounded
