"""Compiles a kernel on first use, and calls it without the GIL.

A kernel's signature says how it is called. After the Program come the run-time arguments: an
`Address` for each NumPy array and an `Int64` for each integer. Keyword-only parameters are options,
fixed when the code is compiled:

    @kernel
    def scale(program: Program, values: Address, count: Int64, *, form: Float) -> None: ...

    stop = scale.variant(form=FLOAT32)(array, array.size)

The call returns DONE, or the position that the body gave to `program.refuse`. It checks nothing.
"""

import ctypes
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir

from q8codec.errors import Q8Error
from q8codec.jit.forks import no_fork
from q8codec.jit.program import CACHE_LINE, DONE, Address, Program
from q8codec.jit.stack import with_large_stack
from q8codec.jit.target import Target, default_float_mode, host, llvm
from q8codec.jit.vector import I64, POINTER, Int64, Vec

Compiled: TypeAlias = Callable[..., int]

# NumPy's ABI puts an array's data pointer right after the object header (PyArray_DATA).
# Reading it in the kernel spares `array.ctypes.data`, which takes longer than encoding a row.
_DATA_POINTER_OFFSET = object.__basicsize__


def _data_pointer(builder: Any, array: Any) -> Any:
    return (Address(builder, array) + _DATA_POINTER_OFFSET).load(POINTER).ir


def _next_cache_line(builder: Any, pointer: Any) -> Any:
    gap = (0 - Vec(builder, builder.ptrtoint(pointer, I64))) & CACHE_LINE - 1
    return (Address(builder, pointer) + gap).ir


class Lowered(NamedTuple):
    """One variant of a kernel, ready to be emitted."""

    module: Any
    machine: Any
    workspace_bytes: int  # if not 0, the code takes an array of this size as its last argument


class Kernel:
    """A function that builds machine code, and the variants of it that have been compiled."""

    def __init__(self, body: Callable[..., None]) -> None:
        self.body = body
        _, *parameters = inspect.signature(body, eval_str=True).parameters.values()
        self._kinds = [p.annotation for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self._options = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        if not set(self._kinds) <= {Address, Int64}:
            raise TypeError(f"{body.__name__}: a positional parameter is an Address or an Int64")
        # Two caches: the inner one makes threads that race share one compilation, and the outer
        # one answers later calls without the lock.
        self._compile_once = functools.cache(self._compile)
        self.variant = functools.cache(self._variant)

    def _variant(self, *in_order: Hashable, **options: Hashable) -> Compiled:
        """Options given in order, without their names, are found again a little sooner."""
        options = dict(zip(self._options, in_order, strict=False)) | options
        with no_fork:
            return self._compile_once(host(), **options)

    def forget(self) -> None:
        """Choose the variants afresh, so that tests can stand in for another CPU."""
        self.variant.cache_clear()

    def lower(self, target: Target, /, **options: Hashable) -> Lowered:
        binding = llvm()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(target.triple).create_target_machine(
            cpu=target.cpu, features=target.features, opt=2, jit=True
        )
        built, workspace_bytes = self._module(target, options)
        module = binding.parse_assembly(str(built))
        module.verify()
        # Bodies are written as the vector code that should run, so one pass is enough:
        # it moves variables to registers.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        options_for_passes = binding.create_pipeline_tuning_options()
        passes.run(module, binding.create_pass_builder(machine, options_for_passes))
        return Lowered(module, machine, workspace_bytes)

    def _module(self, target: Target, options: dict[str, Hashable]) -> tuple[Any, int]:
        module = ir.Module()
        module.triple = target.triple
        types = [POINTER if kind is Address else I64 for kind in self._kinds]

        # A function of its own, so that no arithmetic moves across the change of float mode.
        body = ir.Function(module, ir.FunctionType(I64, [*types, POINTER]), "body")
        body.linkage = "internal"
        body.attributes.add("noinline")
        program = Program(body, target)
        arguments = zip(self._kinds, body.args, strict=False)
        self.body(program, *(kind(program.builder, value) for kind, value in arguments), **options)
        program.builder.ret(I64(DONE))

        size = program.workspace_bytes and program.workspace_bytes + CACHE_LINE
        entry = ir.Function(module, ir.FunctionType(I64, types + [POINTER] * bool(size)), "entry")
        for function in (body, entry):
            function.attributes.add("nounwind")
        builder = ir.IRBuilder(entry.append_basic_block())
        passed = [
            _data_pointer(builder, value) if value.type == POINTER else value
            for value in entry.args
        ]
        passed.append(_next_cache_line(builder, passed.pop()) if size else POINTER(None))
        with default_float_mode(builder, target):
            result = builder.call(body, passed)
        builder.ret(result)
        return module, size

    def _compile(self, target: Target, /, **options: Hashable) -> Compiled:
        binding = llvm()
        try:
            binding.check_jit_execution()
        except OSError as error:
            raise Q8Error(f"this system forbids the kernels' executable memory: {error}") from None
        module, machine, size = self.lower(target, **options)
        engine = binding.create_mcjit_compiler(module, machine)
        with_large_stack(engine.finalize_object)
        arguments = [ctypes.py_object if k is Address else ctypes.c_int64 for k in self._kinds]
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *arguments, *[ctypes.py_object] * bool(size))
        compiled: Compiled = prototype(engine.get_function_address("entry"))
        engine.detach()  # the code must outlive every thread, even while Python shuts down
        return (lambda *given: compiled(*given, np.empty(size, np.uint8))) if size else compiled


def kernel(body: Callable[..., None]) -> Kernel:
    return Kernel(body)
