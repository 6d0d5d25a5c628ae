"""Python that emits portable LLVM vector code. Kernels trust their arguments; codec/ checks."""
