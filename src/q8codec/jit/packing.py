"""Narrows integers to bytes in the fewest instructions."""

from q8codec.jit.program import Program
from q8codec.jit.vector import I8, I16, I32, Vec, intrinsic, type_of


def to_bytes(program: Program, small: Vec) -> Vec:
    """32 int32 lanes, each from -128 to 127, as int8."""
    if not program.target.has("avx2") or program.target.has("avx512f"):
        return small.to(I8)
    # AVX2 packs each half of a register apart. LLVM would restore the order after each of the
    # three packs, where once at the end is enough.
    builder = program.builder
    a, b, c, d = (part.ir for part in small.parts(4))
    ab = intrinsic(builder, "llvm.x86.avx2.packssdw", type_of(I16, 16), a, b)
    cd = intrinsic(builder, "llvm.x86.avx2.packssdw", type_of(I16, 16), c, d)
    packed = Vec(builder, intrinsic(builder, "llvm.x86.avx2.packsswb", type_of(I8, 32), ab, cd))
    return packed.view(I32).shuffle([0, 4, 1, 5, 2, 6, 3, 7]).view(I8)
