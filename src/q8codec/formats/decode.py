"""Blocks of any format to values, with the bits of ggml's `dequantize_row_*`.

Looking at every value for infinity would slow a decoder down, so each kernel has two variants. The
quick one looks only at a block's scales, and stops at one that is large enough to be a danger. The
caller then runs the `careful` one, which looks at every value and stops only at a real fault.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from q8codec.formats.floats import FLOAT16, FLOAT32, Float, magnitude_bits, narrow
from q8codec.formats.format import BlockFormat
from q8codec.formats.reader import BlockReader
from q8codec.jit.kernel import kernel
from q8codec.jit.program import Address, Group, Program, Stream
from q8codec.jit.target import finish_streaming
from q8codec.jit.vector import Int64, Vec

# No format has a value above 4,096 times its largest scale (Q6_K: 128 times 32), so every value
# under a scale below these limits fits the output.
_FP16_SCALE_LIMIT = 2.0**3
_FP32_SCALE_LIMIT = 2.0**115
_PREFETCH_BYTES = 4096


@contextmanager
def _each_block(
    program: Program, format: BlockFormat, blocks: Vec, *streams: Stream
) -> Iterator[Group]:
    if format.blocks_at_once > 1:
        with program.groups(blocks, format.blocks_at_once, *streams) as (group, _):
            yield group
    else:
        with program.loop(blocks) as block:
            yield Group(block, [stream.at(block) for stream in streams])


def _decode_block(
    program: Program, format: BlockFormat, group: Group, form: Float, careful: bool, stream: bool
) -> None:
    """Reads the group's first address, and writes to its second if it has one."""
    packed, *outputs = group.addresses

    def stop_if(condition: Vec) -> None:
        with program.when(condition):
            program.refuse(group.first)

    def put(first: Vec | int, x: Vec) -> None:
        if careful:
            stop_if((magnitude_bits(x) >= form.overflow).any())
        for values in outputs:
            program.store_in_order(values + first * form.size, narrow(program, x, form), stream)

    limit = _FP16_SCALE_LIMIT if form == FLOAT16 else _FP32_SCALE_LIMIT
    (packed + _PREFETCH_BYTES).prefetch(format.block_bytes * format.blocks_at_once)
    format.decode(
        BlockReader(program, packed, format.dtype, put, stop_if, None if careful else limit)
    )


@kernel
def decode_blocks(
    program: Program,
    packed: Address,
    values: Address,
    blocks: Int64,
    *,
    format: BlockFormat,
    form: Float,
    stream: bool,
    careful: bool,
) -> None:
    """Stops at or before a block with a value that is not finite, or that `form` cannot hold."""
    source = Stream(packed, format.block_bytes)
    target = Stream(values, format.block_values * form.size, written=True)
    with _each_block(program, format, blocks, source, target) as group:
        _decode_block(program, format, group, form, careful, stream)
    if stream:
        finish_streaming(program.builder, program.target)


@kernel
def scan_blocks(
    program: Program, packed: Address, blocks: Int64, *, format: BlockFormat, careful: bool
) -> None:
    """Stops where decoding to float32 would. Nothing is stored, so LLVM drops most of the steps."""
    with _each_block(program, format, blocks, Stream(packed, format.block_bytes)) as group:
        _decode_block(program, format, group, FLOAT32, careful, stream=False)
