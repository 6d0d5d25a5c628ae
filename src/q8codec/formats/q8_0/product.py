"""Products of float32 vectors with packed rows: `out[v, r] = x[v] . decode(row r)`.

Unlike ggml's, these kernels leave the vectors in float32. Sums are grouped by the width of the
CPU's registers, and fused where it can, so the last bits differ between CPUs as those of BLAS do.

A scale that is not finite makes its row's results so too. That spares testing each scale: both
kernels finish, and then refuse if any result is not finite. `rows` and `vectors` are at least 1,
and `out` has `out_stride` bytes from one vector's results to the next's.
"""

import itertools
from collections.abc import Iterator

from q8codec.formats.floats import FP32_INFINITY, from_fp16, magnitude_bits
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_VALUES, CODES_OFFSET, SCALE_OFFSET
from q8codec.jit.kernel import kernel
from q8codec.jit.program import CACHE_LINE, Address, Program, Table, Variable
from q8codec.jit.shuffles import concatenated, transposed
from q8codec.jit.vector import F32, I8, I16, I32, I64, Int64, Vec, joined

_FLOAT = 4
_PREFETCH_BYTES = 4096

# multiply_vectors keeps a sum in a register for each pair of a vector and a row. These are the rows
# that fit beside each number of vectors.
_ROWS_WITH_AVX512 = {1: 6, 2: 6, 3: 6, 4: 4, 5: 4}
_ROWS_ELSEWHERE = {1: 4, 2: 3, 3: 2, 4: 2, 5: 2}
MOST_TOGETHER = 5
_STRETCH_BLOCKS = 64  # summed on their own, so that rounding errors do not pile up in a long row

# multiply_batch keeps 3 x 4 sums in registers, which with their operands fill AVX2's sixteen.
_PANEL_REGISTERS = 3
_VECTORS_TOGETHER = 4
_PANEL_BLOCKS = 4  # a panel of this depth stays in the first-level cache
MOST_VECTORS = 128  # for one call of multiply_batch, whose sums are on the stack
ROW_MULTIPLE = 48  # pieces of such a height leave no panel part empty, on any CPU


def _note_largest(largest: Variable, results: Vec) -> None:
    largest.value = largest.value.maximum(magnitude_bits(results))


def _report_not_finite(program: Program, largest: Variable) -> None:
    with program.when((largest.value >= FP32_INFINITY).any()):
        program.refuse(program.constant(I64, 0))


def _sum_of_each(sums: list[Vec]) -> list[Vec]:
    """The total of each one's lanes, side by side in as few registers as hold them."""
    lanes = width = sums[0].lanes  # `width` is how many lanes still belong to each total
    while width := width // 2:
        low = [lane for lane in range(2 * lanes) if not lane & width]
        high = [lane + width for lane in low]
        pairs = zip(sums[::2], [*sums[1::2], sums[-1]], strict=False)  # an odd one pairs itself
        sums = [a.shuffle(low, b) + a.shuffle(high, b) for a, b in pairs]
    return sums


def _add_block_products(
    values: list[Address], blocks: list[Address], every_fp16: Table, sums: list[Variable]
) -> None:
    """Add the products of some vectors' 32 values with some blocks, to a sum for each pair.

    The pairs take turns, so that no instruction waits for the one just before it.
    """
    lanes = sums[0].lanes
    columns = range(0, BLOCK_VALUES, lanes)
    scales = [every_fp16.at((b + SCALE_OFFSET).load(I16).zero_extend(I64)) for b in blocks]

    def codes(column: int) -> list[Vec]:
        return [(b + (CODES_OFFSET + column)).load(I8, lanes).to(I32).to(F32) for b in blocks]

    def pairs(column: int, weights: list[Vec]) -> Iterator[tuple[Vec, Vec]]:
        for start in values:
            part = (start + column * _FLOAT).load(F32, lanes)
            yield from ((weight, part) for weight in weights)

    # A scale multiplies each register of codes, or each vector's dot product: whichever are fewer.
    if len(columns) <= len(values):
        for column in columns:
            weights = [some * scale for some, scale in zip(codes(column), scales, strict=True)]
            for (weight, part), total in zip(pairs(column, weights), sums, strict=True):
                total.value = weight.product_plus(part, total.value)
    else:
        dots = [some * part for some, part in pairs(0, codes(0))]
        for column in columns[1:]:
            steps = zip(pairs(column, codes(column)), dots, strict=True)
            dots = [some.product_plus(part, dot) for (some, part), dot in steps]
        for dot, scale, total in zip(dots, scales * len(values), sums, strict=True):
            total.value = dot.product_plus(scale, total.value)


