"""The types whose values are -1, 0 or 1 times the scale: TQ1_0 and TQ2_0."""

from construct import Byte, Float16l, Struct

from q8codec.formats.format import block_format
from q8codec.formats.reader import BlockReader
from q8codec.formats.steps import put_scaled, unpack
from q8codec.jit.shuffles import concatenated
from q8codec.jit.vector import I8, Vec

TQ1_0 = Struct("codes" / Byte[48], "last_codes" / Byte[4], "scale" / Float16l)
TQ2_0 = Struct("codes" / Byte[64], "scale" / Float16l)


def _trits(packed: Vec, count: int) -> list[Vec]:
    """The first digits in base 3 of each byte / 256, less one.

    A digit says in which third of its range the byte lies, and tripling the byte brings up the
    next digit. Less 128, the bytes triple just the same, and can be compared as signed.
    """
    centred, trits = packed - 128, []
    for _ in range(count):
        trits.append((centred < -42).to(I8) - (centred > 42).to(I8))  # true is -1
        centred = centred + centred + centred
    return trits


@block_format(values=256, schema=TQ1_0)
def tq1_0(block: BlockReader) -> None:
    scale = block.scale()
    # The codes start the block. They take two loads, because one of 48 bytes crashes LLVM 20.
    wide, narrow = block.start.load(I8, 32), (block.start + 32).load(I8, 16)
    codes = concatenated(
        *_trits(wide, 5),
        *_trits(narrow, 5),
        concatenated(*_trits(block.load("last_codes"), 4)),
    )
    put_scaled(block, codes, scale)


@block_format(values=256, schema=TQ2_0)
def tq2_0(block: BlockReader) -> None:
    scale = block.scale()
    put_scaled(block, unpack(block.load("codes"), bits=2, span=32) - 1, scale)
