"""Q8_0 as a format: what `decode` needs of it."""

from q8codec.formats.format import block_format
from q8codec.formats.q8_0.layout import BLOCK_VALUES, SCHEMA
from q8codec.formats.reader import BlockReader
from q8codec.jit.vector import F32


@block_format(values=BLOCK_VALUES, schema=SCHEMA)
def q8_0(block: BlockReader) -> None:
    scale = block.scale()
    block.put(0, block.load("codes").to(F32) * scale)