@kernel
def multiply_vectors(
    program: Program,
    x: Address,
    vectors: Int64,
    packed: Address,
    rows: Int64,
    row_blocks: Int64,
    out: Address,
    out_stride: Int64,
    every_fp16: Address,
    *,
    together: int,
) -> None:
    """For a few vectors. Codes become floats in registers, once for each `together` vectors.

    `every_fp16` has the float32 value of each fp16 bit pattern. Looking a scale up there leaves
    the vector units, which limit the speed, to the codes.
    """
    lanes = program.target.float_lanes
    height = (_ROWS_WITH_AVX512 if lanes == 16 else _ROWS_ELSEWHERE)[together]
    row_bytes, vector_bytes = row_blocks * BLOCK_BYTES, row_blocks * (BLOCK_VALUES * _FLOAT)
    largest = program.variable(program.constant(I32, 0, lanes))
    zero = program.constant(F32, 0, lanes)
    with program.loop(rows, height) as first_row, program.loop(vectors, together) as first_vector:
        # Past the end, the last row or vector is simply done again.
        some_rows = [(first_row + i).minimum(rows - 1) for i in range(height)]
        some_vectors = [(first_vector + i).minimum(vectors - 1) for i in range(together)]
        row_starts = [packed + row * row_bytes for row in some_rows]
        vector_starts = [x + vector * vector_bytes for vector in some_vectors]
        ahead = row_starts[0] + row_bytes * height + _PREFETCH_BYTES
        totals = [program.variable(zero) for _ in range(0, together * height, lanes)]
        with program.loop(row_blocks, _STRETCH_BLOCKS) as first_block:
            sums = [program.variable(zero) for _ in range(together * height)]
            with program.loop((row_blocks - first_block).minimum(_STRETCH_BLOCKS)) as number:
                block = first_block + number
                (ahead + block * (height * BLOCK_BYTES)).prefetch(height * BLOCK_BYTES)
                values = [start + block * (BLOCK_VALUES * _FLOAT) for start in vector_starts]
                blocks = [start + block * BLOCK_BYTES for start in row_starts]
                _add_block_products(values, blocks, Table(every_fp16, F32), sums)
            for total, stretch in zip(totals, _sum_of_each([s.value for s in sums]), strict=True):
                total.value += stretch
        for total in totals:
            _note_largest(largest, total.value)
        results = [program.spill(total.value) for total in totals]
        for pair, (vector, row) in enumerate(itertools.product(some_vectors, some_rows)):
            (out + vector * out_stride + row * _FLOAT).store(
                results[pair // lanes].at(pair % lanes)
            )
    _report_not_finite(program, largest)


def _decode_columns(program: Program, blocks: list[Address], panel: Address, stride: int) -> None:
    """Decode one block of each of several rows. Each column is stored as a vector over the rows."""
    scales = from_fp16(program, joined([(block + SCALE_OFFSET).load(I16) for block in blocks]))
    # Codes move four at a time, as int32. Each is then masked out in the top byte, where it keeps
    # its sign and is 2^24 times too large.
    scales *= 2.0**-24
    for half in (0, BLOCK_VALUES // 2):
        words = [(block + (CODES_OFFSET + half)).load(I32, 4) for block in blocks]
        for number, word in enumerate(transposed([concatenated(*words[i::4]) for i in range(4)])):
            for byte in range(4):
                codes = (word << 24 - 8 * byte & -1 << 24).to(F32)
                (panel + (half + 4 * number + byte) * stride).store(codes * scales)


def _add_panel_products(
    program: Program, panel: Address, columns: Vec, values: list[Address], ahead: Vec, sums: Address
) -> None:
    """Add a panel's products with some vectors to their sums. The next are `ahead` bytes on."""
    lanes = program.target.float_lanes
    register, column_bytes = lanes * _FLOAT, _PANEL_REGISTERS * lanes * _FLOAT
    zero = program.constant(F32, 0, lanes)
    totals = [[program.variable(zero) for _ in range(_PANEL_REGISTERS)] for _ in values]
    line = CACHE_LINE // _FLOAT
    with program.loop(columns, line) as first:
        firsts, here = [start + first * _FLOAT for start in values], panel + first * column_bytes
        for start in firsts:
            (start + ahead).prefetch(CACHE_LINE)
        for column in range(line):
            weights = [
                (here + (column * column_bytes + i * register)).load(F32, lanes)
                for i in range(_PANEL_REGISTERS)
            ]
            for start, of_vector in zip(firsts, totals, strict=True):
                value = (start + column * _FLOAT).load(F32).broadcast(lanes)
                for weight, total in zip(weights, of_vector, strict=True):
                    total.value = weight.product_plus(value, total.value)
    for number, total in enumerate(total for of_vector in totals for total in of_vector):
        place = sums + number * register
        place.store(place.load(F32, lanes) + total.value)


@kernel
def multiply_batch(
    program: Program,
    x: Address,
    vectors: Int64,
    packed: Address,
    rows: Int64,
    row_blocks: Int64,
    out: Address,
    out_stride: Int64,
) -> None:
    """For up to MOST_VECTORS, where the arithmetic takes most of the time.

    A panel, a few blocks of a few rows, is decoded once and multiplied with all the vectors. Each
    lane of a register is one row, so that no sum has to be added across lanes.
    """
    lanes = program.target.float_lanes
    height = _PANEL_REGISTERS * lanes
    column_bytes = height * _FLOAT
    row_bytes, vector_bytes = row_blocks * BLOCK_BYTES, row_blocks * (BLOCK_VALUES * _FLOAT)
    panel = program.scratch(_PANEL_BLOCKS * BLOCK_VALUES * column_bytes)
    sums = program.scratch(MOST_VECTORS * column_bytes)
    largest = program.variable(program.constant(I32, 0, lanes))

    def decode_panel(first_row: Vec, first_block: Vec, blocks: Vec) -> None:
        # The next rows follow these in memory. They are fetched in order, at the same pace.
        coming = packed + (first_row + height) * row_bytes + first_block * (height * BLOCK_BYTES)
        with program.loop(height, lanes) as top:
            # Past the end, the last row is done again, and its results are dropped.
            numbers = [(first_row + top + lane).minimum(rows - 1) for lane in range(lanes)]
            starts = [packed + number * row_bytes + first_block * BLOCK_BYTES for number in numbers]
            with program.loop(blocks) as block:
                (coming + (top * blocks + block * lanes) * BLOCK_BYTES).prefetch(
                    lanes * BLOCK_BYTES
                )
                target = panel + block * (BLOCK_VALUES * column_bytes) + top * _FLOAT
                places = [start + block * BLOCK_BYTES for start in starts]
                _decode_columns(program, places, target, column_bytes)

    with program.loop(rows, height) as first_row:
        sums.clear((vectors + _VECTORS_TOGETHER - 1 & -_VECTORS_TOGETHER) * column_bytes)
        with program.loop(row_blocks, _PANEL_BLOCKS) as first_block:
            blocks = (row_blocks - first_block).minimum(_PANEL_BLOCKS)
            decode_panel(first_row, first_block, blocks)
            with program.loop(vectors, _VECTORS_TOGETHER) as first:
                numbers = [(first + i).minimum(vectors - 1) for i in range(_VECTORS_TOGETHER)]
                offset = first_block * (BLOCK_VALUES * _FLOAT)
                values = [x + number * vector_bytes + offset for number in numbers]
                is_last = first + _VECTORS_TOGETHER >= vectors
                to_next_panel = blocks * (BLOCK_VALUES * _FLOAT) - first * vector_bytes
                ahead = is_last.where(to_next_panel, vector_bytes * _VECTORS_TOGETHER)
                place = sums + first * column_bytes
                _add_panel_products(program, panel, blocks * BLOCK_VALUES, values, ahead, place)
        with program.loop(vectors) as vector:
            results, target = sums + vector * column_bytes, out + vector * out_stride
            for top in range(0, height, lanes):
                _note_largest(largest, (results + top * _FLOAT).load(F32, lanes))
            (target + first_row * _FLOAT).copy_from(
                results, (rows - first_row).minimum(height) * _FLOAT
            )
    _report_not_finite(program, largest)
