"""Q8_0's encoders. The reference has the bytes of ggml's `quantize_row_q8_0_ref`."""

import numpy as np

from q8codec.formats.encoder import Encoder
from q8codec.formats.floats import Float
from q8codec.formats.q8_0 import steps
from q8codec.formats.q8_0.layout import MAGNITUDE_LIMIT
from q8codec.formats.q8_0.refine import block_weights, encode_refined
from q8codec.jit.kernel import Compiled, kernel
from q8codec.jit.program import Address, Group, Program
from q8codec.jit.vector import Int64, Vec

_UNROLL = 4
_NO_WEIGHTS = np.empty(0, np.int16)


@kernel
def encode_reference(
    program: Program, values: Address, packed: Address, blocks: Int64, *, form: Float, stream: bool
) -> None:
    """Stops at or before a value that it refuses."""

    def prepare(group: Group) -> tuple[Vec, Vec]:
        return steps.reference_scales(program, steps.largest_magnitudes(program, group, form))

    streams = steps.block_streams(values, packed, form, written=True, past_cache=stream)
    with program.groups(blocks, steps.GROUP, *streams, prepare=prepare) as (group, tables):
        (values, packed), (scales, inverses) = group.addresses, tables
        with program.loop(steps.GROUP, _UNROLL) as start:
            for block in (start + i for i in range(_UNROLL)):
                steps.prefetch_block(values, form, block)
                x = steps.load_block(program, values, form, block)
                codes = steps.round_to_codes(program, x * inverses.at(block))
                steps.store_block(packed, block, scales.at(block), codes)


def _refined(form: Float, stream: bool) -> Compiled:
    search = encode_refined.variant(form, stream, False)
    return lambda values, packed, blocks: search(values, packed, blocks, _NO_WEIGHTS, 0, 0)


def _weighted(form: Float, stream: bool) -> Compiled:
    return encode_refined.variant(form, stream, True)


REFERENCE = Encoder(encode_reference.variant, cost=1, magnitude_limit=MAGNITUDE_LIMIT)
_REFINED = REFERENCE._replace(compile=_refined, cost=32, method="refined")
ENCODERS = {
    "Q8_0": (REFERENCE, _REFINED, _REFINED._replace(compile=_weighted, weights=block_weights))
}
