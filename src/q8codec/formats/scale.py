"""A matrix times a factor for each column and one for each row."""

from q8codec.formats.floats import FLOAT32, Float, load_floats
from q8codec.jit.kernel import kernel
from q8codec.jit.program import Address, Program, Stream
from q8codec.jit.vector import F32, Int64

_LANES = 32


@kernel
def scale_matrix(
    program: Program,
    values: Address,
    of_rows: Address,
    of_columns: Address,
    out: Address,
    rows: Int64,
    columns: Int64,
    *,
    form: Float,
) -> None:
    """out = (values * of_columns) * of_rows, in float32."""
    size = FLOAT32.size
    with program.loop(rows) as row:
        of_row = (of_rows + row * size).load(F32)
        streams = (
            Stream(values + row * columns * form.size, form.size),
            Stream(of_columns, size),
            Stream(out + row * columns * size, size, written=True),
        )
        with program.groups(columns, _LANES, *streams) as (group, _):
            source, factors, target = group.addresses
            x = load_floats(program, source, form, _LANES)
            target.store(x * factors.load(F32, _LANES) * of_row)
