"""Typed values with operators over LLVM's builder, so that a kernel reads like NumPy.

Float operations carry no fast-math flags: each rounds once, the same on every CPU.
Integers are signed, except in `>>` and `zero_extend`.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

Kind: TypeAlias = Any  # an LLVM scalar type
BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()
_FLOAT_BITS = {ir.HalfType: 16, ir.FloatType: 32, ir.DoubleType: 64}

Operand: TypeAlias = "Vec | float"


def bits_of(kind: Kind) -> int:
    return _FLOAT_BITS.get(type(kind)) or int(kind.width)


def type_of(kind: Kind, lanes: int) -> Any:
    return kind if lanes == 1 else ir.VectorType(kind, lanes)


def _type_name(kind: Kind, lanes: int) -> str:
    """A type as the names of LLVM's intrinsics spell it."""
    letter = "f" if type(kind) in _FLOAT_BITS else "i"
    return f"{f'v{lanes}' if lanes > 1 else ''}{letter}{bits_of(kind)}"


def constant(builder: Any, kind: Kind, value: float, lanes: int = 1) -> "Vec":
    scalar = ir.Constant(kind, value)
    if lanes == 1:
        return Vec(builder, scalar)
    return Vec(builder, ir.Constant(type_of(kind, lanes), [scalar] * lanes))


# Shared, since a new object for each lane would take much of the time that compiling takes.
_integer = functools.cache(ir.Constant)


def _integers(values: Iterable[int], kind: Kind = I32) -> Any:
    items = [_integer(kind, value) for value in values]
    return ir.Constant(ir.VectorType(kind, len(items)), items)


def constants(builder: Any, kind: Kind, values: Iterable[int]) -> "Vec":
    return Vec(builder, _integers(values, kind))


def lane_numbers(builder: Any, lanes: int) -> "Vec":
    return Vec(builder, _integers(range(lanes)))


