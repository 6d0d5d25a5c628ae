import numpy as np
import pytest

from q8codec import encode, open_gguf, verify_model, write_gguf
from support import TINY, TINY_Q8, normal

MIB = 1 << 20


@pytest.fixture(scope="module")
def tensors():
    return {"a": encode(normal(2048, 1024)), "norm": normal(1024), "b": normal(700, 1000, seed=1)}


def zeroed(path, tensors, start, end):
    """Offsets count from the start of the data. Gives the run as it is in the file."""
    write_gguf(path, tensors)
    data = bytearray(path.read_bytes())
    base = data.index(next(iter(tensors.values())).tobytes()[:64])
    start, end = base + start, min(base + end, len(data))
    data[start:end] = bytes(end - start)
    path.write_bytes(data)
    return len(data[:start].rstrip(b"\0")), len(data) - len(data[end:].lstrip(b"\0"))


ROW, A_BYTES = 1088, 2048 * 1088


@pytest.mark.parametrize(
    ("start", "end", "name"),
    [
        (2_500_001, 9 * MIB, "b"),  # the second half
        (1000, 1000 + MIB + 1, "a"),
        (600_100, 600_100 + MIB + 1, "a"),
        (100 * ROW, 1500 * ROW + 40, "a"),
        (100 * ROW - 40, 1500 * ROW, "a"),
        (1000 * ROW, A_BYTES + 2000, "norm"),
        (A_BYTES + 2000, A_BYTES + 4096 + 300 * 4000, "norm"),
    ],
)
def test_a_hole_fails_with_its_offsets(tmp_path, tensors, start, end, name):
    start, end = zeroed(tmp_path / "m", tensors, start, end)
    (failure,) = verify_model(tmp_path / "m", threads=2).failures
    assert f"bytes {start:,} to {end:,} are all zero" in failure
    assert f"tensor {name!r}" in failure


def test_a_run_of_no_more_than_a_mebibyte_passes(tmp_path, tensors):
    start, end = zeroed(tmp_path / "m", tensors, 1000, 1000 + MIB)
    report = verify_model(tmp_path / "m")
    assert (end - start, report.ok, report.notes) == (MIB, True, [])


def test_a_hole_over_many_small_tensors_fails(tmp_path):
    small = {f"t{n}": normal(10, 100, seed=n) for n in range(400)}
    zeroed(tmp_path / "m", small, 4100, 4100 + MIB + 100)
    report = verify_model(tmp_path / "m")
    assert (report.ok, report.notes) == (False, [])


