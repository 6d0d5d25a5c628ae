import numpy as np
import pytest

from q8codec import Block, DataError, blocks, encode
from q8codec.formats.q8_0 import layout, readable


def test_the_dtype_and_offsets_derive_from_the_schema():
    assert np.dtype([("scale", "<f2"), ("codes", "i1", (32,))]) == layout.BLOCK_DTYPE
    assert (layout.SCALE_OFFSET, layout.CODES_OFFSET, layout.BLOCK_BYTES) == (0, 2, 34)


def test_a_block_parses_and_builds():
    data = b"\x00\xb8" + bytes(range(112, 144))
    block = Block.parse(data)
    assert (block.scale, block.codes[0], block.codes[16], block.values[0]) == (-0.5, 112, -128, -56)
    assert block.build() == bytes(block) == data


@pytest.mark.parametrize(
    "block", [Block(1, [0] * 31), Block(1, [128] * 32), Block(1e6, [0] * 32), Block("1", [0] * 32)]
)
def test_a_block_that_does_not_fit_is_refused(block):
    with pytest.raises(DataError, match="a block needs"):
        block.build()


def test_parsing_wants_exactly_one_block():
    with pytest.raises(DataError, match="34 bytes, not 35"):
        Block.parse(bytes(35))


@pytest.mark.parametrize("encoder", [encode, readable.encode])
class TestEdgeCases:
    def block(self, encoder, *start):
        return blocks(encoder(np.pad(np.array(start, "f4"), (0, 32 - len(start)))))[0]

    def test_halves_go_away_from_zero(self, encoder):
        assert self.block(encoder, 127, 0.5, 1.5, 2.5, -0.5)["codes"][:5].tolist() == [
            127,
            1,
            2,
            3,
            -1,
        ]

    def test_an_overflowing_reciprocal_gives_zeros(self, encoder):
        assert self.block(encoder, 1e-38).tobytes() == bytes(34)

    def test_a_subnormal_scale_is_kept(self, encoder):
        assert self.block(encoder, 1e-3)["scale"].view("u2") == 0x0084

    def test_a_zero_scale_keeps_its_codes(self, encoder):
        block = self.block(encoder, 1e-6)
        assert (block["scale"], block["codes"][0]) == (0, 127)

    def test_the_limit_is_where_the_scale_overflows(self, encoder):
        assert self.block(encoder, 8_321_039.5)["scale"] == 65504
        with pytest.raises(DataError, match="8321040"):
            self.block(encoder, -8_321_040)
