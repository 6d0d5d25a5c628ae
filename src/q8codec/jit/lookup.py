"""Tables that are part of a kernel's code, and looking things up in them."""

import ctypes
from typing import Any

from numpy.typing import NDArray

from q8codec.jit.program import Address, Program, Table
from q8codec.jit.shuffles import concatenated
from q8codec.jit.vector import I8, I64, POINTER, Kind, Vec, bits_of, constants, intrinsic


def shared_table(program: Program, array: NDArray[Any], kind: Kind) -> Table:
    """A table too large to be copied into the code, which reads the contiguous array itself."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(array))  # like the code, it is never freed
    # Hidden from LLVM, which would make each offset from a known address a constant of its own.
    address = program.spill(program.constant(I64, array.ctypes.data)).at(0)
    return Table(Address(program.builder, program.builder.inttoptr(address.ir, POINTER)), kind)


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


def look_up_floats(program: Program, table: Vec, size: int, indices: Vec) -> Vec:
    """`table[index]` in each of eight lanes, for indices under `size`.

    Up to a size of 4, the table's halves must be equal and only an index's lowest two bits count.
    Above that, its lowest three do.
    """
    if program.target.has("avx2"):
        name = "llvm.x86.avx.vpermilvar.ps.256" if size <= 4 else "llvm.x86.avx2.permps"
        found = intrinsic(program.builder, name, table.ir.type, table.ir, indices.ir)
        return Vec(program.builder, found)
    choices, bit = [table.shuffle([k] * table.lanes) for k in range(size)], 1
    while len(choices) > 1:
        is_odd = (indices & bit).differs(0)
        pairs = zip(choices[::2], choices[1::2], strict=False)
        unpaired = choices[len(choices) & ~1 :]
        choices, bit = [is_odd.where(odd, even) for even, odd in pairs] + unpaired, bit * 2
    return choices[0]