@pytest.mark.parametrize("width", [32, 64, 4096])
def test_a_hole_among_short_or_long_rows_fails(tmp_path, width):
    zeroed(tmp_path / "m", {"t": encode(normal(2 * MIB // width, width))}, 34 * 999 + 17, 9 * MIB)
    assert not verify_model(tmp_path / "m")


def test_zero_rows_nearby_do_not_excuse_a_hole(tmp_path):
    x = normal(2000, 256)
    x[90:92] = 0
    zeroed(tmp_path / "m", {"t": x}, 100 * 1024 + 500, 9 * MIB)
    assert not verify_model(tmp_path / "m")


def test_a_hole_in_a_later_shard_fails(tmp_path, q8, tensors):
    write_gguf("whole.gguf", tensors)
    assert q8("edit", "whole.gguf", "m.gguf", "--split-size", "3M").status == 0
    last = tmp_path / "m-00002-of-00002.gguf"
    last.write_bytes(last.read_bytes()[:1_000_001].ljust(last.stat().st_size, b"\0"))
    assert last.name in verify_model("m-00001-of-00002.gguf").failures[0]


@pytest.mark.parametrize("packed", [False, True])
def test_whole_rows_of_zeros_pass_and_are_listed(tmp_path, packed):
    x = normal(1200, 512)
    x = np.vstack([x[:50], np.zeros((2000, 512), "f4"), x[50:]])
    write_gguf(tmp_path / "m", {"t": encode(x) if packed else x})
    report = verify_model(tmp_path / "m")
    assert report.ok
    assert "whole rows, which can be real" in report.notes[0]


def test_zero_tensors_pass_and_are_listed(tmp_path):
    embedding = normal(300, 1000)
    embedding[200:] = 0
    tensors = {
        "first": np.zeros(3, "f2"),
        "embedding": embedding,
        "lora_b": encode(np.zeros((1100, 1024))),
        "empty": np.zeros(0, "f4"),
        "ones": np.ones(5, "i1"),
        "last": np.zeros(7, "i4"),
    }
    write_gguf(tmp_path / "m", tensors)
    report = verify_model(tmp_path / "m")
    assert report.ok
    assert report.notes[1:] == ["all zeros, which can be real: 'first', 'lora_b', 'last'"]


def test_a_source_settles_what_looks_like_a_hole(tmp_path, tensors):
    zeroed(tmp_path / "m", tensors, 1000, 9 * MIB)
    assert verify_model(tmp_path / "m", tmp_path / "m").ok


@pytest.mark.parametrize("at_start", [True, False])
def test_a_run_may_pass_a_rows_edge_by_a_few_bytes(tmp_path, at_start):
    x = np.ones((2 * MIB // 100, 100), "i1")
    start, end = 10_000, (102 + MIB // 100) * 100
    for beyond, ok in [(16, True), (17, False)]:
        x.ravel()[start - beyond * at_start : end + beyond * (not at_start)] = 0
        write_gguf(tmp_path / "m", {"t": x})
        assert verify_model(tmp_path / "m").ok == ok


def test_a_zero_tensor_of_one_byte_is_listed(tmp_path):
    write_gguf(tmp_path / "m", {"zero": np.zeros(1, "i1"), "one": np.ones(1, "i1")})
    assert verify_model(tmp_path / "m").notes == ["all zeros, which can be real: 'zero'"]


def test_a_short_run_over_many_tensors_is_a_hole_if_it_cuts_another(tmp_path):
    data = TINY_Q8.read_bytes()
    (tmp_path / "m").write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert "the file has a hole" in verify_model(tmp_path / "m").failures[0]
    tensors = {f"t{n}": normal(10, 100, seed=n) for n in range(5)}
    for start, end, ok in [(4000, 16_000, True), (2200, 16_000, False), (2200, 12_000, True)]:
        zeroed(tmp_path / "m", tensors, start, end)
        assert verify_model(tmp_path / "m").ok == ok


def tiny_with_zeros(path, is_zeroed):
    with open_gguf(TINY) as model:
        arrays = {name: t.decode() * (not is_zeroed(name)) for name, t in model.tensors.items()}
        write_gguf(path, {name: x + 0.0 for name, x in arrays.items()}, model.metadata)  # no -0.0
    return path


@pytest.mark.parametrize("name", ["output_norm.weight", "blk.1.ffn_norm.weight"])
def test_a_norm_of_zeros_fails_even_if_the_source_has_it_too(tmp_path, name):
    model = tiny_with_zeros(tmp_path / "m", name.__eq__)
    for source in (None, model):
        (failure,) = verify_model(model, source).failures
        assert failure.startswith("a norm that is all zeros")
        assert repr(name) in failure


def test_a_checkpoints_norm_may_be_zeros_since_some_families_add_one(tmp_path):
    write_gguf(tmp_path / "m", {"norm.weight": np.zeros(8, "f4"), "a.weight": normal(2, 32)})
    assert verify_model(tmp_path / "m")


@pytest.mark.parametrize(
    ("ending", "words"),
    [("", "every tensor is all zeros"), ("embd.weight", "'token_embd.weight' is all zeros")],
)
def test_a_model_or_an_embedding_of_zeros_fails(tmp_path, ending, words):
    model = tiny_with_zeros(tmp_path / "m", lambda name: name.endswith(ending))
    assert words in verify_model(model).failures[0]


def test_a_layer_that_adds_nothing_can_be_real(tmp_path):
    idle = {"blk.1.attn_output.weight", "blk.1.ffn_down.weight"}
    assert verify_model(tiny_with_zeros(tmp_path / "m", idle.__contains__))
