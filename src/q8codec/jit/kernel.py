"""Compiles a kernel on first use, and calls it without the GIL.

A compiled kernel takes NumPy arrays and then a count, and returns DONE or a position.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from llvmlite import binding, ir

from q8codec.errors import Q8Error
from q8codec.jit.program import DONE, Address, Program
from q8codec.jit.target import Target, default_float_mode, host
from q8codec.jit.vector import I64, POINTER

Compiled: TypeAlias = Callable[..., int]

# NumPy's ABI puts an array's data pointer right after the object header (PyArray_DATA).
# Reading it in the kernel spares `array.ctypes.data`, which takes longer than encoding a row.
_DATA_POINTER_OFFSET = object.__basicsize__

_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child forked in the middle of a compilation would inherit LLVM's locks, held.
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


class Kernel(dict[tuple[Hashable, ...], Compiled]):
    """A kernel's compiled variants: `kernel[options]` is the one for `body(program, *options)`."""

    def __init__(self, body: Callable[..., None], arrays: int) -> None:
        self.body, self.arrays = body, arrays

    def __missing__(self, options: tuple[Hashable, ...]) -> Compiled:
        with _compiling:
            if options not in self:
                self[options] = self._compile(options, host())
            return self[options]

    def lower(self, options: tuple[Hashable, ...], target: Target) -> tuple[Any, Any]:
        """The LLVM module of one variant, and the machine that can emit it."""
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(target.triple).create_target_machine(
            cpu=target.cpu, features=target.features, opt=2, jit=True
        )
        module = binding.parse_assembly(str(self._module(options, target)))
        module.verify()
        # Bodies are written as the vector code that should run, so one pass is enough:
        # it moves variables to registers.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        options_for_passes = binding.create_pipeline_tuning_options()
        passes.run(module, binding.create_pass_builder(machine, options_for_passes))
        return module, machine

    def _module(self, options: tuple[Hashable, ...], target: Target) -> Any:
        module = ir.Module()
        module.triple = target.triple
        signature = ir.FunctionType(I64, [POINTER] * self.arrays + [I64])

        # A function of its own, so that no arithmetic moves across the change of float mode.
        body = ir.Function(module, signature, "body")
        body.linkage = "internal"
        body.attributes.add("noinline")
        program = Program(body, target)
        self.body(program, *options)
        program.builder.ret(I64(DONE))

        entry = ir.Function(module, signature, "entry")
        for function in (body, entry):
            function.attributes.add("nounwind")
        builder = ir.IRBuilder(entry.append_basic_block())
        *arrays, count = entry.args
        fields = [Address(builder, array) + _DATA_POINTER_OFFSET for array in arrays]
        with default_float_mode(builder, target):
            result = builder.call(body, [*(field.load(POINTER).ir for field in fields), count])
        builder.ret(result)
        return module

    def _compile(self, options: tuple[Hashable, ...], target: Target) -> Compiled:
        try:
            binding.check_jit_execution()
        except OSError as error:
            raise Q8Error(f"this system forbids the kernels' executable memory: {error}") from None
        engine = binding.create_mcjit_compiler(*self.lower(options, target))
        engine.finalize_object()
        arguments = [ctypes.py_object] * self.arrays
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *arguments, ctypes.c_int64)
        compiled: Any = prototype(engine.get_function_address("entry"))
        engine.detach()  # the code must outlive every thread, even while Python shuts down
        return compiled  # type: ignore[no-any-return]


def kernel(*, arrays: int) -> Callable[[Callable[..., None]], Kernel]:
    return lambda body: Kernel(body, arrays)
