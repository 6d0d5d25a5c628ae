"""Tables that are part of a kernel's code, and looking things up in them."""

from q8codec.jit.program import Program
from q8codec.jit.shuffles import concatenated
from q8codec.jit.vector import I8, I64, Kind, Vec, bits_of, constants, intrinsic


def look_up_row(program: Program, table: bytes, index: Vec, kind: Kind, lanes: int) -> Vec:
    """One row of `lanes` items. `index` is an unsigned scalar, and must be within the table."""
    row_bytes = lanes * bits_of(kind) // 8
    return (program.data(table) + index.zero_extend(I64) * row_bytes).load(kind, lanes)


def look_up_bytes(program: Program, table: bytes, indices: Vec) -> Vec:
    """`table[index]` in each lane, for a table of 16 bytes and indices that fill registers."""
    builder, target = program.builder, program.target
    if not target.is_x86:
        name, lanes = "llvm.aarch64.neon.tbl1.v16i8", 16
    elif target.has("avx512bw") and indices.lanes % 64 == 0:
        name, lanes = "llvm.x86.avx512.pshuf.b.512", 64
    elif target.has("avx2"):
        name, lanes = "llvm.x86.avx2.pshuf.b", 32  # each half has its own copy of the table
    elif target.has("ssse3"):
        name, lanes = "llvm.x86.ssse3.pshuf.b.128", 16
    else:
        found = program.spill(indices)
        with program.loop(indices.lanes) as lane:
            (found.home + lane).store(look_up_row(program, table, found.at(lane), I8, 1))
        return found.at(0, indices.lanes)
    entries = constants(builder, I8, table * (lanes // len(table))).ir
    parts = indices.parts(indices.lanes // lanes)
    return concatenated(
        *(Vec(builder, intrinsic(builder, name, entries.type, entries, part.ir)) for part in parts)
    )
