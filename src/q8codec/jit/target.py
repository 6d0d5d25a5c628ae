"""The CPU that kernels are compiled for, and the little that differs between CPUs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from q8codec.errors import Q8Error
from q8codec.jit.vector import I32, I64, POINTER, VOID, intrinsic

_DEFAULT_MXCSR = 0x1F80  # exceptions masked, round to nearest, subnormals kept
_DEFAULT_FPCR = 0


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def vector_bytes(self) -> int:
        """The most that one instruction stores. Arm stores its registers in pairs."""
        if self.has("avx512f"):
            return 64
        return 32 if self.has("avx") or self.has("avx2") or not self.is_x86 else 16

    @property
    def float_lanes(self) -> int:
        """How many float32 values a vector register holds."""
        return 16 if self.has("avx512f") else 8 if self.has("avx2") else 4

    @property
    def rounds_floats(self) -> bool:
        """Without SSE4.1, LLVM would call the C library for each lane."""
        return not self.is_x86 or self.has("sse4.1") or self.has("avx2")

    @property
    def converts_fp16(self) -> bool:
        """Without F16C, LLVM would call helpers that the process may not have."""
        return not self.is_x86 or self.has("f16c")


def llvm() -> Any:
    """LLVM is slow to load, so it waits for the first kernel. Reading a header never needs it."""
    from llvmlite import binding

    return binding


def host() -> Target:
    binding = llvm()
    triple = binding.get_process_triple()
    if not triple.startswith(("x86_64", "aarch64", "arm64")):
        raise Q8Error(f"the kernels run on x86-64 and 64-bit Arm, not on {triple}")
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name implies them
        features = ""
    return Target(triple, binding.get_host_cpu_name(), features)


@contextmanager
def default_float_mode(builder: Any, target: Target) -> Iterator[None]:
    """Emit code that runs with IEEE defaults, then gives the thread its own mode back.

    Other libraries switch threads to flush-to-zero, which would change the codes of tiny blocks.
    """
    if target.is_x86:
        saved, default = builder.alloca(I32), builder.alloca(I32)
        saved.type = default.type = POINTER
        builder.store(I32(_DEFAULT_MXCSR), default)
        intrinsic(builder, "llvm.x86.sse.stmxcsr", VOID, saved)
        setter = "llvm.x86.sse.ldmxcsr"
    else:
        saved, default = intrinsic(builder, "llvm.aarch64.get.fpcr", I64), I64(_DEFAULT_FPCR)
        setter = "llvm.aarch64.set.fpcr"
    intrinsic(builder, setter, VOID, default)
    yield
    intrinsic(builder, setter, VOID, saved)


def finish_streaming(builder: Any, target: Target) -> None:
    """Order streamed stores before later ones. On x86 only SFENCE and MFENCE promise that."""
    if target.is_x86:
        intrinsic(builder, "llvm.x86.sse.sfence", VOID)
    else:
        builder.fence("seq_cst")
