"""The body of a kernel while it is built: memory, variables, loops and branches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from q8codec.jit.target import Target, finish_streaming
from q8codec.jit.vector import (
    BOOL,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Kind,
    Vec,
    bits_of,
    constant,
    intrinsic,
    type_of,
)

DONE = -1  # what a kernel returns unless it refuses something
CACHE_LINE = 64
STREAM_ALIGNMENT = 16  # what NumPy's allocations have, and the least that x86 can stream to


class Address:
    """A place in memory. Offsets count bytes, and nothing needs to be aligned."""

    def __init__(self, builder: Any, pointer: Any) -> None:
        self.builder, self.ir = builder, pointer

    def __add__(self, offset: Vec | int) -> "Address":
        index = offset.ir if isinstance(offset, Vec) else I64(offset)
        return Address(self.builder, self.builder.gep(self.ir, [index], source_etype=I8))

    def unless(self, condition: Vec, other: "Address") -> "Address":
        # Chosen as integers: LLVM would repeat a choice of pointers at every offset from it.
        this, that = (self.builder.ptrtoint(address.ir, I64) for address in (self, other))
        chosen = self.builder.select(condition.ir, that, this)
        return Address(self.builder, self.builder.inttoptr(chosen, POINTER))

    def load(self, kind: Kind, lanes: int = 1) -> Vec:
        return Vec(self.builder, self.builder.load(self.ir, align=1, typ=type_of(kind, lanes)))

    def store(self, value: Vec, *, stream: bool = False) -> None:
        """With `stream`, write past the cache; the address must then have STREAM_ALIGNMENT."""
        store = self.builder.store(value.ir, self.ir, align=STREAM_ALIGNMENT if stream else 1)
        if stream:
            store.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))

    def prefetch(self, size: int) -> None:
        """Ask for `size` bytes early. A prefetch never faults, so it may pass a buffer's end."""
        read, keep, data = I32(0), I32(3), I32(1)
        for line in range(0, size, CACHE_LINE):
            intrinsic(self.builder, "llvm.prefetch.p0", VOID, (self + line).ir, read, keep, data)

    def copy_from(self, source: "Address", size: Vec) -> None:
        name = "llvm.memcpy.p0.p0.i64"
        intrinsic(self.builder, name, VOID, self.ir, source.ir, size.ir, BOOL(0))

    def clear(self, size: Vec) -> None:
        intrinsic(self.builder, "llvm.memset.p0.i64", VOID, self.ir, I8(0), size.ir, BOOL(0))


class Variable:
    """A value that loops and branches may change."""

    def __init__(self, home: Address, initial: Vec) -> None:
        self.home, self.kind, self.lanes = home, initial.kind, initial.lanes
        home.store(initial)

    @property
    def value(self) -> Vec:
        return self.home.load(self.kind, self.lanes)

    @value.setter
    def value(self, value: Vec) -> None:
        self.home.store(value)


class Stream(NamedTuple):
    """An array that a kernel walks, `unit` bytes for each of the items that it counts."""

    start: Address
    unit: int
    written: bool = False
    past_cache: bool = False  # then `start` and a group's size must have STREAM_ALIGNMENT

    def at(self, item: Vec) -> Address:
        return self.start + item * self.unit


class Group(NamedTuple):
    first: Vec  # the number of its first item
    addresses: list[Address]  # of that item, in each stream


