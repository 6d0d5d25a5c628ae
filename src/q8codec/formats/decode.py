"""Blocks to values, as ggml's `dequantize_row_q8_0` gives them."""

from q8codec.formats.floats import (
    FLOAT16,
    FP16_INFINITY,
    FP16_MAGNITUDE,
    Float,
    magnitude_bits,
    narrow,
)
from q8codec.formats.q8_0 import steps
from q8codec.formats.q8_0.layout import BLOCK_VALUES
from q8codec.jit.kernel import kernel
from q8codec.jit.program import Address, Program
from q8codec.jit.target import finish_streaming
from q8codec.jit.vector import Int64

_FP16_512 = 0x6000  # 128 times any smaller scale fits fp16


@kernel
def decode_blocks(
    program: Program, packed: Address, values: Address, blocks: Int64, *, form: Float, stream: bool
) -> None:
    """Stops at a block with a value that `form` cannot hold."""
    suspect = _FP16_512 if form == FLOAT16 else FP16_INFINITY
    with program.loop(blocks) as block:
        scale_bits = steps.load_scale_bits(packed, block)
        x = steps.decoded(program, scale_bits, steps.load_codes(packed, block))
        with (
            program.when(scale_bits & FP16_MAGNITUDE >= suspect),
            program.when((magnitude_bits(x) >= form.overflow).any()),
        ):
            program.refuse(block)
        steps.prefetch_packed(packed, block)
        place = values + block * (BLOCK_VALUES * form.size)
        place.store(narrow(program, x, form), stream=stream)
    if stream:
        finish_streaming(program.builder, program.target)
