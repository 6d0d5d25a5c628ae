"""A write either leaves the reference's bytes in every block, or is refused."""

import itertools

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from packaging.version import Version
from zarr.codecs import ShardingCodec, TransposeCodec

import zarr
from q8codec import DataError, encode
from q8codec.zarr import Q8Codec
from support import normal
from zarr_support import PIPELINES, create, finish_writes, through_q8_0

CHUNK = 4, 64
SHARD = 8, 128
LAYOUTS = {
    "compressed": {},
    "plain": {"compressors": None},
    "sharded": {"shards": SHARD},
    "sharded and plain": {"shards": SHARD, "compressors": None},
    "Fortran order": {"config": {"order": "F", "write_empty_chunks": True}},
    "transposed": {"filters": [TransposeCodec(order=(1, 0))]},
    "transposed in shards": {"filters": [TransposeCodec(order=(1, 0))], "shards": SHARD[::-1]},
    "nested shards": {
        "shards": SHARD,
        "compressors": None,
        "serializer": ShardingCodec(chunk_shape=(2, 32), codecs=[Q8Codec()]),
    },
}
SHARDS_TAKE_LISTS = Version(zarr.__version__) >= Version("3.5")  # 3.1 fails with any codec
COMMON = list(LAYOUTS)[:4]
PLAIN_LAYOUTS = pytest.mark.parametrize("options", [LAYOUTS[name] for name in COMMON], ids=COMMON)


def by_block(matrix):
    return matrix.reshape(len(matrix), -1, 32)


def takes_lists(machine):
    return SHARDS_TAKE_LISTS or "shards" not in machine.options