def intrinsic(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def _arithmetic(on_integers: str, on_floats: str = "") -> Callable[["Vec", Operand], "Vec"]:
    def operator(self: "Vec", other: Operand) -> "Vec":
        emit = getattr(self.builder, on_floats if self.is_float else on_integers)
        return Vec(self.builder, emit(self.ir, self.like(other).ir))

    return operator


def _comparison(symbol: str) -> Callable[["Vec", Operand], "Vec"]:
    def operator(self: "Vec", other: Operand) -> "Vec":
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Vec(self.builder, emit(symbol, self.ir, self.like(other).ir))

    return operator


class Vec:
    """A vector, or with one lane a scalar. Numbers and scalars broadcast on the right."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir = builder, value
        is_vector = isinstance(value.type, ir.VectorType)
        self.kind: Kind = value.type.element if is_vector else value.type
        self.lanes: int = value.type.count if is_vector else 1
        self.is_float = type(self.kind) in _FLOAT_BITS

    __add__ = _arithmetic("add", "fadd")
    __sub__ = _arithmetic("sub", "fsub")
    __mul__ = _arithmetic("mul", "fmul")
    __truediv__ = _arithmetic("sdiv", "fdiv")
    __mod__ = _arithmetic("srem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    differs = _comparison("!=")

    def __rsub__(self, other: float) -> "Vec":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Vec":
        return self.like(other) / self

    def __neg__(self) -> "Vec":
        return Vec(self.builder, self.builder.fneg(self.ir))

    def __abs__(self) -> "Vec":
        return self._intrinsic("fabs")

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is built: use when() or where()")

    def like(self, other: Operand) -> "Vec":
        if isinstance(other, Vec):
            return other.broadcast(self.lanes)
        return constant(self.builder, self.kind, other, self.lanes)

    def broadcast(self, lanes: int) -> "Vec":
        if lanes == self.lanes:
            return self
        return joined([self]).shuffle([0] * lanes)

    def shuffle(self, lanes: Iterable[int], other: "Vec | None" = None) -> "Vec":
        """Pick lanes by number; those of `other` are numbered after this vector's."""
        second = self if other is None else other
        return Vec(self.builder, self.builder.shuffle_vector(self.ir, second.ir, _integers(lanes)))

    def repeat(self, times: int) -> "Vec":
        """Each lane `times` times over, as NumPy's `repeat` gives them."""
        if self.lanes == 1:
            return self.broadcast(times)
        return self.shuffle(lane // times for lane in range(self.lanes * times))

    def parts(self, count: int) -> list["Vec"]:
        size = self.lanes // count
        return [self.shuffle(range(first, first + size)) for first in range(0, self.lanes, size)]

    def halves(self) -> tuple["Vec", "Vec"]:
        low, high = self.parts(2)
        return low, high

    def _cast(self, instruction: str, kind: Kind) -> "Vec":
        emit = getattr(self.builder, instruction)
        return Vec(self.builder, emit(self.ir, type_of(kind, self.lanes)))

    def view(self, kind: Kind) -> "Vec":
        """The same bits as another kind. With a narrower one, the lowest bits come first."""
        lanes = self.lanes * bits_of(self.kind) // bits_of(kind)
        return Vec(self.builder, self.builder.bitcast(self.ir, type_of(kind, lanes)))

    def zero_extend(self, kind: Kind) -> "Vec":
        return self._cast("zext", kind)

    def to(self, kind: Kind) -> "Vec":
        """Change width as C does, or make an integer a float."""
        if not self.is_float and type(kind) in _FLOAT_BITS:
            return self._cast("sitofp", kind)
        if bits_of(kind) > bits_of(self.kind):
            return self._cast("fpext" if self.is_float else "sext", kind)
        return self._cast("fptrunc" if self.is_float else "trunc", kind)

    def _intrinsic(self, name: str, *others: Operand, result: Any = None) -> "Vec":
        suffix = _type_name(self.kind, self.lanes)
        arguments = [self.ir, *(self.like(other).ir for other in others)]
        call = intrinsic(self.builder, f"llvm.{name}.{suffix}", result or self.ir.type, *arguments)
        return Vec(self.builder, call)

    def maximum(self, other: Operand) -> "Vec":
        return self._intrinsic("smax", other)

    def minimum(self, other: Operand) -> "Vec":
        return self._intrinsic("smin", other)

    def unsigned_minimum(self, other: Operand) -> "Vec":
        return self._intrinsic("umin", other)

    def at_least(self, bound: Operand) -> "Vec":
        """The greater of two floats. A tie or a NaN gives the bound, as x86's instruction does."""
        return (self > bound).where(self, bound)

    def at_most(self, bound: Operand) -> "Vec":
        return (self < bound).where(self, bound)

    def sqrt(self) -> "Vec":
        return self._intrinsic("sqrt")

    def whole(self) -> "Vec":
        """Round to a whole float, ties to even. x86 needs SSE4.1 for it."""
        return self._intrinsic("roundeven")

    def truncated(self) -> "Vec":
        """Round to int32, towards zero. The result must fit."""
        return self._cast("fptosi", I32)

    def nearest_integer(self) -> "Vec":
        """Round to int32, ties to even."""
        name = f"lrint.{_type_name(I32, self.lanes)}"
        return self._intrinsic(name, result=type_of(I32, self.lanes))

    def trailing_zeros(self) -> "Vec":
        """The number of the lowest bit that is set. There must be one."""
        name = f"llvm.cttz.{_type_name(self.kind, self.lanes)}"
        return Vec(self.builder, intrinsic(self.builder, name, self.ir.type, self.ir, BOOL(1)))

    def count_ones(self) -> "Vec":
        return self._intrinsic("ctpop")

    def byteswap(self) -> "Vec":
        return self._intrinsic("bswap")

    def exact_product_plus(self, factor: "Vec", addend: "Vec") -> "Vec":
        """self * factor + addend, fused on CPUs that can: only an exact product hides that."""
        return self._intrinsic("fmuladd", factor, addend)

    def product_plus(self, factor: "Vec", addend: "Vec") -> "Vec":
        """The same for any product, whose last bit then depends on the CPU."""
        return self.exact_product_plus(factor, addend)

    def high_product(self, other: Operand) -> "Vec":
        """The upper 16 bits of the products of 16-bit integers, which is one instruction."""
        return (self.to(I32) * self.like(other).to(I32) >> 16).to(I16)

    def reduce(self, operation: str) -> "Vec":
        """One of LLVM's integer reductions: add, or, smax, smin."""
        return self._intrinsic(f"vector.reduce.{operation}", result=self.kind)

    def any(self) -> "Vec":
        return self.reduce("or")

    def where(self, if_true: "Vec", if_false: Operand) -> "Vec":
        chosen = self.builder.select(self.ir, if_true.ir, if_true.like(if_false).ir)
        return Vec(self.builder, chosen)


class Int64(Vec):
    """Marks a kernel's parameter as an integer that the caller passes."""


def joined(scalars: Sequence[Vec]) -> Vec:
    builder = scalars[0].builder
    vector = ir.Constant(ir.VectorType(scalars[0].kind, len(scalars)), ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar.ir, I32(lane))
    return Vec(builder, vector)