class Table(NamedTuple):
    """A vector in memory, from where a loop can pick its lanes cheaply."""

    home: Address
    kind: Kind

    def at(self, lane: Vec | int, lanes: int = 1) -> Vec:
        return (self.home + lane * (bits_of(self.kind) // 8)).load(self.kind, lanes)

    def put(self, lane: Vec, value: Vec) -> None:
        (self.home + lane * (bits_of(self.kind) // 8)).store(value)


class Program:
    """What a kernel's body is built with: constants, variables and control flow."""

    def __init__(self, function: Any, target: Target) -> None:
        self.target = target
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._data: dict[bytes, Address] = {}
        self.fuses = False
        self._workspace = Address(self.builder, function.args[-1])
        self.workspace_bytes = 0

    @contextmanager
    def fusing(self) -> Iterator[None]:
        """Let LLVM fuse the body's products with its sums where the CPU can, as C compilers do."""
        self.fuses = True
        yield
        for block in self.builder.function.blocks:
            for instruction in block.instructions:
                if instruction.opname in ("fmul", "fadd", "fsub"):
                    instruction.flags.append("contract")

    def constant(self, kind: Kind, value: float, lanes: int = 1) -> Vec:
        return constant(self.builder, kind, value, lanes)

    def _allocate(self, contents: Any) -> Address:
        with self.builder.goto_entry_block():
            slot = self.builder.alloca(contents)
        slot.type, slot.align = POINTER, CACHE_LINE
        return Address(self.builder, slot)

    def scratch(self, size: int) -> Address:
        """Bytes that last for one call, and are not cleared.

        They are on the heap, since a thread's stack may have as little as 64 KiB.
        """
        offset = self.workspace_bytes
        self.workspace_bytes += size + -size % CACHE_LINE
        with self.builder.goto_entry_block():
            return self._workspace + offset

    def variable(self, initial: Vec) -> Variable:
        return Variable(self._allocate(initial.ir.type), initial)

    def table(self, vector: Vec) -> Table:
        return Table(self.variable(vector).home, vector.kind)

    def spill(self, vector: Vec) -> Table:
        """A table that stays in memory even when it is read at fixed places.

        A load can broadcast or widen lanes for nothing, where a register would need shuffles.
        """
        home = self._allocate(vector.ir.type)
        home.store(vector)
        # An empty instruction that LLVM must assume reads and changes the table.
        self.builder.asm(ir.FunctionType(VOID, [POINTER]), "", "r,~{memory}", [home.ir], True)
        return Table(home, vector.kind)

    def data(self, contents: bytes) -> Address:
        """Read-only bytes that are part of the kernel."""
        if contents not in self._data:
            array = ir.Constant(ir.ArrayType(I8, len(contents)), bytearray(contents))
            home = ir.GlobalVariable(self.builder.module, array.type, f"data{len(self._data)}")
            home.initializer, home.global_constant, home.linkage = array, True, "private"
            home.type, home.align = POINTER, CACHE_LINE
            self._data[contents] = Address(self.builder, home)
        return self._data[contents]

    def store_in_order(self, address: Address, value: Vec, stream: bool = False) -> None:
        """Store a long vector a register at a time, from the lowest address up.

        Left alone, LLVM starts at the top. That is slower when registers straddle cache lines, as
        they do in most NumPy arrays.
        """
        size, register = value.lanes * bits_of(value.kind) // 8, self.target.vector_bytes
        for number, part in enumerate(value.parts(max(size // register, 1))):
            (address + number * register).store(part, stream=stream)
            self.builder.fence("seq_cst", "singlethread")  # binds LLVM, and emits nothing

    def when(self, condition: Vec, *, rarely: bool = True) -> AbstractContextManager[Any]:
        return self.builder.if_then(condition.ir, likely=False if rarely else None)  # type: ignore[no-any-return]

    def either(self, condition: Vec) -> AbstractContextManager[Any]:
        """Two contexts: for when a rare condition holds, and for when it does not."""
        return self.builder.if_else(condition.ir, likely=False)  # type: ignore[no-any-return]

    def refuse(self, position: Vec) -> None:
        """Stop, and return the position from which the caller should look for the cause."""
        self.builder.ret(position.ir)

    @contextmanager
    def loop(self, stop: Vec | int, step: Vec | int = 1) -> Iterator[Vec]:
        builder, before = self.builder, self.builder.block
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = Vec(builder, builder.phi(I64))
        index.ir.add_incoming(I64(0), before)
        builder.cbranch((index < stop).ir, body, after)
        builder.position_at_end(body)
        yield index
        index.ir.add_incoming((index + step).ir, builder.block)
        builder.branch(test)
        builder.position_at_end(after)

    @contextmanager
    def groups(
        self,
        count: Vec,
        size: int,
        *streams: Stream,
        prepare: Callable[[Group], Sequence[Vec]] = lambda group: (),
    ) -> Iterator[tuple[Group, list[Table]]]:
        """Loop over `count` items, `size` at a time: each group, and what `prepare` made of it.

        `prepare` runs one group ahead, so that the body hides the latency of its divisions.
        A short last group goes through zero-filled copies on the stack: one body serves every
        length, and never touches memory outside the arrays.
        """
        pairs = [(s, self._allocate(ir.ArrayType(I8, size * s.unit))) for s in streams]

        def group_at(first: Vec) -> Group:
            short = count - first < size
            return Group(
                first,
                [spare if s.past_cache else s.at(first).unless(short, spare) for s, spare in pairs],
            )

        def copy_if_short(first: Vec, written: bool) -> None:
            left = count - first
            with self.when(left < size):
                for stream, spare in pairs:
                    if stream.written and written:
                        stream.at(first).copy_from(spare, left * stream.unit)
                    elif not (stream.written or written):
                        spare.clear(left.like(size * stream.unit))
                        spare.copy_from(stream.at(first), left * stream.unit)

        def copy_past_cache(first: Vec, stream: Stream, spare: Address) -> None:
            with self.when(count - first >= size, rarely=False):
                for offset in range(0, size * stream.unit, STREAM_ALIGNMENT):
                    piece = (spare + offset).load(I8, STREAM_ALIGNMENT)
                    (stream.at(first) + offset).store(piece, stream=True)

        with self.loop(count + size, size) as ahead:
            with self.when(ahead < count, rarely=False):
                copy_if_short(ahead, written=False)
                coming = [self.variable(vector) for vector in prepare(group_at(ahead))]
            tables = [Table(self._allocate(type_of(v.kind, v.lanes)), v.kind) for v in coming]
            with self.when(ahead > 0, rarely=False):
                yield group_at(ahead - size), tables
                copy_if_short(ahead - size, written=True)
                for stream, spare in pairs:
                    if stream.past_cache:
                        copy_past_cache(ahead - size, stream, spare)
            for table, variable in zip(tables, coming, strict=True):
                table.home.store(variable.value)
        if any(stream.past_cache for stream in streams):
            finish_streaming(self.builder, self.target)