class Writes(RuleBasedStateMachine):
    """`written` is a float32 array, as large as the Zarr array can grow, whose blocks run along
    its rows. It holds what was last written to each block."""

    def __init__(self, options):
        super().__init__()
        self.options, self.store = options, {}
        self.written = np.zeros((16, 256), "f4")
        self.step = -1 if "filters" in options else 1  # turns a shape or an index for Zarr

    @initialize(rows=st.integers(1, 10), columns=st.integers(1, 150))
    def create(self, rows, columns):
        self.shape = rows, columns
        shape, chunks = self.shape[:: self.step], CHUNK[:: self.step]
        self.array = create(self.store, shape, chunks, **self.options)

    def turned(self, values):
        return values.T if self.step < 0 else values

    def visible(self, matrix):
        return matrix[: self.shape[0], : self.shape[1]]

    def attempt(self, selected, values, write):
        """`selected` is a mask, and `values` an array, of the Zarr array's shape."""
        mask, new = np.zeros(self.written.shape, bool), through_q8_0(self.written)
        self.visible(mask)[:] = selected
        touched = by_block(mask).any(axis=2)
        clashes = touched & by_block((new != 0) & ~mask).any(axis=2)
        new[mask] = values[selected]
        by_block(new)[~touched] = by_block(self.written)[~touched]
        if not clashes.any():
            write()
            self.written = new
            return
        with pytest.raises(DataError, match="whole rows"):
            write()
        finish_writes()
        # Zarr writes each chunk on its own: one with no clash may be old or new, but not a mix.
        now = through_q8_0(self.written)
        self.visible(now)[:] = self.turned(self.array[:])
        for top, left in itertools.product(range(0, 16, CHUNK[0]), range(0, 256, CHUNK[1])):
            chunk = np.s_[top : top + CHUNK[0], left : left + CHUNK[1]]
            is_refused = clashes[chunk[0], left // 32 : (left + CHUNK[1]) // 32].any()
            if not is_refused and (now[chunk] != through_q8_0(self.written[chunk])).any():
                self.written[chunk] = new[chunk]

    def values(self, data):
        # Encoding again changes the bytes of blocks near 1e-5, whose scales are subnormal.
        size = data.draw(st.sampled_from([1, 1000, 1e-5, 0]))
        return normal(*self.shape, seed=data.draw(st.integers(0, 99))) * np.float32(size)

    def assign(self, data, index, orthogonal=False):
        values, selected = self.values(data), np.zeros(self.shape, bool)
        numpy_index = np.ix_(*index) if orthogonal else index
        selected[numpy_index] = True
        given = self.turned(values[numpy_index])
        if data.draw(st.booleans()):
            values[:] = given = values.flat[0]
        target = self.array.oindex if orthogonal else self.array
        self.attempt(selected, values, lambda: target.__setitem__(index[:: self.step], given))

    def span(self, data, axis, unit=1):
        start = data.draw(st.integers(0, (self.shape[axis] - 1) // unit))
        return slice(start * unit, (start + data.draw(st.integers(1, 20))) * unit)

    @rule(data=st.data())
    def whole_rows(self, data):
        self.assign(data, (self.span(data, 0), slice(None)))

    @rule(data=st.data())
    def aligned_columns(self, data):
        self.assign(data, (self.span(data, 0), self.span(data, 1, 32)))

    @rule(data=st.data(), steps=st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 32])))
    def any_slices(self, data, steps):
        spans = self.span(data, 0), self.span(data, 1)
        index = tuple(slice(s.start, s.stop, n) for s, n in zip(spans, steps, strict=True))
        self.assign(data, index)

    @rule(data=st.data())
    def one_value(self, data):
        self.assign(data, tuple(data.draw(st.integers(0, n - 1)) for n in self.shape))

    def some_blocks(self, data, rows):
        """A mask of whole blocks, and perhaps one value more or less."""
        random = np.random.default_rng(data.draw(st.integers(0, 99)))
        mask = (random.random((rows, 8)) < 0.5).repeat(32, axis=1)[:, : self.shape[1]]
        mask[0, 0] ^= data.draw(st.booleans())
        return mask, random

    @rule(data=st.data())
    def boolean_mask(self, data):
        (mask, _), values = self.some_blocks(data, self.shape[0]), self.values(data)
        where = self.turned(mask)
        given = self.turned(values)[where]
        self.attempt(mask, values, lambda: self.array.set_mask_selection(where, given))

    @rule(data=st.data())
    def shuffled_points(self, data):
        mask, random = self.some_blocks(data, self.shape[0])
        if mask.any():
            self.assign(data, tuple(random.permutation(np.argwhere(mask)).T))

    @precondition(takes_lists)
    @rule(data=st.data())
    def listed_rows_and_columns(self, data):
        (mask,), random = self.some_blocks(data, 1)
        rows = random.permutation(self.shape[0])[:3]
        self.assign(data, (rows, np.flatnonzero(mask)), orthogonal=True)

    @precondition(takes_lists)
    @rule(data=st.data())
    def listed_rows(self, data):
        rows = np.array(data.draw(st.permutations(range(self.shape[0])))[:3])
        self.assign(data, (rows, slice(None)))

    @rule(data=st.data())
    def write_back_a_row(self, data):
        row = data.draw(st.integers(0, self.shape[0] - 1))
        index, selected = (row, slice(None))[:: self.step], np.zeros(self.shape, bool)
        selected[row] = True
        values = self.visible(through_q8_0(self.written))
        self.attempt(selected, values, lambda: self.array.__setitem__(index, self.array[index]))

    @rule(data=st.data(), axis=st.integers(0, 1), count=st.sampled_from([1, 3, 32]))
    def append(self, data, axis, count):
        shape, index = list(self.shape), [slice(None), slice(None)]
        index[axis] = slice(shape[axis], None)
        shape[axis] += count
        if shape[axis] <= self.written.shape[axis]:
            self.shape = tuple(shape)
            values, selected = self.values(data), np.zeros(shape, bool)
            selected[tuple(index)] = True
            given, zarr_axis = self.turned(values[tuple(index)]), [0, 1][:: self.step][axis]
            self.attempt(selected, values, lambda: self.array.append(given, zarr_axis))

    @rule()
    def reopen(self):
        self.array = zarr.open_array(self.store)

    @invariant()
    def holds_the_reference_values(self):
        expected = self.visible(through_q8_0(self.written))
        np.testing.assert_array_equal(self.turned(self.array[:]), expected)


