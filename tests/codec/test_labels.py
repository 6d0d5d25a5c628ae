"""Labelled bytes in other people's hands: gguf-py's writer, and NumPy's assignment."""

import itertools
import pickle

import gguf
import numpy as np
import pytest

from q8codec import decode, encode, open_gguf
from q8codec.codec.labels import byte_dtype
from q8codec.formats.registry import FORMAT_IDS
from support import normal

VALUES = normal(4, 512)


def through_gguf_py(path, data):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("t", data, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with open_gguf(path) as model:
        return model.tensors["t"].decode()


@pytest.mark.parametrize(
    "handled",
    [
        lambda packed: packed,
        lambda packed: packed[1:].copy(),
        lambda packed: packed.reshape(2, 2, -1),
        lambda packed: np.concatenate([packed, packed]),
        lambda packed: np.stack([packed, packed]),
        lambda packed: pickle.loads(pickle.dumps(packed)),
    ],
)
def test_gguf_py_records_the_shape_of_the_values(tmp_path, handled):
    packed = handled(encode(VALUES, type="Q4_0"))
    assert np.array_equal(through_gguf_py(tmp_path / "m.gguf", packed), decode(packed))


def test_so_it_does_for_the_bytes_of_an_open_tensor(tmp_path):
    values = through_gguf_py(tmp_path / "first.gguf", encode(VALUES, type="Q4_0"))
    with open_gguf(tmp_path / "first.gguf") as model:
        assert np.array_equal(through_gguf_py(tmp_path / "m.gguf", model.tensors["t"].raw), values)


def test_no_types_bytes_can_be_assigned_into_anothers_array():
    dtypes = [byte_dtype(name, big) for name in FORMAT_IDS for big in (False, True)]
    for one, other in itertools.permutations(dtypes, 2):
        if other != np.uint8:  # plain bytes are whatever they are put into
            with pytest.raises(TypeError):
                np.zeros(4, one)[:] = np.zeros(4, other)


def test_its_own_can_and_what_is_no_longer_labelled_is_a_plain_array():
    packed = encode(VALUES, type="IQ4_NL")
    target = np.empty(packed.shape, packed.dtype)
    target[:] = packed
    assert type(packed == target) is type(packed.view(np.uint8)) is np.ndarray
    assert np.array_equal(packed, target)
    assert repr(packed) == "<IQ4_NL bytes of shape (4, 288)>"


def test_bytes_that_0_3_0_saved_still_say_their_type(tmp_path):
    packed = encode(VALUES, type="Q4_0")
    np.save(tmp_path / "x.npy", packed.view([("Q4_0", "u1"), ("use .view(np.uint8)", "V0")]))
    assert np.array_equal(decode(np.load(tmp_path / "x.npy")), decode(packed))