@pytest.mark.parametrize(
    ("layout", "pipeline"),
    [
        *((layout, PIPELINES[0]) for layout in LAYOUTS),
        *itertools.product(["compressed", "sharded", "transposed"], PIPELINES[1:]),
    ],
)
def test_any_writes_against_a_float32_array(layout, pipeline):
    brief = settings(max_examples=8, stateful_step_count=12)
    # With more workers, the fused pipeline would go on writing after a refusal, out of our sight.
    with zarr.config.set({"codec_pipeline.path": pipeline, "codec_pipeline.max_workers": 1}):
        run_state_machine_as_test(lambda: Writes(LAYOUTS[layout]), settings=brief)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_blocks_that_were_not_written_keep_their_bytes(tmp_path, dtype):
    x = (normal(8, 80) * np.logspace(-7, 3, 8)[:, None]).astype(dtype)
    array = create(tmp_path, x.shape, x.shape, dtype, compressors=None)
    array[:] = x
    array[5] = x[5] = x[4]
    array[1:3, 64:] = x[1:3, 64:] = 7
    assert (tmp_path / "c/0/0").read_bytes() == encode(x, pad=True).tobytes()


@PLAIN_LAYOUTS
@pytest.mark.parametrize(
    ("index", "value", "block"),
    [
        (np.s_[:, :16], 0.5, "0, 0:32"),
        (np.s_[:, 39], -9999, "0, 32:64"),
        (np.s_[2, 33:], 1000, "2, 32:64"),  # the values that it has already
        (np.s_[3, ::2], 0, "3, 0:32"),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_write_to_part_of_a_block_is_refused_and_names_it(options, index, value, block, sign):
    store = {}
    array = create(store, CHUNK, CHUNK, **options)
    array[:] = sign * 1000
    before = {key: data.to_bytes() for key, data in store.items()}
    with pytest.raises(DataError, match=rf"block at \[{block}\].*whole rows \(all of axis 1\)"):
        array[index] = sign * value
    assert {key: data.to_bytes() for key, data in store.items()} == before


def test_blocks_follow_two_transposes_of_three_axes():
    filters = [TransposeCodec(order=(1, 2, 0)), TransposeCodec(order=(0, 2, 1))] * 2
    x = normal(3, 40, 2)
    filters.append(TransposeCodec(order=(2, 0, 1)))
    array = create({}, x.shape, x.shape, filters=filters)
    array[:] = x
    array[1, :, 0] = x[1, :, 0] = 5
    np.testing.assert_array_equal(array[:], through_q8_0(x.swapaxes(1, 2)).swapaxes(1, 2))
    with pytest.raises(DataError, match=r"\[2, 32:40, 1\].*all of axis 1"):
        array[2, 35, 1] = 0


@PLAIN_LAYOUTS
def test_values_that_a_resize_cut_off_never_set_a_scale(options):
    array, small = create({}, CHUNK, CHUNK, **options), np.float32([0.1, 0.2, 0.3, 0.4])
    array[:] = 1000
    array.resize((4, 4))
    with pytest.raises(DataError, match="resize"):
        array[1] = small
    array.resize(CHUNK)  # as the message advises
    array[:] = np.pad(np.ones((4, 4)), [(0, 0), (0, 60)])
    array.resize((4, 4))
    array[1] = small
    np.testing.assert_array_equal(array[1], through_q8_0(small))


def test_a_shard_that_was_resized_to_four_values():
    array = create({}, (64,), (32,), shards=(64,))
    array[:] = 1000
    array.resize((4,))
    with pytest.raises(DataError, match="resize"):
        array[:] = [0.1, 0.2, 0.3, 0.4]
